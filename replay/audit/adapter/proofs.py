"""What can be proved of an adapter without running the model.

Shapes: R is the rank, I a module's inputs and O its outputs.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from replay.audit.adaptation import AdapterClaims, AdapterRecipe
from replay.audit.adapter.products import Pair, product_norm
from replay.bf16 import Array, sum_of_squares
from replay.findings import Attempt, Findings, check
from replay.folding.adapter import Factors
from replay.models.config import Architecture
from replay.models.layout import MULTIMODAL_PREFIX, Layout
from replay.training.lora import adapted_weights, seeded_start
from replay.training.optimizers.adamw import furthest_move
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import count, join_truncated

NORM_TOLERANCE = 1e-4
"""The trainer takes each module's norm in fp32."""
BOUND_SLACK = 1.001
"""For the rounding of Adam's own fp32 arithmetic."""
FP32_STEP = 2.0**-23
"""Each update rounds A by at most this share of its largest value."""
B_ROUNDING = 2e-6
"""How far, as a share, fp32 leaves a first update's B from lr * g / (|g| + eps), with the cap applied and undone."""
GRADIENT_NORM_TOLERANCE = 0.02
"""The trainer sums the gradient's norm in fp32."""


@dataclass(frozen=True)
class Evidence:
    """An adapter's tensors, beside what should hold of them."""

    factors: Attempt[Mapping[str, Factors]]
    recipe: Attempt[AdapterRecipe]
    architecture: Attempt[Architecture]
    claims: Attempt[AdapterClaims]

    def expected_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each weight that should have an adapter, in the order of the seeded draw."""
        is_multimodal = any(name.startswith(MULTIMODAL_PREFIX) for name in self.factors())
        shapes = Layout(self.architecture(), MULTIMODAL_PREFIX if is_multimodal else "model.").shapes()
        return {name: shapes[name] for name in adapted_weights(shapes, self.recipe().targets)}

    def faults_of_shape(self) -> list[str]:
        expected, factors, rank = self.expected_shapes(), self.factors(), self.recipe().rank
        faults = []
        if missing := [name for name in expected if name not in factors]:
            faults.append(f"no factors for {join_truncated(missing, 2)}")
        if extra := [name for name in factors if name not in expected]:
            faults.append(f"factors for {join_truncated(extra, 2)}, which the batch does not target")
        for name, pair in factors.items():
            if name in expected:
                outputs, inputs = expected[name]
                wanted, held = [[rank, inputs], [outputs, rank]], [list(pair.a.shape), list(pair.b.shape)]
                if held != wanted:
                    faults.append(f"{name}: the shapes of A and B expected {wanted}, found {held}")
        return faults

    def beside_start(self) -> Iterator[tuple[str, Array, Array, Array]]:
        """Each module's name, its A, the A that the seed gives, and its B."""
        if self.faults_of_shape():
            raise CannotRunError("the adapter does not have the recipe's tensors")
        shapes, recipe = self.expected_shapes(), self.recipe()
        starts = seeded_start(recipe.seed, recipe.rank, [inputs for _, inputs in shapes.values()])
        for name, start_RI in zip(shapes, starts, strict=True):
            pair = self.factors()[name]
            yield name, pair.a.whole(), start_RI, pair.b.whole()


def update_norm(evidence: Evidence) -> float:
    """Of (alpha / rank) B A over every module, from rank-sized products."""
    recipe = evidence.recipe()
    with np.errstate(all="ignore"):
        norms = [product_norm({name: Pair.read(pair)}) for name, pair in evidence.factors().items()]
    return recipe.alpha / recipe.rank * math.hypot(*norms)


def _cap_factor(evidence: Evidence, norm: float) -> float | None:
    """What undoes the cap on B. None if the cap was met, and the trainer does not say from how far."""
    cap = evidence.recipe().norm_cap
    if not norm >= cap * (1 - NORM_TOLERANCE):
        return 1.0
    before = evidence.claims().norm_before_cap
    return None if before is None else max(1.0, before / cap)


@check("adapter.tensors")
def check_tensors(found: Findings, evidence: Evidence) -> str:
    """The adapter has a pair of factors for each target of the batch, and no other."""
    found.note(Basis.RECORD, *evidence.faults_of_shape())
    return f"{count(len(evidence.factors()), 'module')} of rank {evidence.recipe().rank}, as the batch asks"


