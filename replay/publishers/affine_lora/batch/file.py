"""A batch file: finding the bytes with its hash, and reading it.

One fault refuses a whole file, so a winner's file that has one should never have been trained on.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.audit.preview.rules import Violation
from replay.errors import InputError, NotFoundError, ReplayError
from replay.hashing import sha256
from replay.publishers.affine_lora.publisher import RoundsPublisher, batch_link
from replay.publishers.batch_shape import TOP_KEYS, Batch, ShapeReader
from replay.trust import Basis, CannotRunError, Finding, basis_of_wrong_bytes
from replay.wording import brief, join_truncated

_WRITINGS: tuple[dict[str, Any], ...] = ({}, {"separators": (",", ":")}, *({"indent": n} for n in (1, 2, 4)))
"""The usual ways to write JSON, for telling a file that was only saved again."""


class RefusedBatchError(CannotRunError):
    """The batch breaks a rule of admission so that nothing more can be made of it."""

    basis = Basis.RECORD


class UnfamiliarBatchError(RefusedBatchError):
    """It has a key that we do not know, or a null for one that is optional. The live validator may allow either."""

    basis = Basis.INFERENCE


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
    return {group.prompt for group in read_batch(data, "the batch").groups}


def read_batch(data: Any, name: str) -> Batch:
    """Raises RefusedBatchError for the first fault of shape. schemas/lora-batch.schema.json has the same shapes."""
    version = data.get("version") if isinstance(data, dict) else None
    if not isinstance(version, str):
        raise RefusedBatchError(f"{name}: version is missing")
    if version not in TOP_KEYS:
        raise CannotRunError(f"{name}: version is {brief(version)!r}, which this release does not know")

    def stop(fault: Violation) -> None:
        errors = {Basis.RECORD: RefusedBatchError, Basis.INFERENCE: UnfamiliarBatchError}
        raise errors.get(fault.basis, CannotRunError)(f"{name}: {fault.text}")

    return ShapeReader(stop, stray_key=Basis.INFERENCE).read(data, name, version)
