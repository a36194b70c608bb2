"""Stage `gradient`: the backward pass within measured noise, and the clip.

The thresholds were set with `benchmarks.trl`, whose results are in docs/trl.md.
Shapes: U micro-batches, P probed weights.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from replay.audit.step import Trace
from replay.audit.trace import gaps
from replay.bf16 import Array, sum_of_squares
from replay.checkpoints.tensors import UNIT_ROUNDOFF, Tensors, spans
from replay.errors import InputError
from replay.findings import Attempt, Findings, check, contrast
from replay.training.clipping import clip_factor
from replay.trust import Basis, nothing_to_check
from replay.wording import count, join_truncated

if TYPE_CHECKING:
    from replay.audit.trace.replayed import Replayed

FLOOR = 1e-3
"""A gap of this share of a gradient needs no measure of noise."""
TENSOR_FLOOR = 1e-5
"""Of the whole gradient, for a tensor whose own is nearly zero."""
WHOLE_NOISE = 2.5
TENSOR_NOISE = 5.0
"""One tensor's noise varies more from run to run than the whole model's."""
MOST_NOISE = 0.3
"""Of the gradient. Beyond it, even no gradient at all would lie near what is allowed."""
MOST_CONDITION = 1e3
"""Beyond it, some micro-batches have so nearly one gradient that their weights cannot be told apart."""
LEAST_EFFECT = 0.25
"""How far a micro-batch's fitted weight must be from its due to be named."""

Reader = Callable[[str, int, int], Array]


@dataclass(frozen=True)
class Sums:
    """Of our gradient and another, over some weights."""

    ours: float = 0.0
    other: float = 0.0
    product: float = 0.0
    gap: float = 0.0

    def __add__(self, more: "Sums") -> "Sums":
        return Sums(*(own + added for own, added in zip(astuple(self), astuple(more), strict=True)))

    @property
    def norm(self) -> float:
        return math.sqrt(self.ours)

    @property
    def distance(self) -> float:
        return math.sqrt(self.gap) if math.isfinite(self.gap) else math.inf

    @property
    def factor(self) -> float:
        """The multiple of ours that is nearest to the other."""
        return self.product / self.ours if self.ours and math.isfinite(self.product) else 1.0

    @property
    def distance_after_factor(self) -> float:
        """Of the other from that multiple, in the units of ours."""
        if not self.factor or not math.isfinite(self.other):
            return math.inf
        return math.sqrt(max(0.0, self.other - self.factor * self.product)) / abs(self.factor)


def _sums(sizes: Mapping[str, int], ours: Reader, other: Reader) -> dict[str, Sums]:
    sums = dict.fromkeys(sizes, Sums())
    for name, size in sizes.items():
        for span in spans(size):
            own, theirs = (read(name, *span).astype(np.float64) for read in (ours, other))
            with np.errstate(all="ignore"):
                product = float((own * theirs).sum())
                sums[name] += Sums(sum_of_squares(own), sum_of_squares(theirs), product, sum_of_squares(own - theirs))
    return sums


def _total(sums: Mapping[str, Sums]) -> Sums:
    return sum(sums.values(), Sums())


def norm_of(tensors: Tensors) -> float:
    """In doubles."""
    squares = (sum_of_squares(each.values(*span)) for each in tensors.values() for span in spans(each.size))
    return math.sqrt(sum(squares))


def _roundoff(tensors: Tensors) -> float:
    return max((UNIT_ROUNDOFF[each.dtype] for each in tensors.values()), default=0.0)


class Clip:
    """The recorded gradient's norm, against the norm that the trainer found before it clipped."""

    def __init__(self, trace: Trace) -> None:
        gradient = trace.gradient()
        self.limit = trace.max_gradient_norm
        self.stated = trace.gradient_norm
        self.found = norm_of(gradient)
        self._tolerance = trace.norm_tolerance + 4 * _roundoff(gradient)
        if self.stated is None:
            self.expected = min(self.found, self.limit) if math.isfinite(self.found) else self.limit
        else:
            self.expected = self.stated * float(clip_factor(self.stated, self.limit))
        self.excess = self.excess_from(self.expected)

    def excess_from(self, norm: float) -> float:
        if not math.isfinite(self.found):
            return math.inf
        return abs(self.found - norm) / (self._tolerance * norm + gaps.TINY)

    def undone(self, our_norm: float) -> float:
        """What multiplies the recorded gradient to give the one before the clip, even if the clip was wrong."""
        if self.excess <= 1:
            return 1 / float(clip_factor(our_norm if self.stated is None else self.stated, self.limit))
        return self.stated / self.found if self.stated and 0 < self.found < math.inf else 1.0


