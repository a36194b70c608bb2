"""One visit: from the manifest to the saved state, whatever goes wrong in between."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.errors import InputError, ReplayError, explain
from replay.progress import Progress
from replay.sources.site import Site
from replay.store.files import TEMPORARY_SUFFIX, locked
from replay.watch import conditions, schedule
from replay.watch import state as stored
from replay.watch.desk import Desk, Orders
from replay.watch.log import Log, acknowledge
from replay.watch.protocol import Pages, Watched
from replay.watch.state import Finding, Kind, State
from replay.watch.summary import Summary, summarise
from replay.watch.survey import OutageError, read_manifest
from replay.watch.track import TrackVisit
from replay.wording import brief

LOCK_NAME = ".lock"


class BusyError(ReplayError):
    """Another visit is writing the folder."""


@contextmanager
def _holding(folder: Path, *, wait: bool) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / LOCK_NAME, wait=wait))
        except TimeoutError:
            raise BusyError(f"{folder}: another `replay watch` is visiting; let it finish, or change --out") from None
        yield


def require_usable(folder: Path, origin: str) -> State | None:
    """The folder's state. Raises InputError if a watch of this source would overwrite something there."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: not a folder; give --out a folder for the site")
    state = stored.load(folder)
    if state is None and (taken := [name for name in stored.OWN_NAMES if (folder / name).exists()]):
        raise InputError(f"{folder}: holds {taken[0]}, but no {stored.FILE_NAME}; give --out a folder without it")
    # A source that was never read may only have been mistyped.
    if state and state.source != origin and (state.tracks or state.read_at):
        raise InputError(f"{folder}: watches {state.source}, not {origin}; give that --source, or another --out")
    return state


def visit(orders: Orders, progress: Progress, seconds: float | None = None) -> Summary:
    """After `seconds`, no further step is begun. Raises only if the folder cannot be used at all.

    Call `require_usable` once beforehand, so that no lock file is left in a folder that is then refused.
    """
    with _holding(orders.folder, wait=False):
        state = require_usable(orders.folder, orders.origin)
        if state is None or state.source != orders.origin:
            state = State.new(orders.origin, time.time())
            stored.save(orders.folder, state)
        _remove_leftovers(orders.folder)
        deadline = None if seconds is None else time.monotonic() + seconds
        desk = Desk(orders, state, Log(state, has_command=bool(orders.on_finding)), progress, deadline)
        try:
            _look(desk)
        except KeyboardInterrupt:
            with suppress(OSError):
                desk.write()
            raise
        return _finish(desk)


def _remove_leftovers(folder: Path) -> None:
    """A kill leaves behind the file that was being written."""
    for part in ("", *(name for name in stored.OWN_NAMES if "." not in name)):
        for path in (folder / part).glob(f".{'[0-9a-f]' * 16}{TEMPORARY_SUFFIX}"):
            path.unlink(missing_ok=True)


def _look(desk: Desk) -> None:
    state, orders = desk.state, desk.orders
    state.depth = state.depth or orders.options.depth
    state.command = orders.watch_command
    try:
        site = desk.open_site()
        manifest = read_manifest(site, orders.manifests)
        _visit_tracks(desk, site, manifest)
    except OutageError as error:
        conditions.note_outage(desk, str(error))
        return
    except Exception as error:
        conditions.note_stop(desk, explain(error))
    else:
        state.read_at = time.time()
        desk.log.resolve(desk.log.standing(Kind.STOPPED))
    desk.log.resolve(desk.log.standing(Kind.OUTAGE))


