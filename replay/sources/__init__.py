"""Bytes from HTTP, a folder or the Hub. Nothing here knows what they mean."""
