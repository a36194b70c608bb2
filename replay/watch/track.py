"""One protocol's part of a visit: survey, compare the records, archive, then audit the ledger and the steps."""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from replay.archive.audit import Archiver
from replay.archive.saver import CheckpointSaver
from replay.audit.audit import audit_step
from replay.errors import ReplayError
from replay.sources.site import Site
from replay.watch import rota, schedule
from replay.watch.auditing import Auditor, Task, Try
from replay.watch.comparing import Change, Comparer, Event
from replay.watch.desk import Desk
from replay.watch.edits import note_changes
from replay.watch.keeping import keep
from replay.watch.protocol import Listings, Watched
from replay.watch.records import Records
from replay.watch.results import UNSETTLED, coverage_of
from replay.watch.state import Kind, Outcome, Result, Status, Track, history_page, step_page, step_title
from replay.watch.summary import WORDS
from replay.watch.survey import Survey

TROUBLED_IN_A_ROW = 3
"""Of steps that met trouble on an earlier visit too. The rest of those would only meet the same."""


class TrackVisit:
    def __init__(self, desk: Desk, site: Site, watched: Watched) -> None:
        self.desk = desk
        self.site = site
        self.watched = watched
        self.track = desk.state.tracks.get(watched.name) or Track(watched.noun)
        self.records = Records(site, watched, self.track, time.time())
        self._comparer = Comparer(self.records)
        self._auditor = Auditor(desk, watched)
        self._relisted: Collection[int] = ()
        self._suspects: set[str] = set()
        self._listings: Listings = {}

    def survey(self, manifest: tuple[str, Any] | None) -> bool:
        """Mark what has become due. Only the protocol that the site runs now is given the manifest.

        Returns whether the site has anything of this protocol.
        """
        track, watched = self.track, self.watched
        survey = Survey(dict([manifest]) if manifest else {})
        for link in watched.listings:
            survey.add(self.site, link, is_expected=manifest is not None and link in track.listings)
        if not survey.listings and watched.name not in self.desk.state.tracks:
            return False
        self.desk.state.tracks[watched.name] = track
        self.desk.faults |= survey.faults
        self._auditor.lacks_listing = survey.is_partial
        self._listings = survey.listings
        track.main_checks = dict(watched.main_checks)
        track.caveats = list(watched.caveats)
        track.listings = sorted({*track.listings, *survey.listings})
        fingerprint = survey.fingerprint(watched.restless_keys)
        if fingerprint != track.fingerprint:
            self._list_steps(fingerprint)
        if manifest and not track.steps and not survey.listings.keys() & set(watched.listings):
            self.desk.faults[watched.name] = f"{self.site.origin}: has a manifest, but no index and no {watched.noun}"
        return True

    @cached_property
    def _rows(self) -> Mapping[int, Mapping[str, Any]]:
        return self.watched.rows(self._listings)

    def _note_news(self) -> None:
        schedule.note_news(self.track, self.desk.orders.options.depth, self.desk.log.open_subjects())

    def _list_steps(self, fingerprint: str) -> None:
        track = self.track
        changed = schedule.changed_rows(track, self._rows)
        try:
            numbers, faults = self.watched.steps(changed.keys())
        except ReplayError as error:
            numbers, faults = (), {self.watched.name: str(error)}
        self._note_news()
        schedule.note_changed(track, changed)
        self._relisted = changed.keys()
        backlog = set() if track.fingerprint else set(sorted(numbers)[: -schedule.RECENT_STEPS])
        for number in set(numbers) - track.steps.keys():
            track.steps[number] = Result(self.watched.label(number), is_backlog=number in backlog)
        self.desk.faults |= faults
        # The steps that an unread file would have listed must still be news tomorrow.
        if not faults:
            track.rows |= changed
            track.fingerprint = fingerprint

    def compare_records(self) -> None:
        """Those whose turn it is."""
        self.records.count_steps()
        self._compare(rota.due(self.records, {*self._relisted, *schedule.recent_steps(self.track)}))

    def _compare(self, links: Sequence[str]) -> None:
        """One edit or deletion is a reason to look at every record, so that one cause makes one finding."""
        changes: list[Change] = []
        try:
            self._comparer.compare(links, changes)
            if any(change.event in (Event.EDITED, Event.DELETED) for change in changes):
                others = [link for link in rota.queues_of(self.records).main if link not in self._comparer.asked]
                self._comparer.compare(others, changes)
        finally:
            # The track already holds these changes, and must never be saved without what follows from them.
            note_changes(self.desk, self.watched, self.track, changes)
            if changes:
                self._note_news()
                schedule.note_changed(self.track, (number for change in changes for number in change.steps))
        if any(self.track.records[link].fault for link in self.track.records.keys() & links):
            self.desk.manifest_now()
        if changes:
            self.desk.save()

    def archive(self) -> None:
        track = self.track
        saves_weights = self.desk.orders.options.depth != "documents"
        has_gaps = track.archive.status in (Status.UNDECIDED, Status.UNOBTAINABLE)
        if saves_weights and has_gaps and not track.archive.is_due:
            self._save_missed_weights()
        if not track.archive.is_due:
            return
        lacks_weights = saves_weights and track.archive.depth == "documents"
        finished = {number for number, result in track.steps.items() if result.is_archived and not lacks_weights}
        archiver = Archiver(self.desk.progress, rechecks=False, saves_weights=saves_weights, names_store=False)
        task = Task(
            history_page(track, "archive"),
            f"The archive of {self.watched.name}",
            self.desk.orders.command("replay", "archive"),
            track.archive,
            lambda: archiver.visit(self.watched.archive(finished)),
            is_history=True,
            may_have_gaps=True,
        )
        keep(self.desk, task, self._auditor.audit(task))
        if not track.archive.is_due:
            for number in track.steps.keys() - schedule.recent_steps(track):
                track.steps[number].is_archived = True

    def _save_missed_weights(self) -> None:
        """Links to weights last only a while, so one that failed is tried on every visit."""
        saver = CheckpointSaver(self.site.store, self.desk.progress, reads_back=False)
        with suppress(ReplayError):
            self.watched.archive(self.track.steps.keys()).save_checkpoints(saver)
        if saver.saved:
            self.track.archive.is_due = True
            schedule.note_new_weights(self.track, self.desk.orders.options.depth)

    def audit(self) -> None:
        """The steps, then the ledger. If they come upon an edit or close a finding, what that makes due follows."""
        self._audit_steps()
        self._audit_ledger()
        suspects = sorted(self._suspects - self._comparer.asked)
        if suspects:
            self._compare(suspects)
        has_closed = any(each.kind is Kind.MISMATCH for each in self.desk.log.resolved)
        if has_closed:
            schedule.note_closed_mismatch(self.track, lambda page: bool(self.desk.log.mismatches_of(page)))
        if suspects or has_closed:
            self._audit_steps()
            self._audit_ledger()

    def _audit_ledger(self) -> None:
        track = self.track
        if not track.ledger.is_due:
            return
        task = Task(
            history_page(track, "ledger"),
            f"The ledger of {self.watched.name}",
            self.desk.orders.command("verify", "ledger", "--protocol", self.watched.name),
            track.ledger,
            lambda: self.watched.audit_ledger(self.desk.progress),
            is_history=True,
        )
        attempt = self._auditor.audit(task)
        keep(self.desk, task, attempt)
        self._suspects |= self.records.suspects(attempt.traffic)
        if attempt.report and not attempt.is_troubled:
            track.standing = attempt.report.sections.get("standing") or track.standing

    def _audit_steps(self) -> None:
        """Newest first, since a long backlog should not hold up today's news."""
        steps = self.track.steps
        due = [number for number, result in steps.items() if result.is_due]
        due.sort(key=lambda number: (steps[number].tried_at if steps[number].trouble else 0, -number))
        recent = schedule.recent_steps(self.track) if due else set()
        troubled = 0
        for place, number in enumerate(due, 1):
            result = steps[number]
            if self.desk.is_out_of_time or troubled >= TROUBLED_IN_A_ROW:
                return
            had_trouble = bool(result.trouble)
            self._audit_step(number, result, is_recent=number in recent)
            troubled = troubled + 1 if had_trouble and result.trouble else 0
            self.desk.progress.note(f"{step_title(self.track, result)} ({place} of {len(due)}): {WORDS[result.status]}")
            self.desk.save_now_and_then()

    def _audit_step(self, number: int, result: Result, *, is_recent: bool) -> None:
        orders, progress = self.desk.orders, self.desk.progress
        task = Task(
            step_page(self.track, result),
            step_title(self.track, result),
            orders.command("replay", self.watched.noun, result.label, *orders.step_flags),
            result,
            lambda: audit_step(self.watched.describe(number, orders.options, progress), orders.options, progress),
            tuple(orders.require),
            is_recent,
        )
        attempt = self._auditor.audit(task)
        if keep(self.desk, task, attempt, self._evidence(number, attempt)):
            self.desk.audited[task.page] = result
        self._suspects |= self.records.suspects(attempt.traffic)
        if attempt.is_troubled:
            return
        self.records.remember(number, attempt.traffic, is_settled=result.status not in UNSETTLED)
        if attempt.report:
            result.checked, result.unchecked = coverage_of(attempt.report, self.watched.main_checks)
            # A mismatch has two outcomes, the publisher's and ours, and its note gives both.
            result.outcome = Outcome() if result.status is Status.MISMATCH else self.watched.outcome(attempt.report)

    def _evidence(self, number: int, attempt: Try) -> dict[str, object]:
        """The records that an audit read, and the listings that have a row of its step."""
        records = {link: attempt.traffic.read[link] for link in self.records.read_in(attempt.traffic)}
        return {**records, **dict.fromkeys(self._rows.get(number, ()))}

    def finish(self) -> None:
        """Note how lately the records are known to have been as we hold them."""
        self.desk.compared += len(self._comparer.asked)
        queues = rota.queues_of(self.records)
        times = [self.track.records[link].compared_at for link in (*queues.main, *queues.faulty)]
        self.track.all_compared_at = min(times, default=0)
