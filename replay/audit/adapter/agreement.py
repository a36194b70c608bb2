"""Whether a published adapter is the one that its batch gives.

Honest runs drift apart, so no fixed cosine will do. The distance d from the published B·A to our nearer replay is held
against the distance n between our two replays. docs/training.md has the measurements behind each threshold.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from replay.audit.adapter import dropped, edits
from replay.audit.adapter.products import Adapter, Comparison, Gap, ratio
from replay.audit.adapter.retraining import Replay, Retraining
from replay.findings import Findings
from replay.training.lora import layer_of
from replay.training.rows import Row
from replay.trust import Basis
from replay.wording import count, join_truncated

NEAR_EXACT = 0.01
"""Under this d no noise need be measured, unless a row of the batch or of B·A stands out. bf16's n is larger."""
WITHIN_NOISE = 2.5
"""The most that d / n may be for a pass."""
MOST_NOISE = 0.35
"""Above this n, a pass would leave room for another batch's worth of change."""
MODULE_WITHIN_NOISE = 5.0
"""The same as d / n, for one module. Its noise is taken as the larger of its own and n."""
SIZE_WITHIN_NOISE = 0.6
LEAST_SIZE_TOLERANCE = 0.02
"""Noise turns an adapter more than it stretches it, so its size is held to this share of n, or to the least."""
UNRELATED_LAYER = 0.35
"""Rounding spoils early layers far more than late ones, so another batch must leave every layer under this cosine."""
MOST_SWING = 0.5
"""Where one token or one cut can change more than this share of the slopes, rounding alone can give any adapter."""
CONFIRMED = 0.6
WORTH_A_DOUBT = 0.8
"""What a replay without some suspect rows must leave of d, to accuse or to doubt."""
LEAST_TOKENS = 4.0
"""A gradient that comes from fewer tokens can vanish honestly, if they lie at the edge of the support or the clip."""


@dataclass
class Agreement:
    """The figures behind the check, for the report."""

    nearer: Replay
    found: Comparison
    noise: Comparison | None = None
    search: dropped.Search = dropped.Search()
    suspects: Sequence[dropped.Suspect] = ()
    """Those that are accused."""
    edited: list[str] = field(default_factory=list)

    @property
    def is_near_exact(self) -> bool:
        """Adam's first step is nearly a sign, so even fp32 runs differ by a flipped value in a few rows."""
        return self.found.whole.distance <= NEAR_EXACT and self.found.worst_row <= edits.LEAST_ROW_ERROR

    @property
    def figures(self) -> str:
        whole = self.found.whole
        if not whole.ours_O.any():
            return f"our replay leaves B·A at 0, and the published one is {'not' if whole.distance else 'too'}"
        digits = 6 if whole.cosine > 0.9995 else 3
        text = f"B·A has cosine {whole.cosine:.{digits}f} with our {self.nearer.precision} replay"
        if self.noise is None or self.is_near_exact:
            return f"{text} and is {whole.distance:.2%} from it"
        noise = self.noise.whole.distance
        apart = f"are {noise:.1%} apart" if math.isfinite(noise) else "differ on whether there is any gradient"
        return f"{text} and is {whole.distance:.1%} from it, where our two replays {apart}"


def compare(found: Findings, run: Retraining, published: Adapter) -> Agreement:
    """The second replay is run only if the first is not near exact, and a third only to confirm a dropped row."""
    agreement = Agreement(run.first, Comparison.of(published, run.first.adapter()))
    if agreement.is_near_exact and not run.search(run.first, published).suspects:
        return agreement
    second = Comparison.of(published, run.second().adapter())
    best_cosine = max(agreement.found.whole.cosine, second.whole.cosine)
    if second.whole.distance < agreement.found.whole.distance:
        agreement = Agreement(run.second(), second)
    wide, narrow = sorted(run.replays, key=lambda replay: replay.precision == "bf16")
    agreement.noise = noise = Comparison.of(narrow.adapter(), wide.adapter())
    if best_cosine < edits.UNRELATED and noise.whole.cosine > edits.AGREEING and _no_layer_agrees(agreement.found):
        if max(replay.swing() for replay in run.replays) > MOST_SWING:
            found.note(Basis.NOISE, f"{agreement.figures}, but the rounding of one token could sway this training")
        else:
            found.note(Basis.RECORD, f"the adapter was not trained on this batch: {agreement.figures}")
        return agreement
    _look_for_dropped_rows(found, run, published, agreement, noise)
    if not found.contradictions:
        _look_for_edits(found, agreement, noise)
    if not found.contradictions and not agreement.is_near_exact:
        _hold_against_noise(found, agreement, noise)
    return agreement


def _no_layer_agrees(comparison: Comparison) -> bool:
    layers: dict[int, dict[str, Gap]] = {}
    for name, gap in comparison.modules.items():
        layers.setdefault(layer_of(name), {})[name] = gap
    return all(Comparison(modules).whole.cosine < UNRELATED_LAYER for modules in layers.values())


def _is_within_noise(distance: float, noise: Comparison) -> bool:
    return distance <= WITHIN_NOISE * noise.whole.distance and noise.whole.distance <= MOST_NOISE