@check("adapter.norm")
def check_norm(found: Findings, evidence: Evidence, norm: Attempt[float]) -> str:
    """The update's norm is the stated one, and is within the cap."""
    if not math.isfinite(norm()):
        found.note(Basis.RECORD, "the adapter holds a value that is not finite")
        return ""
    cap = evidence.recipe().norm_cap
    if norm() > cap * (1 + NORM_TOLERANCE):
        found.note(Basis.RECORD, f"the update's norm is {norm():.6g}, above the cap of {cap:g}")
    claims = evidence.claims()
    for where, stated in claims.norms.items():
        found.equal(where, norm(), stated, NORM_TOLERANCE * norm())
    if claims.norm_before_cap is not None:
        capped = min(claims.norm_before_cap, cap)
        found.equal("the stated norm before the cap, once capped,", norm(), capped, NORM_TOLERANCE * norm())
    if not claims.norms:
        raise CannotRunError("no step_norm is stated")
    return f"the update's norm is {norm():.6g}, as stated"


@check("adapter.bound")
def check_bound(found: Findings, evidence: Evidence, norm: Attempt[float]) -> str:
    """No value is further from its seeded start than Adam can carry it."""
    recipe = evidence.recipe()
    reach = sum(furthest_move(run.adam, run.updates) for run in recipe.runs)
    updates = count(recipe.updates, "update")
    uncapped = _cap_factor(evidence, norm()) or 1.0
    furthest = 0.0
    for name, a_RI, start_RI, b_OR in evidence.beside_start():
        rounding = recipe.updates * FP32_STEP * (float(np.abs(start_RI).max()) + reach)
        moves = {
            "A": (np.abs(a_RI.astype(np.float64) - start_RI), reach * BOUND_SLACK + rounding),
            "B": (np.abs(b_OR.astype(np.float64)) * uncapped, reach * BOUND_SLACK + rounding),
        }
        for factor, (moved, allowed) in moves.items():
            largest = float(moved.max())
            furthest = max(furthest, largest)
            if not largest <= allowed:
                place = [int(axis) for axis in np.unravel_index(moved.argmax(), moved.shape)]
                text = f"{factor}{place} is {largest:.4g} from its seeded start, and {updates} can move it {reach:.4g}"
                found.note(Basis.RECORD, f"{name}: {text}")
    return f"the adapter moved at most {furthest:.3g} from its seeded start; in {updates}, Adam can move it {reach:.3g}"


@check("adapter.first_update")
def check_first_update(found: Findings, evidence: Evidence, norm: Attempt[float]) -> str:
    """After a single update A is still its start, since B was 0, and B gives the gradient back."""
    recipe = evidence.recipe()
    if recipe.updates != 1:
        raise nothing_to_check(f"it applies after a single update, and this adapter had {recipe.updates:,}")
    adam = next(run.adam for run in recipe.runs if run.updates)
    uncapped = _cap_factor(evidence, norm())
    least = most = 0.0
    for name, a_RI, start_RI, b_OR in evidence.beside_start():
        if changed := int(np.count_nonzero(a_RI != start_RI)):
            found.note(Basis.RECORD, f"{name}: A is not its seeded start in {count(changed, 'value')}")
        share_OR = np.abs(b_OR.astype(np.float64)) * (uncapped or 1.0) / adam.lr
        least += _squared_gradient(np.minimum(share_OR, 1) * (1 - B_ROUNDING), adam.eps)
        most += _squared_gradient(share_OR * (1 + B_ROUNDING), adam.eps)
    least, most = math.sqrt(least), math.sqrt(most)
    stated = next(iter(evidence.claims().gradient_norms), None)
    if stated is None or uncapped is None:
        raise CannotRunError("the gradient's norm, or the update's norm before the cap, is not stated")
    clipped = min(stated, adam.max_gradient_norm)
    if not least * (1 - GRADIENT_NORM_TOLERANCE) <= clipped <= most * (1 + GRADIENT_NORM_TOLERANCE):
        span = f"at least {least:.4g}" if clipped < least else f"at most {most:.4g}"
        found.note(Basis.RECORD, f"B shows a clipped gradient of norm {span}, and the trainer states {clipped:.4g}")
    return f"A is its seeded start, and B allows the stated gradient norm of {clipped:.4g}"


def _squared_gradient(share: Array, eps: float) -> float:
    """A first update moves a value by the share |g| / (|g| + eps) of lr. A whole lr allows any gradient."""
    if not float(share.max()) < 1:
        return math.inf
    return sum_of_squares(eps * share / (1 - share))
