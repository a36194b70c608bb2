"""The report of a range: a row for each step, and once each what the steps warn of and leave unchecked."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from replay.audit.reporting import cause_of, spans
from replay.audit.series import Series
from replay.report import Report
from replay.trust import Basis, Check, Finding, Status, conclude
from replay.wording import count, moment, redact, sentence

NO_REPORT = "no report"
WITHHELD = "withheld"
SOURCE_CHECK = "source.files"
WARNINGS_SHOWN = 8
_STATUSES: dict[str, Status] = {"mismatch": "fail", "exact": "pass", "consistent": "pass"}

Entry = dict[str, Any]
"""One step's result, as the store keeps it and the report lists it."""


@dataclass(frozen=True)
class Earlier:
    """The steps that an earlier `--since-last` reported and that have not passed since. They are no news."""

    mismatched: Sequence[int] = ()
    undecided: Sequence[int] = ()
    """Tried again in this run."""
    out_of_range: Sequence[int] = ()
    """Undecided too, and not among the steps that this run covers."""


def range_report(series: Series, entries: Mapping[int, Entry], earlier: Earlier, depth: str) -> Report:
    """`entries` are by number, in order. It is empty if `--since-last` found nothing new."""
    noun = series.noun
    checks = [_step_check(f"{noun}.{number}", entry) for number, entry in entries.items()]
    findings = [Finding(Basis.UNREAD, reason) for reason in series.unreadable]
    findings += [Finding(Basis.ODDITY, text) for text in series.oddities]
    if findings:
        checks.append(conclude(SOURCE_CHECK, findings, ""))
    is_up_to_date = not entries and not series.unreadable
    if is_up_to_date:
        listed = f"the source lists {count(len(series.numbers), noun)}, and earlier runs audited each"
        checks.append(conclude("source.index", [], listed))
    tally = Counter(entry["verdict"] for entry in entries.values())
    now, origin = moment(time.time()), redact(str(series.source_key[0]))
    return Report(
        subject=_subject(series, list(entries)),
        scope=_scope(series, tally, depth),
        checks=tuple(checks),
        summary=(*_summary(series, entries, tally, earlier), f"As of {now}, from {origin}."),
        not_checked=tuple(_not_checked(series, entries, earlier)),
        sections={
            f"{noun}s": list(entries.values()),
            "counts": dict(tally),
            "up_to_date": is_up_to_date,
            "earlier": {"mismatched": [*earlier.mismatched], "undecided": [*earlier.undecided, *earlier.out_of_range]},
            "audited_at": now,
            "source": {"url": origin},
        },
    )


def _step_check(check_id: str, entry: Entry) -> Check:
    detail = WITHHELD if entry["verdict"] == WITHHELD else entry["note"] or entry["verdict"]
    return Check(check_id, _STATUSES.get(entry["verdict"], "skipped"), detail, undecided=entry["exit_code"] > 1)


def _named(noun: str, numbers: Sequence[int]) -> str:
    return f"{noun}{'s' if len(numbers) > 1 else ''} {spans(numbers)}"


def _subject(series: Series, numbers: Sequence[int]) -> str:
    if not numbers:
        return f"no new {series.noun}s" + (" in the files that could be read" if series.unreadable else "")
    return f"{series.noun} {numbers[0]}" if len(numbers) == 1 else f"{series.noun}s {numbers[0]} to {numbers[-1]}"


def _scope(series: Series, tally: Counter[str], depth: str) -> str:
    noun = series.noun
    if not tally:
        return f"only whether the source lists a {noun} that earlier runs did not audit"
    undecided = tally["inconclusive"]
    scope = f"{count(tally.total() - tally[WITHHELD] - tally[NO_REPORT], noun)} at depth {depth}"
    if undecided:
        scope += f", {undecided:,} of them undecided"
    if tally[NO_REPORT]:
        scope += f"; {tally[NO_REPORT]:,} could not be audited"
    return f"{scope}; withheld {noun}s are counted apart" if tally[WITHHELD] else scope


def _summary(series: Series, entries: Mapping[int, Entry], tally: Counter[str], earlier: Earlier) -> Iterator[str]:
    if tally:
        yield ", ".join(f"{times:,} {verdict}" for verdict, times in tally.items()) + "."
    if earlier.mismatched:
        yield f"An earlier run found a mismatch in {_named(series.noun, earlier.mismatched)}."
    warnings = _by_cause({number: entry.get("warnings", ()) for number, entry in entries.items()})
    for texts in warnings[:WARNINGS_SHOWN]:
        yield sentence(_for_steps(series.noun, texts))
    if len(warnings) > WARNINGS_SHOWN:
        yield f"--json has {count(len(warnings) - WARNINGS_SHOWN, 'more warning')}."
    if entries or earlier.mismatched or earlier.undecided:
        by_gravity = [number for code in (1, 3, 2, 0) for number, each in entries.items() if each["exit_code"] == code]
        command = f"replay {series.noun} {[*by_gravity, *earlier.mismatched, *earlier.undecided][0]}"
        yield f"For one {series.noun}'s evidence, run `{command}` with the same source and depth."


def _by_cause(lines: Mapping[int, Sequence[str]]) -> list[dict[int, str]]:
    """For each cause, what each step that has it says of it."""
    causes: dict[tuple[str, int], dict[int, str]] = {}
    for number, texts in lines.items():
        seen: Counter[str] = Counter()
        for text in texts:
            cause = cause_of(text)
            causes.setdefault((cause, seen[cause]), {})[number] = text
            seen[cause] += 1
    return list(causes.values())


def _for_steps(noun: str, texts: Mapping[int, str]) -> str:
    first, *others = texts
    if len(set(texts.values())) == 1:
        return f"{_named(noun, list(texts))}: {texts[first]}"
    return f"{noun} {first}: {texts[first]}; likewise {_named(noun, others)}"


def _not_checked(series: Series, entries: Mapping[int, Entry], earlier: Earlier) -> Iterator[str]:
    left_out = {
        "still undecided when tried again, as an earlier run reported": earlier.undecided,
        "undecided in an earlier run, and not among those that this one covers": earlier.out_of_range,
    }
    for number, entry in entries.items():
        for gap in entry.get("gaps", ()):
            left_out[gap] = [*left_out.get(gap, ()), number]
    yield from (f"{_named(series.noun, numbers)}: {why}" for why, numbers in left_out.items() if numbers)
    if series.absent:
        yield f"{_named(series.number_name, series.absent)}: no {series.noun} is published"
    if not entries:
        yield f"whether a {series.noun} that was audited has changed since: use `replay watch`"
    audited = {number: entry for number, entry in entries.items() if entry["verdict"] not in (WITHHELD, NO_REPORT)}
    causes = _by_cause({number: _beside_its_finding(entry) for number, entry in audited.items()})
    for texts in sorted(causes, key=len, reverse=True):
        is_of_all = len(texts) == len(audited) and len(set(texts.values())) == 1
        yield next(iter(texts.values())) if is_of_all else _for_steps(series.noun, texts)


def _beside_its_finding(entry: Entry) -> list[str]:
    """What a step left unchecked, but for the reason that its own check in the range gives."""
    reason = entry["note"].partition(": ")[2] if entry["exit_code"] else ""
    return [line for line in entry.get("not_checked", ()) if not reason or not line.endswith(f": {reason}")]
