"""What every report on a site says of its source: which files were read, and which changed or were unreadable."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from replay.findings import Findings, check
from replay.report import Report
from replay.sources.site import Site
from replay.trust import Basis


@check("source.files", advice=True)
def _source_files(found: Findings, site: Site, remarks: Sequence[str], malformed: Sequence[str]) -> str:
    """Every side file was read or is absent. One that is unreadable might have shown a fault."""
    found.note(Basis.UNREAD, *site.unreadable.values())
    found.note(Basis.ODDITY, *remarks, *site.edits.values(), *malformed)
    return ""


def with_files_read(
    report: Report, site: Site, about: Mapping[str, object], malformed: Sequence[str], remarks: Sequence[str] = ()
) -> Report:
    """The report with its `source` and `inputs` sections. `about` is what the publisher adds to the first."""
    source_files = _source_files(site, remarks, malformed)
    checks = report.checks if source_files.status == "pass" else (*report.checks, source_files)
    inputs = site.inputs | report.sections.get("inputs", {})
    sections = report.sections | {"source": {"url": site.origin, **about}, "inputs": dict(sorted(inputs.items()))}
    return replace(report, checks=checks, sections=sections)
