"""Writing a record. A step is built in a hidden folder and renamed, so that it is whole or absent."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from replay.hashing import digest, file_sha256
from replay.publishers.trl import snapshots
from replay.publishers.trl.capture import LossCall, Sampled
from replay.publishers.trl.format import BATCH, FORMAT, INDEX
from replay.store.files import write_json

Share = tuple[Sequence[LossCall], Mapping[int, Sampled]]
"""What one process captured of a step."""


class Writer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._draft = folder / ".partial"
        self._files: dict[str, dict[str, Any]] = {}
        self._earlier: dict[str, Path] = {}
        """The files of the last step that was written, by hash."""

    def discard_draft(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)
        self._files = {}

    def add(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        """A step starts as the last one ended, so a file that is already there is linked, and takes no more disk."""
        self._draft.mkdir(parents=True, exist_ok=True)
        path = self._draft / name
        snapshots.save(path, tensors)
        sha = file_sha256(path)
        self._files[name] = {"sha256": sha, "bytes": path.stat().st_size}
        if sha in self._earlier:
            with suppress(OSError):
                link = path.with_suffix(".link")
                os.link(self._earlier[sha], link)
                link.replace(path)

    def add_batch(self, shares: Sequence[Share]) -> dict[str, Any]:
        """Write every process's micro-batches. Returns what step.json says of them."""
        tensors: dict[str, Tensor] = {}
        listed: list[dict[str, Any]] = []
        for process, (micro_batches, _) in enumerate(shares):
            for each in micro_batches:
                tensors |= {f"{len(listed)}.{key}": value for key, value in each.tensors.items()}
                entry: dict[str, Any] = {"process": process, "other_inputs": each.other_inputs}
                if all(each.generation in generations for _, generations in shares):
                    entry |= {"generation": each.generation, "rows": each.rows}
                listed.append(entry)
        self.add(BATCH, tensors)
        used = sorted({entry["generation"] for entry in listed if "generation" in entry})
        generations = [_generation(number, [each[number] for _, each in shares]) for number in used]
        return {"micro_batches": listed, "generations": generations}

    def finish(self, step: int, index: Mapping[str, Any]) -> None:
        write_json(self._draft / INDEX, {**FORMAT, **index, "step": step, "files": self._files})
        for name in self._files:
            shutil.copymode(self._draft / INDEX, self._draft / name)  # The library leaves them readable to one user.
        target = self.folder / str(step)
        self._draft.rename(target)
        self._earlier = {file["sha256"]: target / name for name, file in self._files.items()}
        self._files = {}

    def copy_model(self, tensors: Mapping[str, Tensor], pins: Mapping[str, Any]) -> str:
        """Keep weights that are in no checkpoint, once for all steps. Returns their place, as seen from a step."""
        name = f"base-{digest(dict(pins))[:12]}"
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        snapshots.save(self.folder / name / "model.safetensors", tensors)
        return f"../{name}"


def _reward(value: float) -> float | str | None:
    """NaN is how TRL holds no reward."""
    return None if math.isnan(value) else snapshots.as_json(value)


def _generation(number: int, parts: Sequence[Sampled]) -> dict[str, Any]:
    return {
        "number": number,
        "step": parts[0].step,
        "rewards": [[_reward(each) for each in row] for row in parts[0].rewards],
        "lengths": [length for part in parts for length in part.lengths],
        "truncated": [flag for part in parts for flag in part.truncated],
        "prompt_sha256": [sha for part in parts for sha in part.prompt_sha256],
        "completion_sha256": [sha for part in parts for sha in part.completion_sha256],
    }
