"""Two trainers' own results for one step, stage by stage. Nothing is recomputed, and nobody is accused."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replay.audit.step import PublishedStep, Trace, TracedRow, TrainerState
from replay.audit.trace.gaps import finite_or_none, name_factor
from replay.bf16 import Array, sum_of_squares
from replay.checkpoints.tensors import Tensors, spans
from replay.errors import InputError
from replay.report import Report
from replay.trust import Basis, Check, Finding, accuses, conclude, nothing_to_check, skipped
from replay.wording import brief, count, join_truncated

STAGES = ("start", "batch", "advantages", "loss", "gradient", "optimizer")
ROUNDING = 1e-5
"""A gap under this share is what another order of fp32 sums gives. A later, larger one is named before it."""
FACTOR_RESIDUAL = 0.1
"""A multiple of the old values explains the new ones if it leaves less than this share of the gap."""
_ABSENT = "(not set)"


@dataclass(frozen=True)
class Difference:
    text: str
    share: float = math.inf
    """Of the old values' norm. Infinite where the two cannot be measured against each other."""


@dataclass
class _Stage:
    """What comparing one stage found."""

    differences: list[Difference] = field(default_factory=list)
    """The largest first."""
    left_out: list[str] = field(default_factory=list)
    """What only one of the records holds."""
    error: InputError | None = None
    """For a file that could not be read."""

    @property
    def share(self) -> float:
        return self.differences[0].share if self.differences else 0.0


@dataclass(frozen=True)
class _LeftOut:
    text: str


def _held_by_one(what: str, *, by_new: bool) -> _LeftOut:
    return _LeftOut(f"{what}, which only the {'new' if by_new else 'old'} record holds")


class _Gap:
    """The distance between new and old values, gathered in parts."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._old = self._new = self._product = 0.0
        self._by_part: dict[str, float] = {}

    def add(self, part: str, new: Array, old: Array, base: tuple[Array, Array] | None = None) -> None:
        """With a base, what is compared is each side's change from its own."""
        with np.errstate(all="ignore"):
            new, old = (each.astype(np.float64) for each in (new, old))
            if base:
                new, old = new - base[0], old - base[1]
            same = (new == old) | (np.isnan(new) & np.isnan(old))
            gap = sum_of_squares(np.where(same, 0, new - old))
            self._by_part[part] = self._by_part.get(part, 0.0) + (gap if math.isfinite(gap) else math.inf)
            new, old = (np.where(same & ~np.isfinite(each), 0, each) for each in (new, old))
            self._old += sum_of_squares(old)
            self._new += sum_of_squares(new)
            self._product += float((new * old).sum())

    def differences(self) -> Iterator[Difference]:
        gap = sum(self._by_part.values())
        if not gap:
            return
        where = max(self._by_part, key=self._by_part.__getitem__)
        if not math.isfinite(gap) or not self._old:
            yield Difference(f"{self._what} differ in {where}, where one side is zero or not finite")
            return
        share = math.sqrt(gap / self._old)
        factor = self._product / self._old
        is_a_multiple = share > ROUNDING and self._new - factor * self._product < FACTOR_RESIDUAL**2 * gap
        detail = next(iter(name_factor(factor) if is_a_multiple else ()), f"most in {where}")
        amount = f"{share:.2%}" if share >= 1e-3 else f"{share:.1e}"
        yield Difference(f"{self._what} differ by {amount} of the old, {detail}", share)


def _tensors(
    what: str, new: Tensors, old: Tensors, bases: tuple[Tensors, Tensors] | None = None
) -> Iterator[Difference]:
    shapes = [{name: tensor.shape for name, tensor in side.items()} for side in (new, old)]
    if strangers := sorted(name for name in new.keys() | old.keys() if shapes[0].get(name) != shapes[1].get(name)):
        yield Difference(f"{what} have other tensors: {join_truncated(map(brief, strangers), 2)}")
        return
    if _files(new) == _files(old) and (bases is None or _files(bases[0]) == _files(bases[1])):
        return
    gap = _Gap(what)
    for name, tensor in new.items():
        for span in spans(tensor.size):
            base = (bases[0][name].values(*span), bases[1][name].values(*span)) if bases else None
            gap.add(name, tensor.values(*span), old[name].values(*span), base)
    yield from gap.differences()


def _files(tensors: Tensors) -> set[str]:
    return {tensor.file_sha256 for tensor in tensors.values()}


def _moments(what: str, new: TrainerState, old: TrainerState) -> Iterator[Difference]:
    if new.updates_done != old.updates_done:
        name = min(name for name, _ in new.updates_done.items() ^ old.updates_done.items())
        done = [state.updates_done.get(name, 0) for state in (new, old)]
        yield Difference(
            f"{what} of {brief(name, 120)} come from {count(done[0], 'update')}, and the old from {done[1]}"
        )
        return
    for place, order in enumerate(("first", "second")):
        sides = [{name: moments[place] for name, moments in state.moments.items()} for state in (new, old)]
        yield from _tensors(f"{what} of the {order} order", sides[0], sides[1])


