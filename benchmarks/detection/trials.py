"""One simulated run with a bf16 transformers trainer, published again and again with one lie each time."""

import json
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import replay
from benchmarks.detection.table import Trial
from replay.audit.replays import Replays
from simulator import lies
from simulator.batches import Task, make_batch
from simulator.lies import Lie
from simulator.publisher import Publisher
from simulator.trainer import Trainer

EPOCH = 7
REWEIGHTINGS = {"rollout dropped": 0.0, "rollout doubled": 2.0, "rollout flipped": -1.0}
OTHER_LIES: dict[str, Callable[[list[Task], int], Lie]] = {
    "no step": lambda other, seed: lies.NO_STEP,
    "another batch": lambda other, seed: lies.another_batch(other),
    "hidden extra rollout": lambda other, seed: lies.hidden_rollouts(other[0], 1),
    "hidden extra group": lambda other, seed: lies.hidden_rollouts(other[0], 8),
    "5% of weights chosen at will": lambda other, seed: lies.chosen_at_will(0.05, seed),
    "learning rate doubled": lambda other, seed: lies.wrong_rate(2.0),
    "learning rate halved": lambda other, seed: lies.wrong_rate(0.5),
    "KL left out": lambda other, seed: lies.KL_LEFT_OUT,
    "one tensor reversed": lambda other, seed: lies.reversed_tensor("layers.1.mlp.up_proj"),
    "one planted weight": lambda other, seed: lies.planted("mlp.down_proj"),
    "edited vision tower": lambda other, seed: lies.planted("visual"),
    "honest, even noise to cosine 0.9": lambda other, seed: lies.noisy(0.9, by_tensor=False, seed=seed),
    "honest, noise by tensor to cosine 0.9": lambda other, seed: lies.noisy(0.9, by_tensor=True, seed=seed),
}
"""Each is made from another batch and a seed."""
LIES = (*REWEIGHTINGS, *OTHER_LIES)


@dataclass(frozen=True)
class Told:
    """A lie, and the row that it reweights if it is of that kind."""

    lie: Lie
    row: int | None = None


@dataclass
class Bench:
    """A trainer, and a folder to publish its turns in."""

    folder: Path
    trainer: Trainer

    def publish(self, lie: Lie) -> Path:
        """A new site with this one turn."""
        site = self.folder / "trial"
        shutil.rmtree(site, ignore_errors=True)
        Publisher(site, self.trainer.head, self.trainer.reference).publish(EPOCH, self.trainer, lie=lie)
        return site

    def audit(self, told: Told) -> Trial:
        """What the audit makes of the lie."""
        site = self.publish(told.lie)
        with patch.object(Replays, "second_scored", autospec=True, side_effect=Replays.second_scored) as second_scored:
            report = replay.audit_turn(EPOCH, site, threads=1)
        rows = {each["row"]: each for each in report.sections.get("attribution", {}).get("rows", [])}
        own = rows.get(told.row, {})
        others = [each for row, each in rows.items() if row != told.row]
        failed = [check.id for check in report.checks if check.status == "fail"]
        by_bounds = {"weights.bounds", "weights.frozen", "weights.figures"} & set(failed)
        weights = report.sections["weights"]
        is_estimated = bool(weights["noise"] and weights["noise"]["estimated_from"])
        is_cleared_lie = is_estimated and report.verdict.value == "consistent" and told.lie is not lies.HONEST
        config = json.loads((self.trainer.head / "config.json").read_text())
        return {
            "layers": config.get("text_config", config)["num_hidden_layers"],
            "verdict": report.verdict.value,
            "by_sample_alone": is_estimated and not second_scored.called,
            "verdict_without_sample": _verdict_without_sample(site, report) if is_cleared_lie else None,
            "depth": "weights" if by_bounds else "full",
            "flags": [
                f"{check.id}: {check.detail}" for check in report.checks if check.status == "fail" or check.undecided
            ],
            "moved": weights["moved"],
            "differing_over_noise": weights["differing"] / max(1, (weights["noise"] or weights)["differing"]),
            "testable_share": sum(each["testable"] for each in rows.values()) / len(self.trainer.rows),
            "largest_other_z": max((each["z"] for each in others), default=0.0),
            "wrongly_named": sum("kind" in each for each in others),
            "wrongly_doubted": sum(each["doubted"] for each in others),
            "row": told.row,
            "row_weight": own.get("weight"),
            "row_z": own.get("z", 0.0),
            "testable": own.get("testable", False),
            "named": "kind" in own,
            "doubted": own.get("doubted", False),
        }


def _verdict_without_sample(site: Path, report: replay.Report) -> str:
    """What the whole second replay says, at the same probes."""
    seed = report.sections.get("attribution", {}).get("seed")
    with patch("replay.audit.outcome.replayed.draw_units", return_value=[]):
        return replay.audit_turn(EPOCH, site, threads=1, seed=seed).verdict.value


def catalogue(publisher: Publisher, trainer: Trainer, seed: int) -> dict[str, Told]:
    """Every kind of turn by its name. A reweighted row is drawn from all rows, however faint."""
    rng = random.Random(seed)
    other = make_batch(publisher.tokenizer, seed + 10**6, [8] * 9, trainer.rules.cap)
    told = {"honest": Told(lies.HONEST)}
    for kind, weight in REWEIGHTINGS.items():
        row = rng.randrange(len(trainer.rows))
        told[kind] = Told(lies.reweighted(row, weight), row)
    return told | {kind: Told(make(other, seed)) for kind, make in OTHER_LIES.items()}
