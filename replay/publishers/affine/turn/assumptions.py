"""Values that a turn does not state, and how far its own figures confirm what we take them to be.

A finding that rests on such a value is only a doubt. So that one odd figure cannot shield a whole
turn, each value softens only what it can move, and only until the other figures confirm it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from replay.document import Document
from replay.findings import Attempt, differs
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.rewards import SPREAD_EPS, Weighting

TOLERANCE = 1e-6
"""For figures that the trainer takes in fp32."""
DOUBLE_TOLERANCE = 1e-9

SPREAD = "the spread that group_norm divides by is our inference"


def advantage_tolerance(weighting: Weighting, rewards: Sequence[float]) -> float:
    """fp32 means differ by library, and dividing by a small spread magnifies that."""
    tolerance = TOLERANCE * max(1, *map(abs, rewards))
    if weighting.centering == "group_norm":
        tolerance *= 1 + 4 * len(rewards) ** 0.5 / (max(rewards) - min(rewards) + SPREAD_EPS)
    return tolerance


def reward_tolerance(reward: float) -> float:
    return DOUBLE_TOLERANCE * max(1, abs(reward))


@dataclass(frozen=True)
class Assumptions:
    """Each is None if nothing is assumed of it, or if the turn's figures confirm what is."""

    tokens: str | None
    """Everything that we compute rests on these."""
    window: str | None
    """The overlong penalty, which moves rewards."""
    unsure_rows: frozenset[int]
    """Those whose reward another window would change."""
    spread: str | None
    """Moves advantages."""
    kl: str | None
    """Moves losses."""

    @property
    def objective(self) -> str | None:
        """What the loss and the gradient rest on, besides the tokens."""
        return self.window or self.spread or self.kl


def find_assumptions(inputs: TurnInputs) -> Assumptions:
    """What our reading of a turn takes on our own word or the user's, rather than the publisher's."""
    recipe = inputs.recipe.or_none()
    window = assumed(inputs, "overlong")
    spread = SPREAD if recipe and recipe.weighting.centering == "group_norm" else None
    kl = assumed(inputs, "kl")
    records = Attempt(lambda: inputs.records).or_none()
    if recipe is None or records is None:
        return Assumptions(_token_doubt(inputs), window, frozenset(), spread, kl)

    rewards_agree, advantages_agree = _agreement_by_row(inputs, records)
    unsure = _unsure_rows(inputs, records, rewards_agree, advantages_agree) if window else frozenset()
    if any(agrees and record["advantage"] for agrees, record in zip(advantages_agree, records, strict=True)):
        spread = None
    if recipe.loss.kl and not any(record.has("k3_kl_mean") for record in records):
        kl = "no row states a k3, so the KL term may have been dropped"
    elif kl and _losses_confirm_kl(inputs, records):
        kl = None
    return Assumptions(_token_doubt(inputs), window if unsure else None, unsure, spread, kl)


def assumed(inputs: TurnInputs, prefix: str) -> str | None:
    """A clause that names the assumed values with this prefix, if there are any."""
    names = sorted(name for name, each in inputs.values.items() if each.is_assumed and name.startswith(prefix))
    return f"this rests on {', '.join(names)}, which the turn does not state" if names else None


def _token_doubt(inputs: TurnInputs) -> str | None:
    if not inputs.turn.is_free_file or inputs.groups.error or inputs.encoder.error:
        return None
    confirmed, misread = inputs.compare_signed_groups(inputs.groups())
    if misread:
        return "our tokens are not those dispatched"
    return None if confirmed else "the hashes that would confirm our tokens are withheld"


def _agrees(record: Document, path: str, ours: float, tolerance: float) -> bool:
    stated = record.hint(path)
    return stated is not None and not differs(ours, stated, tolerance)


def _agreement_by_row(inputs: TurnInputs, records: list[Document]) -> tuple[list[bool], list[bool]]:
    """Whether each row states our reward, and whether it states our advantage."""
    weighting = inputs.recipe().weighting
    remaining = iter(records)
    rewards_agree = []
    advantages_agree = []
    for rewards in inputs.rewards():
        tolerance = advantage_tolerance(weighting, rewards)
        for reward, advantage in zip(rewards, weighting.advantages(rewards), strict=True):
            record = next(remaining)
            rewards_agree.append(_agrees(record, "reward", reward, reward_tolerance(reward)))
            advantages_agree.append(_agrees(record, "advantage", advantage, tolerance))
    return rewards_agree, advantages_agree


def _unsure_rows(
    inputs: TurnInputs, records: list[Document], rewards_agree: list[bool], advantages_agree: list[bool]
) -> frozenset[int]:
    """No window penalises a row that is no longer than one which went free."""
    rows = inputs.rows
    unpenalised = [row for row, record in zip(rows, records, strict=True) if record.hint("reward") == row.score]
    longest_free = max((row.length for row in unpenalised), default=0)
    overlong = inputs.recipe().overlong
    unsure = set()
    for number, row in enumerate(rows):
        is_free = row.length <= longest_free and overlong.reward(row.score, row.length) == row.score
        if not (is_free or rewards_agree[number] or advantages_agree[number]):
            unsure.add(number)
    return frozenset(unsure)


def _losses_confirm_kl(inputs: TurnInputs, records: list[Document]) -> bool:
    """Whether our coefficient gives most rows their stated loss."""
    kl = inputs.recipe().loss.kl
    weights = inputs.recipe().weighting.row_weights([row.length for row in inputs.rows])
    agreeing = 0
    for weight, record in zip(weights, records, strict=True):
        terms = -record.hint("advantage", 0.0), kl * record.hint("k3_kl_mean", 0.0)
        agreeing += _agrees(record, "loss", weight * sum(terms), TOLERANCE * weight * sum(map(abs, terms)))
    return 2 * agreeing > len(records)
