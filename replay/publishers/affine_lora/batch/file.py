"""A batch file: finding the bytes with its hash, and reading its four formats.

One fault refuses a whole file, so a winner's file that has one should never have been trained on.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.errors import InputError, NotFoundError, ReplayError
from replay.hashing import sha256
from replay.publishers.affine_lora.publisher import RoundsPublisher, batch_link
from replay.publishers.affine_lora.record import is_number
from replay.trust import Basis, CannotRunError, Finding, basis_of_wrong_bytes
from replay.wording import brief, join_truncated

STAGED = "affine-batch-v4"
_TOP_KEYS = {
    "affine-batch-v1": ("groups",),
    "affine-batch-v2": ("groups", "train"),
    "affine-batch-v3": ("groups", "train"),
    STAGED: ("stages", "train"),
}
_WRITINGS: tuple[dict[str, Any], ...] = ({}, {"separators": (",", ":")}, *({"indent": n} for n in (1, 2, 4)))
"""The usual ways to write JSON, for telling a file that was only saved again."""


class RefusedBatchError(CannotRunError):
    """The batch breaks a rule of admission so that nothing more can be made of it."""

    basis = Basis.RECORD


class UnfamiliarBatchError(RefusedBatchError):
    """It has a key that we do not know, or a null for one that is optional. The live validator may allow either."""

    basis = Basis.INFERENCE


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
    hotkey: str
    train: Mapping[str, Any]
    stages: list[StatedStage]

    @property
    def is_staged(self) -> bool:
        return self.version == STAGED


@dataclass
class BatchBytes:
    name: str
    raw: bytes = field(repr=False)
    findings: list[Finding]
    """What is wrong with this copy."""
    is_right: bool

    def parsed(self) -> Any:
        """As the publisher's validator reads it."""
        if not self.is_right:
            raise CannotRunError(f"{self.name} is not the batch that was trained on")
        try:
            return jsontext.parse(self.raw, self.name, jsontext.MAX_BATCH_BYTES, last_key_wins=True)
        except InputError as error:
            raise CannotRunError(str(error)) from None


def published_batch(publisher: RoundsPublisher, round_id: str, sha: str, remedy: str) -> BatchBytes:
    """Raises CannotRunError if there is nothing at its link."""
    site, link = publisher.site, batch_link(round_id)
    try:
        raw = site.read_pinned(link, sha, jsontext.MAX_BATCH_BYTES)
    except NotFoundError:
        raise publisher.lacks(link, f"the site serves none over 128 MiB, and takes old ones down; {remedy}") from None
    except ReplayError as error:
        raise CannotRunError(str(error)) from None
    if sha256(raw) == sha:
        return BatchBytes(link, raw, [], is_right=True)
    if original := _before_resaving(raw, link, [sha]):
        text = f"{link} was saved again, but its content has the winner's hash"
        return BatchBytes(link, original, [Finding(Basis.ODDITY, text)], is_right=True)
    basis = basis_of_wrong_bytes(in_users_copy=not site.was_served(link, raw) and not _looks_untouched(raw, link))
    finding = Finding(basis, f"{link}: SHA-256 expected {sha}, found {sha256(raw)}")
    return BatchBytes(link, b"", [finding], is_right=False)


def given_batch(path: Path, hashes: Collection[str], whose: str) -> BatchBytes:
    """The user's copy with none of these hashes is their slip, and not the publisher's lie."""
    raw = jsontext.read_file(path, jsontext.MAX_BATCH_BYTES)
    original = raw if sha256(raw) in hashes else _before_resaving(raw, str(path), hashes)
    if original is None:
        jsontext.parse(raw, str(path), jsontext.MAX_BATCH_BYTES, last_key_wins=True)  # It names any plainer cause.
        expected = join_truncated(sorted(each[:12] for each in hashes), 6, " or ")
        remedy = f"give --batch {whose}, as it was submitted"
        raise InputError(f"{path}: SHA-256 expected {expected}, found {sha256(raw)[:12]}; {remedy}")
    return BatchBytes(str(path), original, [], is_right=True)


def _before_resaving(raw: bytes, name: str, hashes: Collection[str]) -> bytes | None:
    with suppress(InputError):
        return next((each for each in _earlier_forms(raw, name) if sha256(each) in hashes), None)
    return None


def _earlier_forms(raw: bytes, name: str) -> Iterator[bytes]:
    yield jsontext.gunzip(raw, name, jsontext.MAX_BATCH_BYTES)
    plain = jsontext.as_first_saved(raw, name, jsontext.MAX_BATCH_BYTES).strip()
    yield from (plain, plain + b"\n")
    on_windows = plain.replace(b"\n", b"\r\n")
    yield from (on_windows, on_windows + b"\r\n")
    data = jsontext.parse(plain, name, jsontext.MAX_BATCH_BYTES, last_key_wins=True)
    for writing in _WRITINGS:
        for sort_keys, ensure_ascii in ((False, True), (False, False), (True, True), (True, False)):
            text = json.dumps(data, sort_keys=sort_keys, ensure_ascii=ensure_ascii, **writing)
            written = text.encode("utf-8", "surrogatepass")
            yield from (written, written + b"\n")


