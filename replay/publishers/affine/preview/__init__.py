"""A free file that is not yet submitted, held against a turn's rules and head."""