def _visit_tracks(desk: Desk, site: Site, manifest: tuple[str, Any]) -> None:
    """Each stage is done for every protocol before the next begins, since links to weights do not wait for audits."""
    link, content = manifest
    protocols = desk.orders.protocols()
    present = next((each for each in protocols if each.is_run_by(content)), None)
    if present is None:
        _note_unknown_protocol(desk, site, link, content)
    else:
        _note_protocol(desk, present)
    visits = [TrackVisit(desk, site, each) for each in _to_watch(desk.state, protocols, present)]
    if present:
        visits = [each for each in visits if each.survey(manifest if each.watched is present else None)]
        _mark_outdated(desk)
    for each in visits:
        each.compare_records()
    if present:
        for each in visits:
            each.archive()
        for each in visits:
            each.audit()
        conditions.note_undecided(desk, is_applying=present.pace(content).is_applying)
    conditions.note_unreadable(desk, has_tried_all=present is not None)
    for each in visits:
        each.finish()


def _to_watch(state: State, protocols: Sequence[Watched], present: Watched | None) -> list[Watched]:
    """The present one first, then any that the site may still have files of."""
    earlier = protocols[: protocols.index(present)] if present else []
    others = [each for each in protocols if each is not present and (each in earlier or each.name in state.tracks)]
    return [*filter(None, [present]), *reversed(others)]


def _note_protocol(desk: Desk, present: Watched) -> None:
    before = desk.state.protocol
    desk.log.resolve(desk.log.standing(Kind.UNKNOWN_PROTOCOL))
    if before not in (None, present.name):
        detail = f"its {present.name} are audited from now on, and its {before} are still watched for edits"
        title = f"The site has changed its protocol, from {before} to {present.name}"
        desk.log.add(Kind.PROTOCOL_CHANGE, title, [detail], desk.orders.command("verify", "ledger"))
    desk.state.protocol = present.name


def _note_unknown_protocol(desk: Desk, site: Site, link: str, content: Any) -> None:
    """The manifest is kept, as the only evidence of what the site said."""
    if desk.log.standing(Kind.UNKNOWN_PROTOCOL):
        return
    schema = content.get("schema") if isinstance(content, dict) else None
    what = "it has the shape of none that we know" if schema is None else f"its schema is {brief(repr(schema))}"
    detail = f"{link}: {what}; no new step is audited until you upgrade grpo-replay"
    title = "The site runs a protocol that this release does not know"
    desk.log.add(Kind.UNKNOWN_PROTOCOL, title, [detail], desk.orders.watch_command)
    with suppress(ReplayError):
        site.fetch(link, jsontext.MAX_DOCUMENT_BYTES, rolling=True)


def _mark_outdated(desk: Desk) -> None:
    state, orders = desk.state, desk.orders
    terms = [*filter(None, [orders.authority]), *sorted(orders.require)]
    written = orders.pages.written()
    for track in state.tracks.values():
        schedule.mark_outdated(track, orders.options.depth, written, time.time())
        if terms != state.terms:
            schedule.note_news(track, orders.options.depth, frozenset())
            schedule.forget_depths(track)
    state.terms = terms
    state.depth = orders.options.depth


def _finish(desk: Desk) -> Summary:
    """A finding stops being new only once all else is saved, so a visit that fails here leaves it to the next."""
    state = desk.state
    state.visited_at = time.time()
    try:
        desk.save()
        summary = summarise(desk)
        desk.orders.pages.write_front(state)
        desk.orders.pages.write_summary(summary.report)
        if any(finding.is_new for finding in state.findings):
            for finding in state.findings:
                finding.is_new = False
            stored.save(desk.orders.folder, state)
    except OSError as error:
        return summarise(desk, failure=explain(error))
    return summary


def acknowledge_findings(folder: Path, names: Sequence[str], pages: Pages, progress: Progress) -> list[Finding]:
    """Returns those that were open. It waits for a visit that is under way, and reads nothing of the source."""
    if stored.load(folder) is None:
        raise InputError(f"{folder}: has no {stored.FILE_NAME}; give --out the folder of a watch")
    try:
        with _holding(folder, wait=False):
            pass
    except BusyError:
        progress.note("Waiting for the visit that is under way...")
    with _holding(folder, wait=True):
        state = stored.load(folder)
        assert state is not None
        findings = acknowledge(state, names)
        stored.save(folder, state)
        pages.write_front(state)
    return findings
