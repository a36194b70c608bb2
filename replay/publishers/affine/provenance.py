"""What every report on Affine's site says of its source: whose key, which files, and any that changed."""

from dataclasses import replace

from replay.findings import Findings, check
from replay.publishers.affine.publisher import AffinePublisher
from replay.report import Report


@check("source.files")
def _source_files(found: Findings, publisher: AffinePublisher) -> str:
    found.warnings += filter(None, (publisher.moved_on, *publisher.site.edits.values(), *publisher.unreadable.values()))
    return ""


def with_source(report: Report, publisher: AffinePublisher) -> Report:
    notes = [note for note in [_source_files(publisher)] if note.status != "pass"]
    site = publisher.site
    source = {"url": site.origin, "authority": publisher.authority, "authority_pinned": publisher.is_pinned}
    inputs = site.inputs | report.sections.get("inputs", {})
    unpinned = "who the publisher is: the authority key is unpinned, taken from the site itself (use --authority)"
    return replace(
        report,
        checks=(*report.checks, *notes),
        not_checked=(*report.not_checked, *([unpinned] if publisher.authority and not publisher.is_pinned else [])),
        sections=report.sections | {"source": source, "inputs": dict(sorted(inputs.items()))},
    )
