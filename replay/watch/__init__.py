"""Standing watch over a site: visit after visit, archive what is new, audit it, and say once what is wrong.

All that a watch remembers is its `state.State`. A visit notes there what has become due before it does any of it, so
it can be killed at any point. Nothing here knows a publisher or a page: `protocol.py` says what it asks of each.
"""
