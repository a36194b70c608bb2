"""The findings that follow from edited and deleted records."""

from collections import defaultdict
from collections.abc import Sequence

from replay.watch.comparing import Change, Event
from replay.watch.desk import Desk
from replay.watch.protocol import Watched
from replay.watch.state import Kind, Track, step_page, step_title
from replay.wording import count, join_truncated

MOST_APART = 3
"""If more steps than this meet the same fate on one visit, they share one finding."""
_WORDS = {Event.EDITED: (Kind.EDIT, "edited"), Event.DELETED: (Kind.DELETION, "deleted")}


def note_changes(desk: Desk, watched: Watched, track: Track, changes: Sequence[Change]) -> None:
    desk.rewritten += [change.link for change in changes if change.event is Event.REWRITTEN]
    for event in _WORDS:
        by_owner: defaultdict[int | str, list[Change]] = defaultdict(list)
        for change in changes:
            if change.event is event:
                by_owner[change.owner if change.owner in track.steps else change.link].append(change)
        groups = list(by_owner.values())
        if len(groups) > MOST_APART:
            groups = [[change for group in groups for change in group]]
        for group in groups:
            _add_finding(desk, watched, track, sorted(group, key=lambda change: (change.is_pinned, change.link)))

    def is_back(link: str) -> bool:
        return link in track.records and not track.records[link].is_gone

    desk.log.resolve(each for each in desk.log.standing(Kind.DELETION) if all(map(is_back, each.links)))


def _add_finding(desk: Desk, watched: Watched, track: Track, changes: Sequence[Change]) -> None:
    kind, fate = _WORDS[changes[0].event]
    numbers = sorted({step for each in changes for step in ([each.owner] if each.owner in track.steps else each.steps)})
    results = [track.steps[number] for number in numbers]
    whose = step_title(track, results[0]) if len(results) == 1 else count(len(results), track.noun)
    files = "an audited record was" if len(changes) == 1 else f"{count(len(changes), 'audited record')} were"
    accusing = [str(each.number) for result in results for each in desk.log.mismatches_of(step_page(track, result))]
    after = f", after a mismatch was found there (finding {join_truncated(accusing)})" if accusing else ""
    finding = desk.log.add(
        kind,
        f"{whose}: {files} {fate}{after}",
        (change.text for change in changes),
        desk.orders.command("replay", watched.noun, results[-1].label, "--depth", "documents"),
        subjects=(step_page(track, result) for result in results if result.verdict),
    )
    finding.links = [change.link for change in changes]
    finding.as_of = max(change.last_seen for change in changes) or None
