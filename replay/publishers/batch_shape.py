"""The shapes of a miner's batch file, which both of Affine's protocols share.

The reader reports each fault and goes on with what is left, unless its listener raises.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from replay.audit.preview.rules import Violation
from replay.schema import LARGEST_NUMBER
from replay.trust import Basis
from replay.wording import brief

STAGED = "affine-batch-v4"
TOP_KEYS = {
    "affine-batch-v1": ("groups",),
    "affine-batch-v2": ("groups", "train"),
    "affine-batch-v3": ("groups", "train"),
    STAGED: ("stages", "train"),
}
"""Beside `version` and `hotkey`. The first is required."""
CONTROL_TOKENS = ("<|im_start|>", "<|im_end|>", "<|endoftext|>")
LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Group:
    """A prompt with its rollouts, or with its one output to imitate."""

    where: str
    prompt: str
    outputs: list[str]
    rewards: list[float] | None
    """None for an SFT row."""

    def where_is(self, rollout: int) -> str:
        return self.where if self.rewards is None else f"{self.where}.rollouts[{rollout}]"


@dataclass(frozen=True)
class StatedStage:
    where: str
    train: Mapping[str, Any]
    groups: list[Group]
    """Its SFT rows come last."""


@dataclass(frozen=True)
class Batch:
    name: str
    version: str
    hotkey: str | None
    train: Mapping[str, Any]
    stages: list[StatedStage]
    lost: frozenset[str] = frozenset()
    """The places that could not be read in full. A lost text stands as an empty one, and a lost reward as 0."""

    @property
    def is_staged(self) -> bool:
        return self.version == STAGED

    @property
    def groups(self) -> list[Group]:
        return [group for stage in self.stages for group in stage.groups]


def group_place(where: str) -> str:
    """The group or SFT row that a field belongs to."""
    return re.sub(r"\.(prompt|output|rollouts).*", "", where)


def text_faults(groups: Iterable[Group]) -> Iterator[Violation]:
    """No text may spell a control token, or be other than Unicode."""
    for group in groups:
        texts = [(f"{group.where}.prompt", group.prompt)]
        texts += [(f"{group.where_is(place)}.output", output) for place, output in enumerate(group.outputs)]
        for where, text in texts:
            yield from (Violation(where, f"holds {token}") for token in CONTROL_TOKENS if token in text)
            if not text.isascii() and LONE_SURROGATE.search(text):
                yield Violation(where, "holds a lone surrogate")


def countable(text: str) -> str:
    """A tokenizer takes no lone surrogate, so the replacement character stands in for each."""
    return text if text.isascii() else LONE_SURROGATE.sub("\ufffd", text)


def _joined(where: str, key: str) -> str:
    return f"{where}.{key}" if where else key


class ShapeReader:
    """`stray_key` is what a finding rests on that a key is not of the format."""

    def __init__(self, listener: Callable[[Violation], None], stray_key: Basis) -> None:
        self._listener = listener
        self._stray_key = stray_key
        self._lost: set[str] = set()

    def read(self, data: dict[str, Any], name: str, version: str) -> Batch:
        """As a file of this version, whatever it says that it is."""
        body, *optional = TOP_KEYS[version]
        self._members(data, "", (body, "hotkey"), ("version", *optional))
        if version == STAGED:
            stages = [self._stage(stage, where) for where, stage in self._each(data, "", "stages")]
        else:
            stages = [StatedStage("", {}, self._groups(data, ""))]
        hotkey = data.get("hotkey")
        if "hotkey" in data and not isinstance(hotkey, str):
            self._listener(Violation("hotkey", "is not text"))
        train = self._train(data, "") if "train" in optional else {}
        return Batch(name, version, hotkey if isinstance(hotkey, str) else None, train, stages, frozenset(self._lost))

    def _lose(self, holder: str, where: str, complaint: str, basis: Basis = Basis.RECORD) -> None:
        self._lost.add(holder)
        self._listener(Violation(where, complaint, basis))

    def _members(self, value: Any, where: str, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Any]:
        """Those that are there, without any optional one that is null."""
        if not isinstance(value, dict):
            self._lose(where, where, "is not an object")
            return {}
        for key in required:
            if key == "hotkey" and key not in value:
                self._listener(Violation(key, "is missing"))
            elif key not in value:
                self._lose(where, _joined(where, key), "is missing")
        members = {}
        for key, member in value.items():
            if key not in required and key not in optional:
                stray = _joined(where, brief(key, 40))
                self._listener(Violation(stray, "is not a key of this format", self._stray_key))
            elif key in optional and member is None:
                self._listener(Violation(_joined(where, key), "is null, and should be left out", Basis.INFERENCE))
            else:
                members[key] = member
        return members

    def _each(self, holder: dict[str, Any], where: str, key: str) -> list[tuple[str, Any]]:
        if key not in holder:
            return []
        if not isinstance(holder[key], list) or not holder[key]:
            self._lose(where, _joined(where, key), "is not a list with something in it")
            return []
        return [(f"{_joined(where, key)}[{place}]", member) for place, member in enumerate(holder[key])]

    def _text(self, holder: dict[str, Any], where: str, key: str) -> str:
        text = holder.get(key, "")
        if not isinstance(text, str):
            self._lose(where, _joined(where, key), "is not text")
            return ""
        if key == "prompt" and key in holder and not text.strip():
            self._listener(Violation(_joined(where, key), "is blank"))
        return text

    def _train(self, holder: dict[str, Any], where: str) -> Mapping[str, Any]:
        train = holder.get("train")
        if train is not None and not isinstance(train, dict):
            self._lose(where, _joined(where, "train"), "is not an object")
        return train if isinstance(train, dict) else {}

    def _stage(self, stated: Any, where: str) -> StatedStage:
        stage = self._members(stated, where, (), ("train", "groups", "sft"))
        groups = self._groups(stage, where)
        for place, stated_row in self._each(stage, where, "sft"):
            row = self._members(stated_row, place, ("prompt", "output"))
            groups.append(Group(place, self._text(row, place, "prompt"), [self._text(row, place, "output")], None))
        if isinstance(stated, dict) and not stage.keys() & {"groups", "sft"}:
            self._lose(where, where, "has neither groups nor sft")
        return StatedStage(where, self._train(stage, where), groups)

    def _groups(self, holder: dict[str, Any], where: str) -> list[Group]:
        groups = []
        first_places: dict[str, str] = {}
        for place, stated in self._each(holder, where, "groups"):
            group = self._members(stated, place, ("prompt", "rollouts"))
            prompt = self._text(group, place, "prompt")
            if prompt.strip() and first_places.setdefault(prompt, place) != place:
                self._listener(Violation(f"{place}.prompt", f"repeats that of {first_places[prompt]}"))
            if rollouts := [self._rollout(rollout, at) for at, rollout in self._each(group, place, "rollouts")]:
                groups.append(Group(place, prompt, [text for text, _ in rollouts], [reward for _, reward in rollouts]))
        return groups

    def _rollout(self, stated: Any, where: str) -> tuple[str, float]:
        rollout = self._members(stated, where, ("output", "reward"))
        reward = self._reward(rollout.get("reward", 0.0), where)
        return self._text(rollout, where, "output"), reward

    def _reward(self, reward: Any, where: str) -> float:
        if type(reward) not in (int, float):
            self._lose(where, f"{where}.reward", "is not a number")
        elif type(reward) is float and not math.isfinite(reward):
            self._lose(where, f"{where}.reward", "is not finite")
        elif abs(reward) > LARGEST_NUMBER:
            self._lose(where, f"{where}.reward", "is too large for us to compute with", Basis.UNREAD)
        else:
            return float(reward)
        return 0.0
