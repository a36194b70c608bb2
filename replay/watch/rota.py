"""Which records a visit holds against the source. A long run has too many to ask for each time, so they take turns."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from replay.watch.records import Records
from replay.watch.state import Status

FILES_A_VISIT = 256
BYTES_A_VISIT = 8 * 2**20
"""Each queue's turn ends at whichever of the two comes first. A larger pinned file is only asked for its size."""
LONGEST_UNSEEN_SECONDS = 20 * 3600
"""Short of a day, so that each visit of a daily job finds yesterday's records due."""
OVERDUE_A_VISIT = 2400
"""So that a visit's time does not grow without end. A longer run takes a daily job more than one day to go through."""


@dataclass
class Queues:
    """In each, the longest unseen lead."""

    main: list[str] = field(default_factory=list)
    """The records that are not pinned."""
    awaited: list[str] = field(default_factory=list)
    rest: list[str] = field(default_factory=list)
    faulty: list[str] = field(default_factory=list)
    """Those that could not be fetched last time. They go last, so that they hold up no other."""


def queues_of(records: Records) -> Queues:
    queues, track = Queues(), records.track
    for link, record in sorted(track.records.items(), key=lambda item: item[1].compared_at):
        if record.fault:
            queues.faulty.append(link)
        elif record.sha256 is None:
            is_awaited = any(track.steps[step].status is Status.AWAITED for step in record.steps)
            (queues.awaited if is_awaited else queues.rest).append(link)
        elif (terms := records.terms(link)) and not terms.is_pinned:
            queues.main.append(link)
        else:
            queues.rest.append(link)
    return queues


def due(records: Records, steps: Collection[int]) -> list[str]:
    """Those whose turn it is, and the main records of these steps. In a folder, every main record is due."""
    queues = queues_of(records)
    known = records.track.records
    watched_closely = sorted((*queues.main, *queues.awaited), key=lambda link: known[link].compared_at)
    if records.site.folder:
        urgent = watched_closely
    else:
        of_steps = dict.fromkeys(link for link in watched_closely if any(step in steps for step in known[link].steps))
        too_long_ago = records.now - LONGEST_UNSEEN_SECONDS
        overdue = [link for link in watched_closely if known[link].compared_at < too_long_ago and link not in of_steps]
        urgent = [*of_steps, *overdue[:OVERDUE_A_VISIT]]
    in_turn = (link for queue in (queues.main, queues.awaited, queues.rest) for link in _turn(records, queue))
    return list(dict.fromkeys([*urgent, *in_turn, *queues.faulty]))


def _turn(records: Records, queue: list[str]) -> Iterator[str]:
    spent = 0
    for link in queue[:FILES_A_VISIT]:
        if spent >= BYTES_A_VISIT:
            return
        if not is_too_large(records, link):
            spent += records.track.records[link].size
        yield link


def is_too_large(records: Records, link: str) -> bool:
    """To be downloaded only for comparing."""
    if records.track.records[link].size <= BYTES_A_VISIT:
        return False
    terms = records.terms(link)
    return terms is not None and terms.is_pinned
