"""A batch that is not yet submitted, held against a round's params and head."""
