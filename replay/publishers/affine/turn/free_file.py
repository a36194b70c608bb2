"""Free-file turns: the miner uploads text and rewards, and the coordinator tokenises and signs them.

The coordinator keeps the first groups of the file, up to its caps, and signs a hash of each group's
tokens. It publishes neither the tokens nor the whole envelope, so both are rebuilt here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from replay.bf16 import Array
from replay.document import Document
from replay.errors import InputError
from replay.hashing import digest, sha256
from replay.publishers.affine.turn.groups import Group, Rollout, Row
from replay.publishers.affine.turn.recipe import MINER_NAMES
from replay.publishers.affine.turn.record import Turn
from replay.wording import brief

END_OF_TURN = "<|im_end|>"
PROMPT_TEMPLATE = "<|im_start|>user\n{}<|im_end|><|im_start|>assistant\n"
"""The coordinator uses this, not the checkpoint's chat template."""
KNOWN_CAPS = ((125, 1000), (250, 2000))
"""The most prompts and rollouts that the real run kept of a file: at first, and later."""
_FORMAT_WITHOUT_SETTINGS = "affine-batch-v1"
DISPATCH_VERSION = "sn120-ff-dispatch-v1"
GROUP_VERSION = "sn120-ff-group-v1"

_SIGNED_HEADER = (
    "version",
    "format",
    "epoch",
    "run_id",
    "checkpoint",
    "manifest_sha256",
    "selected_task_count",
    "selected_rollout_count",
)
_SIGNED_ROW = ("index", "prompt_sha256", "rollouts", "document.key", "document.sha256", "document.size")
_TOP_SETTINGS = ("kl", "lr", "step_mult")
_NULL_BY_DEFAULT = "adv_clip"
_KNOBS = [f"knobs.{name}" for name in MINER_NAMES if name not in (*_TOP_SETTINGS, _NULL_BY_DEFAULT)]
_SIGNED_TRAIN = ("given", *_TOP_SETTINGS, *_KNOBS, *(f"defaults.{name}" for name in _TOP_SETTINGS))


class Encoder:
    """Text to token ids, by tokenizer.json alone.

    transformers picks a tokenizer class by its own version, and the classes disagree.
    """

    def __init__(self, raw: bytes, name: str) -> None:
        from tokenizers import Tokenizer

        try:
            self.tokenizer = Tokenizer.from_buffer(raw)
        except Exception as error:  # The library raises plain Exception.
            raise InputError(f"{name}: not a tokenizer ({brief(error)}); give an unedited checkpoint") from None
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.end = self.tokenizer.token_to_id(END_OF_TURN)
        if self.end is None:
            raise InputError(f"{name}: has no {END_OF_TURN} token, which a free file needs; check the checkpoint")

    def encode(self, document: Document, path: str, template: str = "{}") -> list[int]:
        """The ids of a text field, set in the template, with no special tokens added."""
        text = document[path]
        try:
            return self.tokenizer.encode(template.format(text), add_special_tokens=False).ids
        except (TypeError, UnicodeError):
            raise document.malformed(path, text, "valid Unicode text") from None

    def prompt(self, group: Document) -> list[int]:
        """The ids that precede each output of a group."""
        return self.encode(group, "prompt", PROMPT_TEMPLATE)


def kept_groups(turn: Turn, batch: Document) -> list[Document]:
    """The groups of the miner's file that were trained on."""
    return batch.each("groups")[: turn["turn.tasks"]]


def task_id(turn: Turn, index: int, group: Document) -> str:
    """The trainer's name for the group at this index of the file."""
    return digest({"ff": DISPATCH_VERSION} | _group_identity(turn, index, group))


def _group_identity(turn: Turn, index: int, group: Document) -> dict[str, Any]:
    """The fields that a group's task id and its signed hash both cover."""
    return {
        "epoch": turn["dispatch.header.epoch"],
        "hotkey": turn["turn.hotkey"],
        "group_index": index,
        "prompt_sha256": sha256(group["prompt"]),
    }


def _row(nonce: int, rollout: Document, *, length: int, capped: bool) -> Row:
    score = float(rollout["reward"])
    if capped:
        outcome = "unresolved"
    elif score > 0:
        outcome = "correct"
    else:
        outcome = "wrong"
    return Row(nonce=nonce, score=score, length=length, capped=capped, outcome=outcome)


