"""Provenance: what every report on Affine's site says of its source.

That is whose key was trusted, which files were read, and which of them changed or were unreadable.
"""

from dataclasses import replace

from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.provenance import with_files_read
from replay.report import Report

_UNPINNED = "who the publisher is: the authority key is unpinned, taken from the site itself (use --authority)"


def with_source(report: Report, publisher: AffinePublisher) -> Report:
    """The report with its `source` and `inputs` sections. Call it after the last file is read."""
    remarks = list(filter(None, [publisher.moved_on]))
    if publisher.authority and not publisher.is_pinned:
        report = replace(report, not_checked=(*report.not_checked, _UNPINNED))
    about = {"authority": publisher.authority, "authority_pinned": publisher.is_pinned}
    return with_files_read(report, publisher.site, about, publisher.malformed_fields, remarks)
