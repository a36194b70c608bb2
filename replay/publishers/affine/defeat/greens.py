"""A RED turn's batch beside those of the nearest GREEN turns.

Those turns had other heads and other tasks, and there is no control. So this shows how a batch
differs, and never that the difference lost the turn.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median
from typing import Any

from replay.document import Document
from replay.errors import NotFoundError, ReplayError
from replay.explain.defeat import SECTION, TOPICS
from replay.explain.figures import share
from replay.publishers.affine.defeat.batch import Totals, published_rollouts
from replay.publishers.affine.publisher import TURNS, AffinePublisher, turn_link
from replay.publishers.affine.turn.record import Turn
from replay.report import Report
from replay.trust import accuses
from replay.wording import count, join_truncated

MAX_GREENS_READ = 8
"""Our limit on downloads. A real turn.json with 900 rollouts is most of a megabyte."""
_FEATURES_NAMED = 3

_SIZES: dict[str, Callable[[Totals], float | None]] = {
    "rollouts": lambda totals: totals.rollouts,
    "tokens a rollout": lambda totals: totals.tokens / totals.rollouts if totals.tokens and totals.rollouts else None,
}
_SHARES: dict[str, Callable[[Totals], float | None]] = {
    "correct rollouts": lambda totals: share(totals.correct, totals.rollouts),
    "unresolved rollouts": lambda totals: share(totals.unresolved, totals.rollouts),
    "derailed rollouts": lambda totals: share(totals.cut_rollouts, totals.rollouts),
    "groups with no advantage": lambda totals: share(totals.silent_groups, totals.groups),
    "tokens outside the support": lambda totals: totals.outside_share,
}


def beside_greens(report: Report, open_site: Callable[[], AffinePublisher | None]) -> Report:
    """The report of one RED turn, with the comparison in its explanation. Any other report is left as it is.

    The site is opened anew, so that no trouble with these files can reach the audit's own.
    """
    batch = report.sections.get("batch")
    if not batch or not report.sections.get(SECTION) or accuses(report.checks):
        return report
    greens: dict[int, Totals] = {}
    note = "No GREEN turn of this kind is near enough to compare with."
    try:
        if publisher := open_site():
            for epoch, totals in _nearest_greens(publisher, report.sections["epoch"], batch["free_file"]):
                greens[epoch] = totals
    except ReplayError:
        note = "The GREEN turns could not be read, to compare with."
    features = _features(Totals(**batch["totals"]), list(greens.values()))
    (explanation,) = report.sections[SECTION]
    notes = explanation["notes"] | {"others": _comparison(features, len(greens)) if features else note}
    explanation = explanation | {
        "notes": {topic: notes[topic] for topic in TOPICS if topic in notes},
        "greens": {"epochs": sorted(greens), "features": features},
    }
    return replace(report, sections=report.sections | {SECTION: [explanation]})


def _nearest_greens(publisher: AffinePublisher, epoch: int, is_free_file: bool) -> Iterator[tuple[int, Totals]]:
    listed = {row["epoch"] for row in publisher.all_rows(TURNS) if row.hint("decision") == "green"} - {epoch}
    for other in sorted(listed, key=lambda other: (abs(other - epoch), other))[:MAX_GREENS_READ]:
        try:
            fetched = publisher.site.read(turn_link(other))
        except NotFoundError:
            continue
        # Validating a real turn takes longer than the rest, and `Totals` checks each figure that it takes.
        turn = Turn(fetched.name, fetched.data)
        if turn.hint("decision.decision") == "green" and turn.is_free_file == is_free_file:
            yield other, _totals(turn)


def _totals(turn: Document) -> Totals:
    return Totals.of(turn, published_rollouts(turn))


def _features(own: Totals, greens: list[Totals]) -> list[dict[str, Any]]:
    """Each that this batch and some GREEN one both state."""
    features = []
    for name, read in (_SIZES | _SHARES).items():
        value = read(own)
        theirs = [each for each in map(read, greens) if each is not None]
        if value is not None and theirs:
            features.append(
                {"feature": name, "is_share": name in _SHARES, "value": value, "greens": len(theirs)}
                | {"lowest": min(theirs), "median": median(theirs), "highest": max(theirs)}
                | {"outside": not min(theirs) <= value <= max(theirs)}
            )
    return features


def _comparison(features: list[dict[str, Any]], greens: int) -> str:
    them = f"the {count(greens, 'nearest GREEN batch')}"
    outside = [_described(each) for each in features if each["outside"]]
    tally = f"{len(outside)} of {count(len(features), 'figure')}"
    # Of n + 1 batches that are alike, each is as likely as any other to be the lowest or the highest.
    by_chance = sum(2 / (each["greens"] + 1) for each in features)
    if len(outside) <= by_chance:
        return f"It lies outside the range of {them} in {tally}, no more than chance would give."
    named = join_truncated(outside, _FEATURES_NAMED)
    # Even with every GREEN read, a batch like the rest is the most unusual of them one time in nine.
    caution = f"That may be only chance, which gives up to {by_chance:.1f} on average."
    return f"It lies outside the range of {them} in {tally}: {named}. {caution}"


def _described(feature: dict[str, Any]) -> str:
    form = ".1%" if feature["is_share"] else ",.0f"
    span = " to ".join(dict.fromkeys(format(feature[end], form) for end in ("lowest", "highest")))
    return f"{feature['feature']} ({feature['value']:{form}} against {span})"
