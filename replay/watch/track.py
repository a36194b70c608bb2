"""One protocol's part of a visit: survey, compare the records, archive, then audit the ledger and the steps."""

import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from replay.archive.audit import Archiver
from replay.archive.saver import CheckpointSaver
from replay.audit.audit import audit_step
from replay.errors import ReplayError
from replay.sources.site import Site
from replay.watch import schedule
from replay.watch.auditing import Auditor, Task
from replay.watch.desk import Desk
from replay.watch.edits import note_changes
from replay.watch.protocol import Watched
from replay.watch.records import Change, Event, Records
from replay.watch.results import UNSETTLED, coverage_of
from replay.watch.state import Outcome, Result, Status, Track, history_page, step_page, step_title
from replay.watch.survey import Survey

TROUBLED_IN_A_ROW = 3
"""Of steps that met trouble on an earlier visit too. The rest of those would only meet the same."""


class TrackVisit:
    def __init__(self, desk: Desk, site: Site, watched: Watched) -> None:
        self.desk = desk
        self.site = site
        self.watched = watched
        self.track = desk.state.tracks.get(watched.name) or Track(watched.noun)
        self.records = Records(site, watched, self.track, time.time(), max(self.track.steps, default=0))
        self._auditor = Auditor(desk, watched)
        self._relisted: Collection[int] = ()
        self._suspects: set[str] = set()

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
        self._auditor.lacks_listing = bool(survey.faults)
        track.main_checks = dict(watched.main_checks)
        track.caveats = list(watched.caveats)
        track.listings = sorted({*track.listings, *survey.listings})
        fingerprint = survey.fingerprint(watched.restless_keys)
        if fingerprint != track.fingerprint:
            self._note_news(survey, fingerprint)
        return True

    def _note_news(self, survey: Survey, fingerprint: str) -> None:
        track = self.track
        changed = schedule.changed_rows(track, self.watched.rows(survey.listings))
        try:
            numbers, faults = self.watched.steps(changed.keys())
        except ReplayError as error:
            numbers, faults = (), {self.watched.name: str(error)}
        schedule.note_news(track)
        schedule.note_changed(track, changed)
        self._relisted = changed.keys()
        backlog = set() if track.fingerprint else set(sorted(numbers)[: -schedule.RECENT_STEPS])
        for number in set(numbers) - track.steps.keys():
            track.steps[number] = Result(self.watched.label(number), is_backlog=number in backlog)
        self.records.newest = max(track.steps, default=0)
        self.desk.faults |= faults
        # The steps that an unread file would have listed must still be news tomorrow.
        if not faults:
            track.rows |= changed
            track.fingerprint = fingerprint

    def compare_records(self) -> None:
        """Those whose turn it is."""
        self._compare(self.records.due({*self._relisted, *schedule.recent_steps(self.track)}))

    def _compare(self, links: Iterable[str]) -> None:
        """One edit or deletion is a reason to look at every record, so that one cause makes one finding."""
        changes: list[Change] = []
        try:
            self.records.compare(links, changes)
            if any(change.event in (Event.EDITED, Event.DELETED) for change in changes):
                self.records.compare(sorted(set(self.records.main()) - self.records.compared), changes)
        finally:
            # The track already holds these changes, and must never be saved without what follows from them.
            note_changes(self.desk, self.watched, self.track, changes)
            if changes:
                schedule.note_news(self.track)
                schedule.note_changed(self.track, (number for change in changes for number in change.steps))
        self.desk.faults |= self.records.faults
        if self.records.faults:
            self.desk.manifest_now()
        if changes:
            self.desk.save()

    def archive(self) -> None:
        track = self.track
        saves_weights = self.desk.orders.options.depth != "documents"
        if (
            saves_weights
            and not track.archive.is_due
            and track.archive.status in (Status.UNDECIDED, Status.UNOBTAINABLE)
        ):
            self._save_missed_weights()
        if not track.archive.is_due:
            return
        lacks_weights = saves_weights and track.archive.depth == "documents"
        finished = {number for number, result in track.steps.items() if result.is_archived and not lacks_weights}
        archiver = Archiver(self.desk.progress, rechecks=False, saves_weights=saves_weights)
        task = Task(
            history_page(track, "archive"),
            f"The archive of {self.watched.name}",
            self.desk.orders.command("replay", "archive"),
            track.archive,
            lambda: archiver.visit(self.watched.archive(finished)),
            may_have_gaps=True,
        )
        self._auditor.note(task, self._auditor.audit(task))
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
            schedule.mark_due(self.track, schedule.newest_with(self.track, (Status.UNOBTAINABLE, Status.UNDECIDED)))

    def audit(self) -> None:
        """The steps, then the ledger. If they come upon an edit, what it makes due is audited too."""
        self._audit_steps()
        self._audit_ledger()
        if self._compare_suspects():
            self._audit_steps()
            self._audit_ledger()

    def _compare_suspects(self) -> bool:
        suspects = sorted(self._suspects - self.records.compared)
        if suspects:
            self._compare(suspects)
        return bool(suspects)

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
            repeats_steps=True,
        )
        attempt = self._auditor.audit(task)
        self._auditor.note(task, attempt)
        self._suspects |= self.records.suspects(attempt.traffic)
        if attempt.report and not attempt.is_troubled:
            track.standing = attempt.report.sections.get("standing") or track.standing

    def _audit_steps(self) -> None:
        """Newest first, since a long backlog should not hold up today's news."""
        steps = self.track.steps
        due = [number for number, result in steps.items() if result.is_due]
        due.sort(key=lambda number: (steps[number].tried_at if steps[number].trouble else 0, -number))
        troubled = 0
        for place, number in enumerate(due, 1):
            result = steps[number]
            if self.desk.is_out_of_time or troubled >= TROUBLED_IN_A_ROW:
                return
            had_trouble = bool(result.trouble)
            self._audit_step(number, result)
            troubled = troubled + 1 if had_trouble and result.trouble else 0
            self.desk.progress.note(f"{step_title(self.track, result)} ({place} of {len(due)}): {result.status}")
            self.desk.save_now_and_then()

    def _audit_step(self, number: int, result: Result) -> None:
        orders, progress = self.desk.orders, self.desk.progress
        task = Task(
            step_page(self.track, result),
            step_title(self.track, result),
            orders.command("replay", self.watched.noun, result.label, *orders.step_flags),
            result,
            lambda: audit_step(self.watched.describe(number, orders.options, progress), orders.options, progress),
            tuple(orders.require),
        )
        attempt = self._auditor.audit(task)
        records = {link: read for link, read in attempt.traffic.read.items() if self.records.terms(link)}
        if self._auditor.note(task, attempt, rests_on=records):
            self.desk.audited[task.page] = result
        self._suspects |= self.records.suspects(attempt.traffic)
        if attempt.is_troubled:
            return
        self.records.remember(number, attempt.traffic, is_settled=result.status not in UNSETTLED)
        if attempt.report:
            result.checked, result.unchecked = coverage_of(attempt.report, self.watched.main_checks)
            # A mismatch has two outcomes, the publisher's and ours, and its note gives both.
            result.outcome = Outcome() if result.status is Status.MISMATCH else self.watched.outcome(attempt.report)

    def finish(self) -> None:
        """Note how lately the records are known to have been as we hold them."""
        self.desk.compared += len(self.records.compared)
        times = [self.track.records[link].compared_at for link in self.records.main()]
        self.track.all_compared_at = min(times, default=0)