class _Pair:
    """Rows are matched by their place in the generation or else by their tokens, and never by micro-batch."""

    def __init__(self, new: Trace, old: Trace) -> None:
        self._new = new
        self._old = old
        self._has_rewards = not (new.rewards.error or old.rewards.error)
        self._new_rows = _keyed(new.rows, by_name=self._has_rewards)
        self._old_rows = _keyed(old.rows, by_name=self._has_rewards)
        self._rows = [(row, self._old_rows[key]) for key, row in self._new_rows.items() if key in self._old_rows]

    @property
    def shares_rows(self) -> bool:
        return bool(self._rows)

    def compare(self, stage: str) -> _Stage:
        """A file that cannot be read ends the stage, and leaves what was found before it."""
        found = _Stage()
        try:
            for each in getattr(self, stage)():
                if isinstance(each, Difference):
                    found.differences.append(each)
                else:
                    found.left_out.append(each.text)
        except InputError as error:
            found.error = error
        found.differences.sort(key=lambda each: -each.share)
        return found

    def start(self) -> Iterator[Difference]:
        new = self._new.before()
        old = self._old.before()
        yield from _tensors("the starting weights", new.weights, old.weights)
        yield from _moments("the starting moments", new, old)

    def batch(self) -> Iterator[Difference | _LeftOut]:
        if self._new_rows.keys() != self._old_rows.keys():
            sizes = f"the new step has {count(len(self._new_rows), 'row')} and the old {len(self._old_rows):,}"
            yield Difference(f"{sizes}, of which {len(self._rows):,} are shared")
        if other := [new.name for new, old in self._rows if not _has_same_tokens(new, old)]:
            yield Difference(
                f"{count(len(other), 'rollout')} of {len(self._rows):,} have other tokens: {join_truncated(other, 3)}"
            )
        if not self._has_rewards:
            yield _LeftOut(f"the rewards: {self._new.rewards.error or self._old.rewards.error}")
            return
        tables = [[each.rewards_NF for each in trace.rewards()] for trace in (self._new, self._old)]
        if [each.shape for each in tables[0]] != [each.shape for each in tables[1]]:
            yield Difference("the rewards are of other functions or rollouts")
            return
        gap = _Gap("the rewards")
        for new_NF, old_NF in zip(*tables, strict=True):
            for place in range(len(new_NF)):
                gap.add(f"row {place}", new_NF[place], old_NF[place])
        yield from gap.differences()

    def _by_row(self, what: str, values: Callable[[TracedRow], Array | None]) -> Iterator[Difference | _LeftOut]:
        gap = _Gap(what)
        unpaired: Counter[bool] = Counter()
        for new, old in self._rows:
            new_K = values(new)
            old_K = values(old)
            if (new_K is None) != (old_K is None):
                unpaired[old_K is None] += 1
            # Rows of other lengths have other tokens, which the batch's stage reports.
            if new_K is not None and old_K is not None and len(new_K) == len(old_K):
                gap.add(new.name, new_K, old_K)
        for by_new, rows in unpaired.items():
            yield _held_by_one(f"{what} of {count(rows, 'row')}", by_new=by_new)
        yield from gap.differences()

    def advantages(self) -> Iterator[Difference | _LeftOut]:
        return self._by_row("the advantages", lambda each: np.array([each.row.advantage]))

    def loss(self) -> Iterator[Difference | _LeftOut]:
        def own_tokens(values_T: Array | None, each: TracedRow) -> Array | None:
            return None if values_T is None else values_T[: len(each.row.tokens.targets)]

        yield from self._by_row("the log-probs", lambda each: own_tokens(each.logp_T, each))
        yield from self._by_row("the old log-probs", lambda each: each.row.old_logp_K)
        yield from self._by_row("the reference's log-probs", lambda each: each.row.reference_K)
        yield from self._by_row("the loss's slopes", lambda each: own_tokens(each.slope_T, each))
        new, old = (sum(each.loss for each in trace.micro_batches) for trace in (self._new, self._old))
        if new != old and not (math.isnan(new) and math.isnan(old)):
            # The loss nearly cancels, so its gap is set against the size of its terms.
            terms = sum(float(np.abs(each.slope_T).sum()) for each in self._old.rows if each.slope_T is not None)
            size = terms or sum(abs(each.loss) for each in self._old.micro_batches)
            share = abs(new - old) / size if size and math.isfinite(size + new) else math.inf
            yield Difference(f"the loss is {new:.9g}, and was {old:.9g}", share)

    def gradient(self) -> Iterator[Difference | _LeftOut]:
        new = self._new.gradient_norm
        old = self._old.gradient_norm
        if (new is None) != (old is None):
            yield _held_by_one("the norm before clipping", by_new=old is None)
        if new is not None and old is not None and new != old:
            yield Difference(f"the norm before clipping is {new:.9g}, and was {old:.9g}", abs(new - old) / (old or new))
        yield from _tensors("the gradients", self._new.gradient(), self._old.gradient())

    def optimizer(self) -> Iterator[Difference]:
        new = self._new.after()
        old = self._old.after()
        bases = self._new.before().weights, self._old.before().weights
        yield from _tensors("the changes of the weights", new.weights, old.weights, bases)
        yield from _moments("the new moments", new, old)


