"""Audits of text-to-SQL runs."""
