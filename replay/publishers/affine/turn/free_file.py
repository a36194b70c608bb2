"""Free-file turns: the miner uploads text and rewards, and the coordinator tokenises, trims and signs them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replay.bf16 import Array
from replay.document import Document
from replay.errors import InputError
from replay.hashing import digest, sha256
from replay.publishers.affine.turn.groups import Group, Row
from replay.publishers.affine.turn.record import Turn
from replay.training.batch import Rollout
from replay.wording import brief

END_OF_TURN = "<|im_end|>"
FORBIDDEN = ("<|endoftext|>", "<|im_start|>", END_OF_TURN)
KNOWN_CAPS = ((125, 1000), (250, 2000))
"""Prompts and rollouts."""


class Encoder:
    """tokenizer.json alone. transformers picks a tokenizer class by its own version, and the classes disagree."""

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
        try:
            return self.tokenizer.encode(template.format(document[path]), add_special_tokens=False).ids
        except (TypeError, UnicodeError):
            raise document.malformed(path, document[path], "valid Unicode text") from None

    def prompt(self, group: Document) -> list[int]:
        return self.encode(group, "prompt", "<|im_start|>user\n{}<|im_end|><|im_start|>assistant\n")


def kept_groups(turn: Turn, batch: Document) -> list[Document]:
    return batch.each("groups")[: turn["turn.tasks"]]


def _identity(turn: Turn, index: int, group: Document) -> dict[str, Any]:
    return {
        "epoch": turn["dispatch.header.epoch"],
        "hotkey": turn["turn.hotkey"],
        "group_index": index,
        "prompt_sha256": sha256(group["prompt"]),
    }


def task_id(turn: Turn, index: int, group: Document) -> str:
    return digest({"ff": "sn120-ff-dispatch-v1"} | _identity(turn, index, group))


def _row(nonce: int, rollout: Document, length: int, capped: bool) -> Row:
    score = float(rollout["reward"])
    return Row(nonce, score, length, capped, "unresolved" if capped else "correct" if score > 0 else "wrong")


def tokenised_groups(
    turn: Turn, batch: Document, encoder: Encoder, is_capped: Callable[[int, int], bool]
) -> list[Group]:
    """`is_capped` takes a row and its length without the end token."""
    groups, first_row = [], 0
    for index, group in enumerate(kept_groups(turn, batch)):
        prompt = np.array(encoder.prompt(group), np.int32)
        rows, rollouts = [], []
        for nonce, rollout in enumerate(group.each("rollouts")):
            ids = encoder.encode(rollout, "output")
            capped = is_capped(first_row + nonce, len(ids))
            output: Array = np.array(ids if capped else [*ids, encoder.end], np.int32)
            rows.append(_row(nonce, rollout, len(output), capped))
            rollouts.append(Rollout(prompt, output, rows[-1].score, capped, rollout.where()))
        document = _identity(turn, index, group) | {
            "version": "sn120-ff-group-v1",
            "checkpoint": turn.head_id,
            "prompt_tokens": prompt.tolist(),
            "rollouts": [
                {"tokens": rollout.output.tolist(), "reward": row.score, "stop": row.stop}
                for row, rollout in zip(rows, rollouts, strict=True)
            ],
        }
        groups.append(Group(task_id(turn, index, group), tuple(rows), tuple(rollouts), digest(document), True))
        first_row += len(rows)
    return groups


def untokenised_groups(turn: Turn, batch: Document) -> list[Group]:
    """With no tokenizer, lengths and stops are the trainer's word. Rewards are still the miner's."""
    records, groups = iter(turn.trajectories), []
    absent = turn.part("training.trajectories[last]")
    for index, group in enumerate(kept_groups(turn, batch)):
        pairs = [(rollout, next(records, absent)) for rollout in group.each("rollouts")]
        rows = (
            _row(nonce, rollout, max(1, record["tokens"]), record["stop"] == "max_tokens")
            for nonce, (rollout, record) in enumerate(pairs)
        )
        groups.append(Group(task_id(turn, index, group), tuple(rows), free_file=True))
    return groups


def dispatch_envelope(turn: Turn) -> dict[str, Any]:
    """The signed envelope, rebuilt from the parts that the turn shows."""
    header, hotkey = turn["dispatch.header"], turn["turn.hotkey"]
    payload = header | {
        "selected": turn["dispatch.selected"],
        "hotkey": hotkey,
        "uid": turn["turn.uid"],
        "file_sha256": turn["turn.file_sha256"],
        "training_requires_sampling_audit": False,
        "snapshot_key": f"private/ff/v1/turns/{turn['dispatch.header.epoch']}/{hotkey}.json",
    }
    if turn.get("dispatch.train") is not None:
        payload["train"] = turn["dispatch.train"]
    return {"payload": payload, "signer": turn["dispatch.signer"], "signature": turn["dispatch.signature"]}
