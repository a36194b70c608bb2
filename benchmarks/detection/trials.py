"""One simulated run with a bf16 transformers trainer, published again and again with one lie each time."""

import random
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import replay
from simulator import lies
from simulator.batches import make_batch
from simulator.lies import Lie
from simulator.publisher import Publisher
from simulator.trainer import Trainer

EPOCH = 7
REWEIGHTINGS = {"rollout dropped": 0.0, "rollout doubled": 2.0, "rollout flipped": -1.0}


@dataclass
class Bench:
    folder: Path
    trainer: Trainer

    def publish(self, lie: Lie) -> Path:
        shutil.rmtree(site := self.folder / "trial", ignore_errors=True)
        Publisher(site, self.trainer.head, self.trainer.reference).publish(EPOCH, self.trainer, lie=lie)
        return site

    def audit(self, lie: Lie, row: int | None = None) -> dict[str, Any]:
        report = replay.audit_turn(EPOCH, self.publish(lie), threads=1)
        rows = report.sections.get("attribution", {}).get("rows", [])
        failed = [check.id for check in report.checks if check.status == "fail"]
        by_bounds = {"weights.bounds", "weights.frozen", "weights.figures"} & set(failed)
        named = [suspect["row"] for suspect in report.sections["suspects"] or ()]
        weights = report.sections["weights"]
        return {
            "verdict": report.verdict.value,
            "depth": "weights" if by_bounds else "full",
            "flags": [
                f"{check.id}: {check.detail}" for check in report.checks if check.status == "fail" or check.undecided
            ],
            "differing_over_noise": weights["differing"] / max(1, (weights["noise"] or weights)["differing"]),
            "testable_share": sum(each["testable"] for each in rows) / len(self.trainer.rows),
            "largest_other_z": max((each["z"] for each in rows if each["row"] != row), default=0.0),
            "testable": row is not None and bool(rows) and rows[row]["testable"],
            "named": row in named,
            "wrongly_named": len(set(named) - {row}),
        }


def catalogue(publisher: Publisher, trainer: Trainer, seed: int) -> dict[str, tuple[Lie, int | None]]:
    rng, other = random.Random(seed), make_batch(publisher.tokenizer, seed + 10**6, [8] * 9, trainer.rules.cap)
    rows = {name: rng.randrange(len(trainer.rows)) for name in REWEIGHTINGS}
    plain = {
        "no step": lies.NO_STEP,
        "another batch": lies.another_batch(other),
        "hidden extra rollout": lies.hidden_rollouts(other[0], 1),
        "hidden extra group": lies.hidden_rollouts(other[0], 8),
        "5% of weights chosen at will": lies.chosen_at_will(0.05, seed),
        "learning rate doubled": lies.wrong_rate(2.0),
        "learning rate halved": lies.wrong_rate(0.5),
        "KL left out": lies.KL_LEFT_OUT,
        "one tensor reversed": lies.reversed_tensor("layers.1.mlp.up_proj"),
        "one planted weight": lies.planted("mlp.down_proj"),
        "honest, even noise to cosine 0.9": lies.noisy(0.9, by_tensor=False, seed=seed),
        "honest, noise by tensor to cosine 0.9": lies.noisy(0.9, by_tensor=True, seed=seed),
    }
    if '"vision_config"' in (trainer.head / "config.json").read_text():
        plain["edited vision tower"] = lies.planted("visual")
    reweighted = {name: (lies.reweighted(rows[name], weight), rows[name]) for name, weight in REWEIGHTINGS.items()}
    return reweighted | {name: (lie, None) for name, lie in plain.items()}