def _keyed(rows: Iterable[TracedRow], *, by_name: bool) -> dict[tuple[str | bytes, int], TracedRow]:
    """A step may go over a row more than once."""
    seen: Counter[str | bytes] = Counter()
    keyed = {}
    for row in rows:
        key = row.name if by_name else row.row.tokens.tokens.tobytes()
        keyed[key, seen[key]] = row
        seen[key] += 1
    return keyed


def _has_same_tokens(new: TracedRow, old: TracedRow) -> bool:
    new_tokens = new.row.tokens
    old_tokens = old.row.tokens
    return new_tokens.prompt_length == old_tokens.prompt_length and np.array_equal(new_tokens.tokens, old_tokens.tokens)


def changed_settings(new: Mapping[str, Any], old: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those that both runs have come first. One that only one run has counts only if it is on."""

    def is_changed(name: str) -> bool:
        if name in new and name in old:
            return new[name] != old[name]
        return bool(new.get(name) or old.get(name))

    names = [name for name in {**new, **old} if is_changed(name)]
    names.sort(key=lambda name: name not in new or name not in old)
    return [{"name": name, "old": old.get(name, _ABSENT), "new": new.get(name, _ABSENT)} for name in names]


def require_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance < 1:
        raise InputError(f"--tolerance: {tolerance} is not usable; give a share from 0 up to 1, as 1e-4")


def _check(name: str, stage: _Stage, tolerance: float, *, is_rounding: bool) -> Check:
    """`is_rounding` says that a later stage differs by more than rounding, and this one by no more."""
    detail = join_truncated((each.text for each in stage.differences), 3, "; ")
    findings = []
    if stage.share > tolerance and is_rounding:
        findings.append(Finding(Basis.ODDITY, f"{detail}; no more than rounding"))
    elif stage.share > tolerance:
        findings.append(Finding(Basis.RECORD, detail))
    if stage.error:
        findings.append(Finding(Basis.COPY, str(stage.error)))
    same = "what both records hold is the same, bit for bit" if stage.left_out else "the same, bit for bit"
    return conclude(f"against.{name}", findings, detail or same)


def compare_steps(new: PublishedStep[Trace], old: PublishedStep[Trace], tolerance: float) -> Report:
    """A stage fails if any of its values differs by more than `tolerance`, as a share of the old ones.

    A file that cannot be read raises its error, unless some other file shows a difference.
    """
    pair = _Pair(new.evidence, old.evidence)
    stages = {name: pair.compare(name) for name in STAGES}
    failing = [name for name, stage in stages.items() if stage.share > tolerance]
    beyond_rounding = [name for name in failing if stages[name].share > ROUNDING]
    first = next(iter(beyond_rounding or failing), None)
    before_first = STAGES[: STAGES.index(first)] if first else ()
    checks = {name: _check(name, stage, tolerance, is_rounding=name in before_first) for name, stage in stages.items()}
    if not pair.shares_rows:
        checks["advantages"] = skipped("against.advantages", nothing_to_check("the two steps share no row"))
    errors = [stage.error for stage in stages.values() if stage.error]
    if errors and not accuses(checks.values()):
        raise errors[0]
    settings = changed_settings(new.evidence.settings, old.evidence.settings)
    section = {
        "number": new.evidence.number,
        "first_differing_stage": first,
        "gaps": {name: None if stage.error else finite_or_none(stage.share) for name, stage in stages.items()},
        "changed_settings": settings,
    }
    return Report(
        subject=f"{new.subject} against the old run's",
        scope="the two trainers' own results, which says nothing of whether either is right",
        checks=tuple(checks.values()),
        summary=tuple(_summary(first, stages, settings)),
        not_checked=tuple(text for stage in stages.values() for text in stage.left_out),
        sections={"against": section, "inputs": {"new": new.key, "old": old.key}},
    )


def _summary(first: str | None, stages: Mapping[str, _Stage], settings: list[dict[str, Any]]) -> list[str]:
    lines = []
    if first:
        lines.append(f"The first stage that differs is {first}: {stages[first].differences[0].text}.")
    if settings:
        changes = (f"{each['name']} from {brief(each['old'], 40)} to {brief(each['new'], 40)}" for each in settings)
        lines.append(f"Changed: {join_truncated(changes, 8)}.")
    elif first:
        lines.append("No setting or version changed.")
    return lines
