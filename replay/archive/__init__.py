"""Saving what a site publishes, and writing it out again as a mirror.

Nothing here knows a publisher. Each one describes its own site by implementing `protocol.Archivable`.
"""
