"""`replay archive`: save the files and checkpoints on offer now, and report what changed or vanished."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from replay.archive.crawl import Crawl, is_rolling
from replay.checkpoints.sources import CheckpointSource
from replay.errors import HashMismatchError, InputError, NotFoundError, RefusedError, ReplayError
from replay.findings import CannotRunError, Findings, check
from replay.hashing import digest
from replay.progress import Progress
from replay.publishers.affine.locate import find_checkpoint
from replay.publishers.affine.provenance import with_source
from replay.publishers.affine.publisher import AffinePublisher, BrokenChainError, master_link
from replay.publishers.affine.signatures import signature_fault
from replay.publishers.affine.source import Source
from replay.publishers.affine.turn import masters
from replay.publishers.affine.turn.recipe import FIELDS
from replay.report import Check, Report
from replay.wording import count, moment

RECHECKS = 64
"""While watching, the files seen longest ago are fetched again, this many on each visit."""


@dataclass
class Archiver:
    source: Source
    progress: Progress
    has_news: bool = False
    """Whether the last visit was the first, or saved or found something."""
    settled: set[str] = field(default_factory=set)
    """Checkpoints that are saved, or that the site does not have."""
    parents: dict[str, str] = field(default_factory=dict)
    """Each checkpoint that a turn names, and the one that it most resembles."""
    _done: set[tuple[int, int]] = field(default_factory=set)
    _visits: int = 0

    def visit(self) -> Report:
        if self.source.offline:
            raise InputError("--offline: an archive needs the source; add --export DIR to write out what is stored")
        publisher = self.source.open(archiving=True)
        site, before = publisher.site, _version_counts(publisher)
        known = sorted((link for link in before if not is_rolling(link)), key=lambda k: site.versions(k)[-1].last_seen)
        crawl = Crawl(publisher, self.progress, set(known[RECHECKS:]) if self._visits else set(), self._done)
        self._visits += 1
        crawl.run()
        saved: list[str] = []
        checks = [_files(crawl), _authorization(publisher), _others(self, crawl, saved), _head(self, publisher, saved)]
        after = _version_counts(publisher)
        edits = _edits(publisher, list(after))
        section: dict[str, Any] = {
            "files": len(after),
            "new": sorted(link for link in after if link not in before),
            **{kind: sorted(links) for kind, links in edits.items()},
            "newly_edited": sorted(
                link for links in edits.values() for link in links if after[link] != before.get(link)
            ),
            "checkpoints_saved": saved,
        }
        troubled = any(each.status == "fail" or each.undecided for each in checks)
        self.has_news = self._visits == 1 or troubled or bool(saved or section["new"] or section["newly_edited"])
        checks += [Check(f"archive.{kind}", "warn", text) for kind, links in edits.items() for text in links.values()]
        summary = f"{count(len(after), 'file')} are archived, {len(section['new']):,} of them new; "
        summary += f"{count(len(saved), 'checkpoint or master')} saved now, in {site.store.root}."
        scope = "the files were saved and the checkpoints hashed; nothing was audited"
        report = Report(f"archive of {site.origin}", scope, tuple(checks), (summary,), (), {"archive": section})
        site.edits.clear()
        return with_source(report, publisher)

    def save(self, publisher: AffinePublisher, find: Callable[[], CheckpointSource], like: str | None) -> list[str]:
        """Returns the id of what was newly stored."""
        store, offer = publisher.site.store, find()
        if offer.is_stored:
            return []
        with ExitStack() as stack:
            checkpoint = offer.open(stack, self.progress)
            store.put_bundle(checkpoint.files)
            for name, sha in checkpoint.files.items():
                store.put_file(checkpoint.folder / name, sha)
        if like is not None:
            self.progress.start("Storing it as a patch", 1)
            store.compact_bundle(checkpoint.id, like)
        return [checkpoint.id]


def _version_counts(publisher: AffinePublisher) -> dict[str, int]:
    return {link: len(publisher.site.versions(link)) for link in publisher.site.archived_links()}


def _edits(publisher: AffinePublisher, links: list[str]) -> dict[str, dict[str, str]]:
    edits: dict[str, dict[str, str]] = {"changed": {}, "vanished": {}}
    for link in links:
        versions = publisher.site.versions(link)
        hashes = list(dict.fromkeys(version.sha256 for version in versions if version.sha256))
        if versions[-1].sha256 is None and not link.endswith(("current.json", "opening.json")):
            edits["vanished"][link] = f"{link} vanished by {moment(versions[-1].first_seen)}; the archive keeps it"
        elif len(hashes) > 1 and not is_rolling(link):
            change = f"from {hashes[0][:12]} to {hashes[-1][:12]} by {moment(versions[-1].first_seen)}"
            edits["changed"][link] = f"{link} changed {change}; the archive keeps every version"
    return edits


@check("archive.files")
def _files(found: Findings, crawl: Crawl) -> str:
    found.gaps += crawl.faults
    found.warnings += crawl.oddities
    return f"{count(len(crawl.visited), 'link')} were tried, and every file behind one is saved"


@check("archive.authorization")
def _authorization(found: Findings, publisher: AffinePublisher) -> str:
    try:
        opening = publisher.opening
    except BrokenChainError as error:
        (found.failures if publisher.is_pinned else found.doubts).append(str(error))
        return ""
    except ReplayError as error:
        raise CannotRunError(str(error), excused=isinstance(error, NotFoundError)) from None
    signed = opening.part("payload.mimo_checkpoint_authorization")
    if not signed.data:
        raise CannotRunError("the opening carries no authorization of its head", excused=True)
    if fault := signature_fault(signed.data, str(publisher.authority)):
        found.failures.append(f"{signed.where()}: {fault}")
    found.field(signed, "payload.checkpoint.id", opening["payload.checkpoint.id"])
    found.equal(
        signed.where("payload.checkpoint.files") + " digest",
        opening["payload.checkpoint.id"],
        digest(signed["payload.checkpoint.files"]),
    )
    return f"the authority signed head {opening['payload.checkpoint.id'][:12]}"


def _master(found: Findings, archiver: Archiver, publisher: AffinePublisher, head: str) -> list[str]:
    try:
        return archiver.save(publisher, partial(masters.find_master, publisher, head), None)
    except NotFoundError as error:
        found.warnings.append(f"the head is saved, but not its fp32 master: {error}")
        return []


@check("archive.head")
def _head(found: Findings, archiver: Archiver, publisher: AffinePublisher, saved: list[str]) -> str:
    try:
        opening = publisher.opening
    except ReplayError as error:
        is_mirror = isinstance(error, NotFoundError) and not (
            publisher.manifest and publisher.manifest.get("current_url")
        )
        raise CannotRunError(
            f"the current head is not known: {publisher.moved_on or error}", excused=is_mirror
        ) from None
    head = opening["payload.checkpoint.id"]
    parent = opening.get("payload.mimo_checkpoint_authorization.payload.input_checkpoint", "")
    try:
        saved += archiver.save(publisher, partial(find_checkpoint, publisher, head), parent)
        if publisher.rolling("master", master_link(head)):
            saved += _master(found, archiver, publisher, head)
    except HashMismatchError as error:
        found.failures.append(str(error))
    except ReplayError as error:
        raise CannotRunError(str(error)) from None
    return f"head {head[:12]} is in the store"


@check("archive.checkpoints")
def _others(found: Findings, archiver: Archiver, crawl: Crawl, saved: list[str]) -> str:
    """Past heads and references, which only a mirror has. They have no signed links."""
    publisher, parents = crawl.publisher, archiver.parents
    for turn in crawl.turns:
        head = turn.get("training.input_checkpoint")
        for each in (head, turn.get(FIELDS["reference"]), None if turn.is_red else turn.get("candidate.id")):
            if each:
                parents.setdefault(each, head or "")
    for each, parent in parents.items():
        finders = partial(find_checkpoint, publisher, each, on_hub=False), partial(masters.find_master, publisher, each)
        is_settled = True
        for find, like in () if each in archiver.settled else zip(finders, (parent, None), strict=True):
            try:
                saved += archiver.save(publisher, find, like)
            except NotFoundError as error:
                is_settled &= not isinstance(error, RefusedError)
            except ReplayError as error:
                is_settled = False
                (found.failures if isinstance(error, HashMismatchError) else found.gaps).append(str(error))
        if is_settled:
            archiver.settled.add(each)
    held = sum(publisher.site.store.has_bundle(each) for each in parents)
    return f"{held:,} of the {count(len(parents), 'checkpoint')} that turns name are in the store"
