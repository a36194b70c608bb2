"""The content-addressed store: every file kept, and when each URL was seen to hold it."""
