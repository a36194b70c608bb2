"""Outcome letters made up so that the rules give each entry its planned fate."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from simulator.rounds import judging
from simulator.rounds.draws import Draw
from simulator.rounds.judging import Estimate, Evidence, Verdict
from simulator.rounds.plans import Fate, Plan
from simulator.wire import Json

Letters = list[list[str]]
ATTEMPTS = 300
CAP_CHANCE = 0.1
ERROR_CHANCE = 0.01
# How far each entry of the ladder stands above the one before, and above the bar.
DELTA_STEP = 0.02
Z_MARGIN = 0.3
# Fates that clear the bar, weakest first.
LADDER: tuple[Fate, ...] = ("runner_up", "wins", "anchor_veto", "kl_ceiling", "recitation_veto", "errors")
# The status and the faults that each fate must end with.
EXPECTED: dict[Fate, tuple[str, set[str]]] = {
    "wins": ("winner", set()),
    "runner_up": ("lost", set()),
    "weak": ("lost", {"bar"}),
    "anchor_veto": ("lost", {"anchors"}),
    "kl_floor": ("null_update", {"kl_floor"}),
    "kl_ceiling": ("lost", {"kl_ceiling"}),
    "recitation_veto": ("lost", {"recitation"}),
    "cap_rate": ("lost", {"cap"}),
    "errors": ("no_decision", {"cover"}),
    "duplicate": ("duplicate", {"duplicate"}),
    "not_trained": ("not_trained", {"not_trained"}),
    "dropped_early": ("lost", {"dropped", "bar"}),
}


@dataclass(frozen=True)
class Evaluation:
    head: list[str]
    evidence: list[Evidence]
    verdicts: list[Verdict]


class Box:
    """The evaluation machine of one round. `chances` has the head's pass chance on each drawn task."""

    def __init__(self, params: Json, draw: Draw, chances: list[float], stopped: bool, rng: random.Random) -> None:
        self._params = params
        self._draw = draw
        self._chances = chances
        self._rng = rng
        self._length = len(chances)
        if stopped:
            self._length = (self._length - 1) // params["eval_chunk_tasks"] * params["eval_chunk_tasks"]
        self._scored = [position for position in draw.scored_positions() if position < self._length]

    def evaluate(self, plan: Plan) -> Evaluation:
        """Sample until the rules agree with the plan. Raises ValueError if the params allow no such round."""
        fates = [entrant.fate for entrant in plan.entrants]
        samples = self._params.get("null_samples_per_task") or self._params["samples_per_task"]
        for _ in range(ATTEMPTS):
            head = judging.cut_short(self._sample(samples), self._length)
            evidence = self._field(fates, head)
            verdicts = judging.judge(self._params, self._draw, head, evidence)
            if _as_planned(fates, verdicts):
                return Evaluation(head, evidence, verdicts)
        raise ValueError(f"the params allow no round with the fates {fates}")

    def retest(self, head: list[str], winning_z: float, *, deferred: bool, passes: bool) -> list[str]:
        """`parent_outcomes`: the parent's, or under a deferred merge the new model's."""
        other = self._sample(len(head))
        better, worse = ("P", "F") if deferred else ("F", "P")

        def measure() -> Estimate:
            new, old = (other, head) if deferred else (head, other)
            return judging.compare(self._draw, new, old, self._scored)

        def confirmed() -> bool:
            return judging.is_confirmed(self._params, measure(), winning_z)

        self._rewrite(other, better, until=lambda: measure().z > self._params["z_bar"] + 1)
        if not passes:
            self._rewrite(other, worse, until=lambda: not confirmed())
        if confirmed() != passes:
            raise ValueError("the params allow no retest with the planned result")
        return judging.cut_short(other, self._length)

    def _letter(self, chance: float) -> str:
        if self._rng.random() < ERROR_CHANCE:
            return "E"
        if self._rng.random() < chance:
            return "P"
        return "C" if self._rng.random() < CAP_CHANCE else "F"

    def _sample(self, samples: int) -> Letters:
        return [[self._letter(chance) for chance in self._chances] for _ in range(samples)]

    def _rewrite(self, letters: Letters, to: str, until: Callable[[], bool]) -> None:
        """Turn passes into fails or fails into passes, a hundredth at a time, until the test holds or none is left."""
        source = "F" if to == "P" else "P"
        places = [(sample, position) for sample in letters for position in self._scored if sample[position] == source]
        self._rng.shuffle(places)
        stride = math.ceil(len(self._scored) / 100)
        for index, (sample, position) in enumerate(places):
            if index % stride == 0 and until():
                return
            sample[position] = to

    def _spoil(self, fate: Fate, letters: Letters, head: list[str]) -> None:
        """Give the letters the defect that the fate names."""
        hardest = sorted(self._scored, key=lambda position: judging.pass_share(head, position))
        positions: list[int] = []
        letter = "F"
        if fate == "cap_rate":
            positions, letter = hardest[: math.ceil((self._params["cap_hit_floor"] + 0.02) * len(hardest))], "C"
        elif fate == "errors":
            positions, letter = hardest[: math.ceil((1.03 - self._params["min_cover"]) * len(hardest))], "E"
        elif fate == "anchor_veto":
            positions = [position for index, position in enumerate(self._draw.anchor_positions()) if index % 3]
        elif fate == "dropped_early":
            positions = self._rng.sample(self._scored, len(self._scored) * 9 // 10)
        for sample in letters:
            for position in positions:
                sample[position] = letter

    def _entry(self, fate: Fate, head: list[str], floor: float) -> list[str]:
        """An entry on the ladder gets a delta above `floor`."""
        letters = self._sample(self._params["samples_per_task"])
        self._spoil(fate, letters, head)
        bar = judging.winning_bar(self._params)

        def measure() -> Estimate:
            return judging.compare(self._draw, letters, head, self._scored)

        def is_strong() -> bool:
            result = measure()
            return result.z > bar + Z_MARGIN and result.delta > floor + DELTA_STEP

        if fate in LADDER or fate == "cap_rate":
            self._rewrite(letters, "P", until=is_strong)
        else:
            self._rewrite(letters, "F", until=lambda: measure().z < bar - Z_MARGIN)
        return judging.cut_short(letters, self._length)

    def _kl_per_token(self, fate: Fate) -> float:
        if fate == "kl_floor":
            return self._params.get("min_kl_tok", 0) * self._rng.uniform(0.2, 0.8)
        if fate == "kl_ceiling":
            return self._params.get("max_kl_tok", 0) * self._rng.uniform(1.2, 2)
        return self._params.get("min_kl_tok", 0) + self._rng.uniform(0.001, 0.003)

    def _field(self, fates: list[Fate], head: list[str]) -> list[Evidence]:
        rungs = [LADDER.index(fate) if fate in LADDER else -1 for fate in fates]
        evidence = {}
        floor = 0.0
        for index in sorted(range(len(fates)), key=lambda index: rungs[index]):
            fate = fates[index]
            if fate in ("duplicate", "not_trained"):
                evidence[index] = Evidence(excuse=fate)
                continue
            outcomes = self._entry(fate, head, floor)
            if fate in ("runner_up", "wins"):
                floor = judging.compare(self._draw, outcomes, head, self._scored).delta
            recited = 0.4 if fate == "recitation_veto" else 0.0
            evidence[index] = Evidence(outcomes, kl_tok=self._kl_per_token(fate), recited_share=recited)
        return [evidence[index] for index in range(len(fates))]


def _as_planned(fates: list[Fate], verdicts: list[Verdict]) -> bool:
    to_beat = max((verdict.scores["delta"] for verdict in verdicts if verdict.status == "winner"), default=0.0)
    for fate, verdict in zip(fates, verdicts, strict=True):
        faults = set(verdict.faults)
        if fate == "dropped_early":
            faults.discard("count")
        if (verdict.status, faults) != EXPECTED[fate]:
            return False
        if fate in LADDER[2:] and verdict.scores["delta"] <= to_beat:
            return False
    return True
