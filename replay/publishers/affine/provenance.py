"""Provenance: what every report on Affine's site says of its source.

That is whose key was trusted, which files were read, and which of them changed or were unreadable.
"""

from dataclasses import replace

from replay.findings import Findings, check
from replay.publishers.affine.publisher import AffinePublisher
from replay.report import Report
from replay.trust import Basis

_UNPINNED = "who the publisher is: the authority key is unpinned, taken from the site itself (use --authority)"


@check("source.files", advice=True)
def _source_files(found: Findings, publisher: AffinePublisher) -> str:
    """Every side file was read or is absent. One that is unreadable might have shown a fault."""
    moved_on = publisher.moved_on
    found.note(Basis.UNREAD, *publisher.unreadable.values())
    found.note(Basis.ODDITY, *filter(None, [moved_on]), *publisher.site.edits.values(), *publisher.malformed_fields)
    return ""


def with_source(report: Report, publisher: AffinePublisher) -> Report:
    """The report with its `source` and `inputs` sections. Call it after the last file is read."""
    checks = report.checks
    source_files = _source_files(publisher)
    if source_files.status != "pass":
        checks = (*checks, source_files)

    not_checked = report.not_checked
    if publisher.authority and not publisher.is_pinned:
        not_checked = (*not_checked, _UNPINNED)

    source = {
        "url": publisher.site.origin,
        "authority": publisher.authority,
        "authority_pinned": publisher.is_pinned,
    }
    inputs = publisher.site.inputs | report.sections.get("inputs", {})
    sections = report.sections | {"source": source, "inputs": dict(sorted(inputs.items()))}
    return replace(report, checks=checks, not_checked=not_checked, sections=sections)
