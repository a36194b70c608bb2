"""The turns that are timed: the 9B's proportions with random weights, and a step by transformers in bf16."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import synthetic
from benchmarks.synthetic import EIGHTH, EPOCH, LENGTHS, NINE_B, RULES
from replay import bf16
from replay.checkpoints.folders import open_folder
from replay.checkpoints.tensors import spans
from replay.checkpoints.writing import rewrite
from replay.engine.synthetic import narrowed
from replay.models.config import read_architecture
from replay.models.costs import forward_flops
from replay.progress import Progress
from simulator.batches import Task
from simulator.models import byte_tokenizer
from simulator.publisher import Publisher

REFERENCE_DRIFT = 0.05
"""How far each weight of the KL reference lies from the head's, as a share of it."""
FORWARD_PASSES = 4
"""The matrix work of one pass: the reference, the head, and a backward pass that counts for two."""


@dataclass(frozen=True)
class Case:
    """A model, and the lengths of a batch's rollouts."""

    config: dict[str, Any]
    lengths: tuple[int, ...]

    def tasks(self) -> list[Task]:
        return synthetic.tasks_of(list(self.lengths), self.config["vocab_size"])

    def flops(self) -> float:
        """Of one pass."""
        return FORWARD_PASSES * forward_flops(read_architecture(self.config, "config"), self.lengths)


CASES = {
    "eighth": Case(EIGHTH, LENGTHS),
    # One layer of each kind, and an output matrix that takes the same share of the work as the 9B's.
    "real": Case(
        narrowed(NINE_B, 4096, 2, 16384) | {"layer_types": ["linear_attention", "full_attention"]},
        (512, 1024, 2048, 4096),
    ),
    "short": Case(narrowed(NINE_B, 1024, 4, 4096), (40, 48, 56, 64) * 18),
}


@dataclass(frozen=True)
class Sites:
    """One batch, published twice."""

    folder: Path

    @property
    def green(self) -> Path:
        """With an honest bf16 trainer's weights and figures."""
        return self.folder / "green"

    @property
    def withheld(self) -> Path:
        """With neither, so that an audit makes one pass and compares nothing."""
        return self.folder / "withheld"

    @property
    def head(self) -> Path:
        return self.folder / "head"

    @property
    def reference(self) -> Path:
        return self.folder / "reference"

    def publish(self, case: Case) -> None:
        """Nothing is done if an earlier run finished it."""
        finished = self.folder / "finished"
        if finished.exists():
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        synthetic.write_checkpoint(self.folder / "draft", case.config).rename(self.head)
        _write_tokenizer(self.head / "tokenizer.json", case.config["vocab_size"])
        _write_drifted(self.head, self.reference)

        mirrored = Publisher(self.withheld, self.head, self.reference)
        head, reference = mirrored.folder(mirrored.head), mirrored.folder(mirrored.reference)
        synthetic.publish_untrained(self.withheld, head, reference, case.tasks())
        publisher = Publisher(self.green, self.head, self.reference)
        publisher.publish(EPOCH, publisher.trainer(RULES, "bf16", tasks=case.tasks()))
        finished.touch()


def _write_tokenizer(file: Path, size: int) -> None:
    """The test of sampling reads only the logits of the tokenizer's ids, and a real one has nearly all."""
    plain = byte_tokenizer()
    content = json.loads(plain.to_str())
    content["model"]["vocab"] = plain.get_vocab() | {f"<{n}>": n for n in range(plain.get_vocab_size(), size)}
    file.write_text(json.dumps(content))


def _write_drifted(head: Path, out: Path) -> None:
    random = np.random.default_rng(0)

    def drifted(values: bf16.Array) -> bf16.Array:
        return bf16.narrow(values * (1 + REFERENCE_DRIFT * random.standard_normal(len(values), np.float32)))

    rewrite(
        open_folder(head, Progress()),
        lambda tensor: (drifted(tensor.values(*span)) for span in spans(tensor.size)),
        out,
    )