def _looks_untouched(raw: bytes, name: str) -> bool:
    """Whether a file is a well-formed batch on one line of plain UTF-8.

    Any other may have been cut short, or saved by a formatter, which can respell numbers beyond recovery.
    """
    with suppress(InputError, CannotRunError):
        read_batch(jsontext.parse(raw, name, jsontext.MAX_BATCH_BYTES, last_key_wins=True), name)
        return b"\n" not in raw.strip() and jsontext.as_first_saved(raw, name, len(raw)) == raw
    return False


def stated_prompts(data: Any) -> set[str]:
    """Every prompt of a file, kept or trimmed."""
    return {group.prompt for stage in read_batch(data, "the batch").stages for group in stage.groups}


def read_batch(data: Any, name: str) -> Batch:
    """Raises RefusedBatchError for the first fault of shape. schemas/lora-batch.schema.json has the same shapes."""
    version = data.get("version") if isinstance(data, dict) else None
    if not isinstance(version, str):
        raise RefusedBatchError(f"{name}: version is missing")
    if version not in _TOP_KEYS:
        raise CannotRunError(f"{name}: version is {brief(version)!r}, which this release does not know")
    reader = _Reader(name)
    body, *optional = _TOP_KEYS[version]
    reader.members(data, "", ("version", "hotkey", body), optional)
    if version == STAGED:
        stages = [reader.stage(stage, where) for where, stage in reader.each(data, "", "stages")]
    else:
        stages = [StatedStage("", {}, reader.groups(data, ""))]
    return Batch(name, version, reader.text(data, "", "hotkey"), reader.train(data, ""), stages)


def _joined(where: str, key: str) -> str:
    return f"{where}.{key}" if where else key


@dataclass(frozen=True)
class _Reader:
    name: str

    def refusal(self, where: str, complaint: str) -> RefusedBatchError:
        return RefusedBatchError(f"{self.name}: {where or 'the top level'} {complaint}")

    def members(self, value: Any, where: str, required: tuple[str, ...], optional: Any = ()) -> None:
        if not isinstance(value, dict):
            raise self.refusal(where, "is not an object")
        for key in required:
            if key not in value:
                raise self.refusal(_joined(where, key), "is missing")
        for key in value:
            if key not in required and key not in optional:
                raise UnfamiliarBatchError(f"{self.name}: {_joined(where, brief(key, 40))} is not a key of this format")
            if key in optional and value[key] is None:
                raise UnfamiliarBatchError(f"{self.name}: {_joined(where, key)} is null, and should be left out")

    def each(self, holder: dict[str, Any], where: str, key: str) -> Iterator[tuple[str, Any]]:
        where = _joined(where, key)
        if not isinstance(holder[key], list) or not holder[key]:
            raise self.refusal(where, "is not a list with something in it")
        return ((f"{where}[{place}]", member) for place, member in enumerate(holder[key]))

    def text(self, holder: dict[str, Any], where: str, key: str) -> str:
        if not isinstance(holder[key], str):
            raise self.refusal(_joined(where, key), "is not text")
        if key == "prompt" and not holder[key].strip():
            raise self.refusal(_joined(where, key), "is blank")
        return holder[key]

    def train(self, holder: dict[str, Any], where: str) -> Mapping[str, Any]:
        if not isinstance(holder.get("train", {}), dict):
            raise self.refusal(_joined(where, "train"), "is not an object")
        return holder.get("train", {})

    def stage(self, stage: Any, where: str) -> StatedStage:
        self.members(stage, where, (), ("train", "groups", "sft"))
        groups = self.groups(stage, where) if "groups" in stage else []
        for place, row in self.each(stage, where, "sft") if "sft" in stage else ():
            self.members(row, place, ("prompt", "output"))
            groups.append(Group(place, self.text(row, place, "prompt"), [self.text(row, place, "output")], None))
        if not groups:
            raise self.refusal(where, "has neither groups nor sft")
        return StatedStage(where, self.train(stage, where), groups)

    def groups(self, holder: dict[str, Any], where: str) -> list[Group]:
        groups: dict[str, Group] = {}
        for place, group in self.each(holder, where, "groups"):
            self.members(group, place, ("prompt", "rollouts"))
            prompt = self.text(group, place, "prompt")
            if prompt in groups:
                raise self.refusal(f"{place}.prompt", f"repeats that of {groups[prompt].where}")
            rollouts = [self.rollout(rollout, at) for at, rollout in self.each(group, place, "rollouts")]
            groups[prompt] = Group(
                place, prompt, [output for output, _ in rollouts], [reward for _, reward in rollouts]
            )
        return list(groups.values())

    def rollout(self, rollout: Any, where: str) -> tuple[str, float]:
        self.members(rollout, where, ("output", "reward"))
        reward = rollout["reward"]
        if type(reward) not in (int, float):
            raise self.refusal(f"{where}.reward", "is not a number")
        if not is_number(reward):
            raise CannotRunError(f"{self.name}: {where}.reward is too large for us to compute with")
        return self.text(rollout, where, "output"), float(reward)
