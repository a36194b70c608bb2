"""The protocol's hashes, seeds and names."""

import json
import re
from typing import Any

from replay.errors import InputError
from replay.hashing import sha256
from replay.wording import brief

_ROUND = re.compile(r"r?(\d{1,6})", re.IGNORECASE | re.ASCII)


def canonical(value: Any) -> bytes:
    """JSON with sorted keys and no spaces. Unlike the first protocol's, it leaves non-ASCII text unescaped."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return text.encode("utf-8", "surrogatepass")


def digest(value: Any) -> str:
    return sha256(canonical(value))


def without(members: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in members.items() if key not in keys}


def hash_of(*parts: object) -> str:
    """Of the parts with a bar between each two, which is how every choice is derived from a seed."""
    return sha256("|".join(map(str, parts)))


def number_of(*parts: object) -> int:
    """All 256 bits of `hash_of`."""
    return int(hash_of(*parts), 16)


def round_seed(round_id: str, head_id: str, entropy: str) -> str:
    return digest({"round_id": round_id, "head_version_id": head_id, "entropy": entropy})


def reply_seed(seed: str, task_id: str, sample: int) -> int:
    """The sampler's seed for one reply."""
    return number_of(seed, task_id, sample) >> 193


def job_seed(seed: str, batch_sha256: str | None = None) -> int:
    """A training job's 63 bits. Give the batch's hash if each batch has a seed of its own."""
    return number_of(seed, "train", *filter(None, [batch_sha256])) >> 193


def stage_seed(job: int, index: int) -> int:
    """The 64 bits that shuffle one stage of a staged batch."""
    return number_of(job, "stage", index) >> 192


def round_id(number: int) -> str:
    return f"r{number:06d}"


def round_number(text: str) -> int | None:
    """The number in r000042 or 42. None for any other text."""
    match = _ROUND.fullmatch(text.strip().rstrip("/"))
    return int(match[1]) if match else None


def parse_round(text: str) -> int:
    """`round_number` for what a user typed, so that other text is an InputError."""
    number = round_number(text)
    if not number:
        raise InputError(f"{brief(text)!r} is not a round; write it as r000042, 42 or latest")
    return number
