"""A loss that is linear in each log-prob, with given slopes.

It has the gradient of any loss that had those slopes. So a trainer's backward pass can be judged apart from its loss,
and no token near a clip's edge can fall on the other side in the replay.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from replay.bf16 import Array
from replay.training.plan import Scorer, objective_key
from replay.training.rows import Readout, Row, RowLoss, Scores, TokenRow


@dataclass(frozen=True, eq=False)
class GivenSlopes:
    readout: Readout
    slopes: Mapping[Row, Array]

    def prepare(self, rows: Sequence[Row], scorer: Scorer) -> list["LinearObjective"]:
        return [LinearObjective(row.tokens, self.slopes[row]) for row in rows]


@dataclass(frozen=True, eq=False)
class LinearObjective:
    tokens: TokenRow
    slope_K: Array

    @property
    def has_gradient(self) -> bool:
        return bool(self.slope_K.any())

    @property
    def key(self) -> str:
        return objective_key("linear", self.slope_K)

    def __call__(self, scores: Scores, weight: float) -> RowLoss:
        dlogp_K = (weight * self.slope_K).astype(scores.logp_K.dtype)
        return RowLoss(float(dlogp_K @ scores.logp_K), dlogp_K, np.zeros_like(scores.top_logits_KN))
