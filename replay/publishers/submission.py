"""The file that a miner means to upload, and the rules of admission that both of Affine's protocols apply to it."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.audit.preview.rules import Violation
from replay.errors import InputError
from replay.hashing import sha256
from replay.publishers.batch_shape import STAGED, Batch, Group, ShapeReader, group_place
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import brief, join_truncated

_REMEDY = "give BATCH the file that you would upload: one JSON object with a version, a hotkey, and groups or stages"
_ADDRESS = re.compile("[1-9A-HJ-NP-Za-km-z]{46,50}")
_NATIVE_DOCUMENT = "complete-group-training-document"


@dataclass(frozen=True)
class Submission:
    """It is only ever held in memory."""

    name: str
    sha256: str
    size: int
    encoding: str
    data: dict[str, Any] = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> "Submission":
        """Raises InputError for a file that is no batch at all."""
        raw = jsontext.read_file(path, jsontext.MAX_BATCH_BYTES)
        try:
            data = jsontext.parse(raw, str(path), jsontext.MAX_BATCH_BYTES, last_key_wins=True, keeps_non_finite=True)
        except InputError as error:
            raise InputError(f"{str(error).rsplit('; ', 1)[0]}; {_REMEDY}, in UTF-8") from None
        if not isinstance(data, dict):
            raise InputError(f"{path}: the top level is not an object; {_REMEDY}")
        version = str(data.get("version"))
        if version.startswith(_NATIVE_DOCUMENT):
            raise InputError(
                f"{path}: version is that of a native turn's document, which only the coordinator's own environment "
                "can grade and admit; preview a batch file of text and rewards"
            )
        if not version.startswith("affine-batch") and not data.keys() & {"groups", "stages"}:
            raise InputError(f"{path}: it has neither groups nor stages, so it is not a batch; {_REMEDY}")
        encoding = "gzip" if raw.startswith(jsontext.GZIP_MARK) else json.detect_encoding(raw)
        return cls(str(path), sha256(raw), len(raw), encoding, data)

    def encoding_faults(self) -> Iterator[Violation]:
        """We read more forms than the publisher does, so that the other rules can be tested too."""
        if self.encoding == "utf-8-sig":
            doubt = "it starts with a byte-order mark, which the validator may refuse; save it as plain UTF-8"
            yield Violation("", doubt, Basis.INFERENCE)
        elif self.encoding != "utf-8":
            yield Violation("", f"it is in {self.encoding}, and must be plain UTF-8")

    def salvage(self, versions: Sequence[str]) -> tuple[Batch, list[Violation]]:
        """What can be read of it, and each fault of shape. A version that is not accepted is read as the nearest."""
        faults = []
        version = self.data.get("version")
        if version not in versions:
            stated = brief(repr(version), 40) if "version" in self.data else "missing"
            faults.append(Violation("version", f"is {stated}, and must be one of {', '.join(versions)}"))
            is_staged = STAGED in versions and "stages" in self.data
            version = STAGED if is_staged else [each for each in versions if each != STAGED][-1]
        data = {key: value for key, value in self.data.items() if key != "version"}
        return ShapeReader(faults.append, Basis.RECORD).read(data, self.name, str(version)), faults


def hotkey_faults(batch: Batch, expected: str | None) -> Iterator[Violation]:
    """The file's hotkey is that of the miner who submits it."""
    if batch.hotkey is None:
        raise CannotRunError("the file has no hotkey to compare")
    if not batch.hotkey.strip():
        yield Violation("hotkey", "is blank")
    elif expected is None and not _ADDRESS.fullmatch(batch.hotkey):
        yield Violation("hotkey", f"is {brief(batch.hotkey)}, which is no SS58 address; it must be yours", Basis.ODDITY)
    elif expected is None:
        raise nothing_to_check(f"{brief(batch.hotkey)} must be the hotkey that submits it; give yours with --hotkey")
    elif batch.hotkey != expected:
        yield Violation("hotkey", f"is {brief(batch.hotkey)}, and must be {brief(expected)}")


def require_whole(lost: Iterable[str]) -> None:
    """For a rule that has not seen all that it is about."""
    if places := sorted(place or "the top level" for place in lost):
        raise CannotRunError(f"{join_truncated(places, 3)} could not be read in full; mend that, and preview again")


def among_readable(violations: Iterable[Violation], lost: frozenset[str]) -> Iterator[Violation]:
    """A rule on single rows, in a file of which parts may be lost. What stands in for those breaks no rule."""
    yield from (each for each in violations if each.where not in lost and group_place(each.where) not in lost)
    require_whole(lost)


def row_places(groups: Iterable[Group]) -> list[str]:
    return [group.where_is(place) for group in groups for place in range(len(group.outputs))]