def tokenised_groups(
    turn: Turn, batch: Document, encoder: Encoder, is_capped: Callable[[int, int], bool]
) -> list[Group]:
    """The kept groups with our own tokens, and the hash that the dispatch should give for each.

    `is_capped` takes a rollout's position in the whole batch, and its length without the end token.
    """
    groups = []
    first_row = 0
    for index, group in enumerate(kept_groups(turn, batch)):
        prompt = np.array(encoder.prompt(group), np.int32)
        rows = []
        rollouts = []
        for nonce, rollout in enumerate(group.each("rollouts")):
            ids = encoder.encode(rollout, "output")
            capped = is_capped(first_row + nonce, len(ids))
            if not capped:
                ids = [*ids, encoder.end]
            output = np.array(ids, np.int32)
            row = _row(nonce, rollout, length=len(output), capped=capped)
            rows.append(row)
            rollouts.append(Rollout(prompt, output, capped, rollout.where()))
        identity = _group_identity(turn, index, group)
        admission_sha256 = _admission_digest(turn, identity, prompt, rows, rollouts)
        groups.append(
            Group(
                task_id=task_id(turn, index, group),
                rows=tuple(rows),
                rollouts=tuple(rollouts),
                admission_sha256=admission_sha256,
                free_file=True,
            )
        )
        first_row += len(rows)
    return groups


def _admission_digest(
    turn: Turn, identity: dict[str, Any], prompt: Array, rows: list[Row], rollouts: list[Rollout]
) -> str:
    """The digest of the coordinator's private document for one group."""
    document = identity | {
        "version": GROUP_VERSION,
        "checkpoint": turn.head_id,
        "prompt_tokens": prompt.tolist(),
        "rollouts": [
            {"tokens": rollout.output.tolist(), "reward": row.score, "stop": row.stop}
            for row, rollout in zip(rows, rollouts, strict=True)
        ],
    }
    return digest(document)


def untokenised_groups(turn: Turn, batch: Document) -> list[Group]:
    """The kept groups when there is no tokenizer.

    Lengths and stops are then the trainer's word. Rewards are still the miner's.
    """
    records = iter(turn.trajectories)
    # If the records run out, reading this empty one raises MissingFieldError.
    absent_record = turn.part("training.trajectories[last]")
    groups = []
    for index, group in enumerate(kept_groups(turn, batch)):
        rollouts = group.each("rollouts")
        group_id = task_id(turn, index, group)
        rows = []
        for nonce, rollout in enumerate(rollouts):
            record = next(records, absent_record)
            length = max(1, record["tokens"])
            capped = record["stop"] == "max_tokens"
            rows.append(_row(nonce, rollout, length=length, capped=capped))
        groups.append(Group(task_id=group_id, rows=tuple(rows), free_file=True))
    return groups


def missing_signed_fields(turn: Turn) -> list[str]:
    """What the real run's dispatches sign and this one does not show. Without it, a true signature would fail."""
    dispatch = turn.part("dispatch")
    missing = dispatch.part("header").lacking(*_SIGNED_HEADER)
    for row in dispatch.each("selected"):
        missing += row.lacking(*_SIGNED_ROW)
    if dispatch.has("train"):
        missing += missing_settings(dispatch.part("train"))
    elif turn.get("format") != _FORMAT_WITHOUT_SETTINGS:
        missing.append(f"{dispatch.where('train')} is missing")
    return missing


def missing_settings(train: Document) -> list[str]:
    """The same for the dispatch's copy of the miner's settings."""
    missing = train.lacking(*_SIGNED_TRAIN)
    if _NULL_BY_DEFAULT in train.hint("given", ()) or _NULL_BY_DEFAULT not in train.hint("knobs", {}):
        missing += train.lacking(f"knobs.{_NULL_BY_DEFAULT}")
    return missing


def dispatch_envelope(turn: Turn) -> dict[str, Any]:
    """The signed envelope, rebuilt from the parts that the turn shows."""
    header = turn["dispatch.header"]
    hotkey = turn["turn.hotkey"]
    payload = header | {
        "selected": turn["dispatch.selected"],
        "hotkey": hotkey,
        "uid": turn["turn.uid"],
        "file_sha256": turn["turn.file_sha256"],
        "training_requires_sampling_audit": False,
        "snapshot_key": f"private/ff/v1/turns/{turn['dispatch.header.epoch']}/{hotkey}.json",
    }
    if turn.has("dispatch.train"):
        payload["train"] = turn["dispatch.train"]
    return {"payload": payload, "signer": turn["dispatch.signer"], "signature": turn["dispatch.signature"]}
