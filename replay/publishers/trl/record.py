"""Reading a record. A file that is missing, cut short or altered is the copy's fault, and never the trainer's."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from replay import jsontext
from replay.bf16 import Array
from replay.checkpoints.tensors import UNIT_ROUNDOFF, StoredTensor, Tensors, read_tensors
from replay.document import Document
from replay.errors import InputError
from replay.hashing import file_sha256, sha256
from replay.publishers.trl.format import BATCH, FORMAT, INDEX, LOGPS, LOSS, SLOPES, WEIGHTS_BEFORE
from replay.schema import validate
from replay.wording import brief

REMEDY = "copy the whole step again, or record it again"
_STEP_NAME = re.compile(r"[0-9]{1,9}")
_INTEGER_TYPES = ("BOOL", "U8", "I32", "I64")


def find_steps(path: Path) -> list[Path]:
    """One step's folder or its step.json, or a folder of steps, in order."""
    if path.name == INDEX and path.is_file():
        return [path.parent]
    if not path.is_dir():
        raise InputError(f"{path}: no such folder; give one that `replay.record_trl` wrote, or one step in it")
    if (path / INDEX).exists() or (path / BATCH).exists():
        return [path]
    steps = [each for each in path.iterdir() if each.is_dir() and _STEP_NAME.fullmatch(each.name)]
    if not steps:
        raise InputError(f"{path}: holds no recorded step; give a folder that `replay.record_trl` wrote")
    return sorted(steps, key=lambda each: int(each.name))


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """One call of `compute_loss`. Shapes: B rows, P prompt columns, T completion columns."""

    origin: str
    process: int
    generation: "Generation | None"
    rows: list[int]
    """Each row's place in its generation."""
    other_inputs: list[str]
    prompt_BP: Array
    prompt_mask_BP: Array
    completion_BT: Array
    mask_BT: Array
    advantages: Array
    """One for each row, unless a subclass gives one for each token."""
    items_in_batch: float | None
    old_BT: Array | None
    reference_BT: Array | None
    logp_BT: Array | None
    slope_BT: Array | None
    loss: float
    roundoff: float
    """Of the narrowest type among its log-probs."""


@dataclass(frozen=True, eq=False)
class Generation:
    """One batch of rollouts, over all processes. Shapes: N rollouts, F reward functions."""

    number: int
    step: int
    rewards_NF: Array
    lengths_N: Array
    truncated_N: Array
    prompt_sha256: list[str]
    completion_sha256: list[str]
    """Of each rollout as it was sampled. Empty if the record does not give them."""


class Record:
    def __init__(self, folder: Path) -> None:
        """Reads step.json. Each other file is checked when it is first used."""
        self.folder = folder
        path = folder / INDEX
        if not path.is_file():
            raise InputError(f"{path}: missing; {REMEDY}")
        raw = jsontext.read_file(path)
        try:
            data = jsontext.parse(raw, str(path))
        except InputError as error:
            raise InputError(f"{str(error).rpartition('; ')[0]}; {REMEDY}") from None
        _require_format(data, path)
        validate("step", data, str(path), remedy="record it again, or write it as schemas/step.schema.json says")
        self.index = Document(str(path), data)
        self.sha256 = sha256(raw)
        self._opened: dict[str, Tensors] = {}

    def require_whole(self) -> None:
        """Raises InputError unless every file is there, at its full size."""
        for name in self.index["files"]:
            self._require_size(name)

    def _require_size(self, name: str) -> None:
        path = self.folder / name
        if not path.is_file():
            raise InputError(f"{path}: missing; {REMEDY}")
        expected = self.index["files"][name]["bytes"]
        found = path.stat().st_size
        if found != expected:
            fault = "cut short" if found < expected else "too long"
            raise InputError(f"{path}: {fault}, with {found:,} bytes of {expected:,}; {REMEDY}")

    @property
    def step(self) -> int:
        return self.index["step"]

    @property
    def settings(self) -> Document:
        return self.index.part("settings")

    def has(self, name: str) -> bool:
        return name in self.index["files"]

    def tensors(self, name: str) -> Tensors:
        """One of the record's files, once its hash is checked."""
        if name not in self._opened:
            self._require_size(name)
            path = self.folder / name
            expected = self.index["files"][name]["sha256"]
            if file_sha256(path) != expected:
                raise InputError(f"{path}: not the file that {INDEX} lists, by its SHA-256; {REMEDY}")
            self._opened[name] = read_tensors(path, expected)
        return self._opened[name]

    def headers(self, name: str) -> Tensors:
        """For names, shapes and types alone. They are not yet known to be the recorded ones, so they may not accuse.

        A file that cannot be read has none. The checks that need its values then name it.
        """
        try:
            self._require_size(name)
            return self._opened.get(name) or read_tensors(self.folder / name, "")
        except InputError:
            return {}

    @property
    def weight_types(self) -> set[str]:
        """In which the trainer held any of its weights."""
        dtypes = {tensor.dtype for tensor in self.headers(WEIGHTS_BEFORE).values()}
        for pin in ("frozen", "reference"):
            dtypes |= {each["dtype"] for each in self.index.get(f"model.{pin}.tensors", {}).values()}
        return dtypes

    def fault(self, file: str, text: str) -> InputError:
        """For a record that breaks the format."""
        return InputError(f"{self.folder / file}: {text}; mend the program that wrote it, or record it again")

    @cached_property
    def generations(self) -> dict[int, Generation]:
        return {each["number"]: self._generation(each) for each in self.index.each("generations")}

    def _generation(self, stated: Document) -> Generation:
        rewards = stated["rewards"]
        is_table = len({len(row) for row in rewards}) == 1
        if not is_table or not len(rewards) == len(stated["lengths"]) == len(stated["truncated"]):
            raise self.fault(INDEX, f"{stated.prefix}rewards, lengths and truncated must each have every rollout")
        rewards_NF = np.array([[np.nan if each is None else float(each) for each in row] for row in rewards])
        lengths_N = np.array(stated["lengths"])
        hashes = [stated.get(f"{part}_sha256", []) for part in ("prompt", "completion")]
        if any(len(each) not in (0, len(rewards)) for each in hashes):
            raise self.fault(INDEX, f"{stated.prefix}prompt_sha256 and completion_sha256 must each have every rollout")
        return Generation(
            stated["number"], stated["step"], rewards_NF, lengths_N, np.array(stated["truncated"]), *hashes
        )

    @cached_property
    def micro_batches(self) -> list[MicroBatch]:
        batches = [self._micro_batch(number, each) for number, each in enumerate(self.index.each("micro_batches"))]
        if {each.process for each in batches} != set(range(min(self.index["processes"], len(batches) + 1))):
            raise self.fault(INDEX, "micro_batches must hold some for each of the processes, and no others")
        return batches

    def _micro_batch(self, number: int, stated: Document) -> MicroBatch:
        tensors = _BatchTensors(self, number)
        completion_BT = tensors.integers("completion_ids", (None, None))
        shape = completion_BT.shape
        prompt_BP = tensors.integers("prompt_ids", (shape[0], None))
        generation = self.generations.get(stated.get("generation"))
        rows = stated.get("rows", [])
        if stated.get("generation") is not None and not (
            generation and len(rows) == shape[0] and max(rows) < len(generation.lengths_N)
        ):
            raise self.fault(INDEX, f"{stated.prefix}rows must give each row's place in a listed generation")
        per_token = {key: tensors.optional(key, shape) for key in ("old_per_token_logps", "ref_per_token_logps", LOGPS)}
        items = tensors.optional("num_items_in_batch", ())
        return MicroBatch(
            origin=f"{self.folder / BATCH}: {number}",
            process=stated["process"],
            generation=generation,
            rows=rows,
            other_inputs=stated.get("other_inputs", []),
            prompt_BP=prompt_BP,
            prompt_mask_BP=tensors.required("prompt_mask", prompt_BP.shape),
            completion_BT=completion_BT,
            mask_BT=tensors.required("completion_mask", shape),
            advantages=tensors.advantages(shape),
            items_in_batch=None if items is None else float(items),
            old_BT=per_token["old_per_token_logps"],
            reference_BT=per_token["ref_per_token_logps"],
            logp_BT=per_token[LOGPS],
            slope_BT=tensors.optional(SLOPES, shape),
            loss=float(tensors.required(LOSS, ())),
            roundoff=tensors.roundoff([*per_token, LOSS]),
        )


