"""What a batch that is not yet submitted would do. A publisher describes it as a `Proposal`."""
