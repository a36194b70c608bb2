"""Saving what a site publishes, and writing it out again as a mirror."""