def _require_format(data: Any, path: Path) -> None:
    if not isinstance(data, dict) or data.get("format") != FORMAT["format"]:
        raise InputError(f"{path}: not a step's record; give a folder that `replay.record_trl` wrote")
    version = data.get("version")
    if not isinstance(version, int | float):
        raise InputError(f"{path}: version is {brief(json.dumps(version))}, not a number; write {FORMAT['version']}")
    if version != FORMAT["version"]:
        raise InputError(f"{path}: version is {brief(version)}, not {FORMAT['version']}; upgrade grpo-replay")


class _BatchTensors:
    """One micro-batch's tensors, each checked for its shape. None in a shape is any length but 0."""

    def __init__(self, record: Record, number: int) -> None:
        self._record = record
        self._number = number

    def _stored(self, key: str) -> StoredTensor | None:
        return self._record.tensors(BATCH).get(f"{self._number}.{key}")

    def _fault(self, key: str, text: str) -> InputError:
        return self._record.fault(BATCH, f"{self._number}.{key} {text}")

    def optional(self, key: str, shape: tuple[int | None, ...]) -> Array | None:
        tensor = self._stored(key)
        if tensor is None:
            return None
        if tensor.dtype not in (*UNIT_ROUNDOFF, *_INTEGER_TYPES):
            raise self._fault(key, f"is {tensor.dtype}, expected a plain number type")
        if not shape and tensor.size == 1:
            return tensor.whole().astype(np.float64).reshape(())
        fits = len(tensor.shape) == len(shape) and all(
            found and wanted in (None, found) for wanted, found in zip(shape, tensor.shape, strict=True)
        )
        if not fits:
            wanted_text = ", ".join("any" if each is None else str(each) for each in shape)
            raise self._fault(key, f"has shape {list(tensor.shape)}, expected [{wanted_text}]")
        return tensor.whole().astype(np.float64)

    def required(self, key: str, shape: tuple[int | None, ...]) -> Array:
        values = self.optional(key, shape)
        if values is None:
            raise self._fault(key, "is missing")
        return values

    def integers(self, key: str, shape: tuple[int | None, ...]) -> Array:
        values = self.required(key, shape)
        if not ((values >= 0) & (values < 2**31) & (values == values.round())).all():
            raise self._fault(key, "holds a value that is no token id")
        return values.astype(np.int64)

    def advantages(self, shape: tuple[int, ...]) -> Array:
        tensor = self._stored("advantages")
        if tensor is None or len(tensor.shape) < 2:
            return self.required("advantages", shape[:1])
        values = self.required("advantages", (shape[0], None))
        return values[:, 0] if values.shape[1] == 1 else values

    def roundoff(self, keys: list[str]) -> float:
        dtypes = [tensor.dtype for key in keys if (tensor := self._stored(key))]
        return max(UNIT_ROUNDOFF.get(dtype, 0.0) for dtype in ("F32", *dtypes))