@check("gradient.clip")
def clip(found: Findings, source: Attempt[Clip]) -> str:
    """The gradient that the optimizer got is the one that was measured, scaled down to the limit."""
    clipped = source()
    if clipped.stated is None and clipped.excess <= 1 and not math.isfinite(clipped.limit):
        raise nothing_to_check("the config sets no max_grad_norm, and the record has no norm")
    has_its_own_norm = clipped.stated is None or clipped.excess_from(clipped.stated) <= 1
    causes = ["no clipping"] if has_its_own_norm and clipped.found > clipped.limit else []
    text = contrast(f"with a limit of {clipped.limit:g}, the norm after clipping", clipped.expected, clipped.found)
    gaps.note(found, text, clipped.excess, causes)
    if clipped.stated is None:
        return f"the norm, {clipped.found:.4g}, is within the limit"
    return f"the norm is {clipped.stated:.4g} before clipping and {clipped.found:.4g} after"


class Comparison:
    """The trainer's gradient before the clip against ours. Making one runs the model, once or twice."""

    def __init__(self, replayed: "Replayed", clipped: Clip) -> None:
        self._replayed = replayed
        self._trace = trace = replayed.trace
        self._recorded = trace.gradient()
        self.ours = replayed.update()
        self._scale = clipped.undone(self.ours.step.preclip_norm)
        sizes = {name: tensor.size for name, tensor in self.ours.step.weights.items()}
        self.sums = _sums(sizes, self.ours.gradient.read, self._theirs)
        self.total = _total(self.sums)
        # A gradient in bf16 is rounded once more for each micro-batch that is added to it.
        self._floor = FLOOR + _roundoff(self._recorded) * math.sqrt(len(trace.micro_batches))
        self.noise: dict[str, Sums] | None = None
        if self.worst > 1:
            self.noise = _sums(sizes, self.ours.gradient.read, replayed.update(second=True).gradient.read)

    def _theirs(self, name: str, start: int, stop: int) -> Array:
        if name not in self._recorded:
            return np.zeros(stop - start)
        return self._recorded[name].values(start, stop).astype(np.float64) * self._scale

    def share(self, distance: float) -> float:
        """Of our gradient's norm or, if we have none, of the trainer's."""
        return distance / (self.total.norm or math.sqrt(self.total.other) or 1.0)

    @property
    def noise_share(self) -> float:
        return self.share(_total(self.noise).distance) if self.noise else 0.0

    @property
    def allowed(self) -> float:
        return (self._floor + WHOLE_NOISE * self.noise_share) * self.total.norm + gaps.TINY

    def tensor_excesses(self) -> dict[str, float]:
        usual = self.noise_share
        excesses = {}
        for name, sums in self.sums.items():
            noise = max(self.noise[name].distance, usual * sums.norm) if self.noise else 0.0
            allowed = 2 * self._floor * sums.norm + TENSOR_FLOOR * self.total.norm + TENSOR_NOISE * noise
            excesses[name] = sums.distance / (allowed + gaps.TINY)
        return excesses

    @property
    def worst(self) -> float:
        return max(self.total.distance / self.allowed, *self.tensor_excesses().values())

    def causes(self) -> list[str]:
        """A factor, or some sum of the micro-batches' gradients and the last step's, that gives the trainer's."""
        if self.total.distance <= self.allowed:
            return []
        if self.total.distance_after_factor <= self.allowed:
            return gaps.name_factor(self.total.factor)
        columns = self._columns()
        probes = self.ours.gradient.probes.positions
        theirs_P = self._at_probes(self._recorded, probes) * self._scale
        if not np.isfinite(theirs_P).all() or not columns:
            return []
        x_PU = np.stack([column for column, _ in columns.values()], axis=1)
        if np.linalg.cond(x_PU) > MOST_CONDITION:
            return []
        weights_U = np.linalg.lstsq(x_PU, theirs_P)[0]
        if np.linalg.norm(theirs_P - x_PU @ weights_U) > self.share(self.allowed) * np.linalg.norm(theirs_P):
            return []
        wrong = [
            f"{name} counted {weight:z.2f} times"
            for (name, (_, due)), weight in zip(columns.items(), weights_U, strict=True)
            if abs(weight - due) > LEAST_EFFECT
        ]
        return [join_truncated(wrong, 3, " and ")] if wrong else []

    def _columns(self) -> dict[str, tuple[Array, float]]:
        """Each part's gradient at the probes, and the weight that it should have."""
        gradient = self.ours.gradient
        probes = gradient.probes.positions
        terms = zip(gradient.probes.unit_of_row, self.ours.scored.terms, strict=True)
        active_U = np.array(sorted({unit for unit, term in terms if term.has_gradient}), int)
        x_UP = np.hstack([gradient.unit_gradients(name, active_U) for name in probes]).astype(np.float64)
        columns = {self._trace.micro_batches[unit].name: (x_UP[unit], 1.0) for unit in active_U}
        if earlier := self._trace.earlier.or_none():
            with suppress(InputError):  # It could only explain a fault, and that step's own audit names the file.
                columns[f"the gradient of {earlier.subject}"] = self._at_probes(earlier.gradient(), probes), 0.0
        return columns

    @staticmethod
    def _at_probes(tensors: Tensors, probes: Mapping[str, Array]) -> Array:
        parts = [tensors[name].at(at) if name in tensors else np.zeros(len(at)) for name, at in probes.items()]
        return np.concatenate(parts).astype(np.float64)

    def describe(self, names: Sequence[str]) -> str:
        def one(name: str) -> str:
            sums = self.sums[name]
            if not sums.other:
                return f"{name} has no gradient"
            if not math.isfinite(sums.other):
                return f"{name} is not finite"
            return f"{name} is off by {sums.distance / (sums.norm or math.sqrt(sums.other)):.1%}"

        worst = " and ".join(map(one, names[:2]))
        return worst if len(names) <= 2 else f"{worst} ({len(names):,} of {count(len(self.sums), 'tensor')} differ)"

    def section(self) -> dict[str, Any]:
        """The report's `gradient`. Each figure is a share of our own gradient, of the tensor or of the whole."""

        def of_tensor(sums: Mapping[str, Sums], name: str) -> float | None:
            return gaps.finite_or_none(sums[name].distance / sums[name].norm) if sums[name].norm else None

        return {
            "gap": gaps.finite_or_none(self.share(self.total.distance)),
            "noise": self.noise_share if self.noise else None,
            "excess": gaps.finite_or_none(self.worst),
            "tensors": {
                name: {"gap": of_tensor(self.sums, name), "noise": of_tensor(self.noise, name) if self.noise else None}
                for name in self.sums
            },
        }


@check("gradient.tensors")
def tensors(found: Findings, source: Attempt[Comparison], *, logprobs_are_wrong: bool) -> str:
    """Each tensor's gradient is what a backward pass gives."""
    if logprobs_are_wrong:
        raise nothing_to_check("the forward pass is already wrong")
    comparison = source()
    text = f"the gradient lies {comparison.share(comparison.total.distance):.2%} from ours"
    if comparison.noise:
        text += f", where noise gives {comparison.noise_share:.2%}"
    excesses = comparison.tensor_excesses()
    if comparison.worst > 1:
        names = sorted(excesses, key=lambda name: -excesses[name])
        wrong = [name for name in names if excesses[name] > 1] or names[:1]
        gaps.note(found, f"{comparison.describe(wrong)}; {text}", comparison.worst, comparison.causes())
    if comparison.noise_share > MOST_NOISE:
        found.note(Basis.NOISE, f"the noise is too high to judge: {text}")
    return f"{text}, over {count(len(excesses), 'tensor')}"