def _look_for_dropped_rows(
    found: Findings, run: Retraining, published: Adapter, agreement: Agreement, noise: Comparison
) -> None:
    agreement.search = run.search(agreement.nearer, published)
    suspects = agreement.search.suspects
    if not suspects:
        return
    rows = [each.row for each in suspects]
    distance = agreement.found.whole.distance
    left = Comparison.of(published, run.without(agreement.nearer, rows)).whole.distance
    is_testable = any(each.tokens >= LEAST_TOKENS for each in suspects)
    if left > WORTH_A_DOUBT * distance or (not is_testable and _is_within_noise(distance, noise)):
        return
    names = join_truncated((_row_name(run, row) for row in rows), 4)
    pronoun = "it" if len(rows) == 1 else "them"
    figures = (
        f"B·A is {distance:.1%} from our replay and {left:.1%} from one without {pronoun}, "
        f"where our two replays are {noise.whole.distance:.1%} apart"
    )
    is_sure = all(each.tokens >= LEAST_TOKENS for each in suspects)
    if is_sure and left <= CONFIRMED * distance and _is_within_noise(left, noise):
        agreement.suspects = suspects
        found.note(Basis.RECORD, f"{names} gave the adapter no gradient: {figures}")
    else:
        found.note(Basis.NOISE, f"{names} may have given the adapter no gradient: {figures}")


def _row_name(run: Retraining, row: Row) -> str:
    """A row is not told apart from one with the same tokens and advantage in the same updates."""
    numbers = run.schedule.row_numbers
    updates = [own for _, own in run.plan.rows_by_update() if row in own]
    twins = [
        numbers[other]
        for other in updates[0]
        if other is not row
        and (other.advantage, other.tokens.tokens.tobytes()) == (row.advantage, row.tokens.tokens.tobytes())
        and all(other in own for own in updates)
    ]
    alike = f", or row {join_truncated(twins, 3)}, which is the same" if twins else ""
    return f"row {numbers[row]} ({row.origin}{alike})"


def _look_for_edits(found: Findings, agreement: Agreement, noise: Comparison) -> None:
    strays = edits.find_strays(agreement.found, noise)
    rest = agreement.found.without({stray.name: stray.rows for stray in strays})
    for stray in strays:
        if stray.is_clear and _is_within_noise(rest.distance, noise):
            agreement.edited.append(stray.name)
            found.note(Basis.RECORD, f"{stray.text}; the rest of the adapter is within noise")
        else:
            found.note(Basis.NOISE, stray.text)


def _hold_against_noise(found: Findings, agreement: Agreement, noise: Comparison) -> None:
    whole, n = agreement.found.whole, noise.whole.distance
    if n > MOST_NOISE:
        found.note(Basis.NOISE, f"this training is too sensitive to rounding to be checked: {agreement.figures}")
    elif whole.distance > WITHIN_NOISE * n:
        causes = "a noisier trainer would do that, and so would other rows or settings"
        found.note(Basis.NOISE, f"{agreement.figures}; {causes}")
    elif abs(whole.size - 1) > max(SIZE_WITHIN_NOISE * n, LEAST_SIZE_TOLERANCE):
        found.note(
            Basis.NOISE, f"B·A is {whole.size:.2f} times the size of our replay's, as another rate would make it"
        )
    else:
        for name, gap in agreement.found.modules.items():
            times = ratio(gap.distance, max(noise.modules[name].distance, n))
            if times > MODULE_WITHIN_NOISE:
                found.note(
                    Basis.NOISE, f"{name}: B·A is {gap.distance:.1%} from our replay, {times:.1f} times its noise"
                )


def room_left(agreement: Agreement) -> float:
    """The share of B·A that could be changed under a pass."""
    if agreement.noise is None or agreement.is_near_exact:
        return NEAR_EXACT
    return WITHIN_NOISE * agreement.noise.whole.distance


def what_it_vouches_for(run: Retraining, agreement: Agreement) -> str:
    """The limit of a pass, for the user who will quote it."""
    if not agreement.found.whole.ours_O.any():
        return "The batch gives no gradient, so the adapter changes nothing."
    room = f"a change of under about {room_left(agreement):.0%} of B·A could hide"
    if agreement.noise is None or agreement.is_near_exact:
        return f"The agreement is near exact, so only {room} in it."
    rows = count(sum(len(stage.rows) for stage in run.plan.stages), "row")
    search = agreement.search
    # Errors add in squares, so a fainter row's absence could not be confirmed.
    least_effect = agreement.noise.whole.distance * (1 / CONFIRMED**2 - 1) ** 0.5
    tested = sum(
        effect >= least_effect and tokens >= LEAST_TOKENS
        for effect, tokens in zip(search.effects, search.tokens, strict=False)
    )
    if tested:
        singly = f"We could test {tested:,} of {rows} singly, and found none dropped"
        return f"{singly}; {room} in the noise."
    updates = count(run.plan.updates, "update")
    as_a_whole = f"After {updates} on {rows}, this vouches for the batch as a whole, and not for single rows"
    return f"{as_a_whole}; {room} in the noise."
