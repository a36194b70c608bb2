"""Which files of a folder hold its model. The order is that of transformers' `from_pretrained`.

The file that config.json names comes first, then model.safetensors, then the shards that the index names. An adapter
is read on top. transformers loads nothing else, but a master has neither name, so there is a last resort.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.errors import InputError
from replay.wording import brief, join_truncated

SHARD_SUFFIX = ".safetensors"
CONFIG_FILE = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
PICKLED_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
WEIGHTS_SUFFIXES = (SHARD_SUFFIX, ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx")
MAX_LOOSE_BYTES = 2**22
"""Larger JSON goes through the strict reader, which refuses what would expand past memory."""

_NUMBERED_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,6})-of-(?P<total>\d{1,6})\.safetensors")
_WHOLE = "give the whole checkpoint"

JsonReader = Callable[[str], Mapping[str, Any]]
"""A file's settings, by its name."""


@dataclass(frozen=True)
class Selection:
    shards: tuple[str, ...]
    """In the order of loading. Of a tensor stored twice, the later copy counts."""
    weight_map: Mapping[str, str] = field(default_factory=dict)
    """The index, if that is what chose the shards."""
    notes: tuple[str, ...] = ()
    """What is odd about the folder."""


def is_hidden(name: str) -> bool:
    """Such as the `._NAME` that macOS writes beside each file."""
    return name.startswith(".")


def visible_shards(names: Collection[str]) -> tuple[str, ...]:
    """Every safetensors file that is not hidden."""
    return tuple(sorted(name for name in names if name.endswith(SHARD_SUFFIX) and not is_hidden(name)))


def loose_json(path: Path) -> Mapping[str, Any]:
    """As leniently as transformers parses it, so that both see the same names. What is no object says nothing."""
    raw = jsontext.read_file(path)
    try:
        value = json.loads(raw) if len(raw) <= MAX_LOOSE_BYTES else jsontext.parse(raw, str(path))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def select_weights(origin: str, names: Collection[str], read: JsonReader) -> Selection:
    """The weights among some files. Raises InputError if a part of them is missing."""
    has_adapter = ADAPTER_FILE in names and ADAPTER_CONFIG_FILE in names
    if not has_adapter:
        return _select_model(origin, names, read)
    if CONFIG_FILE not in names:
        return Selection((ADAPTER_FILE,))
    model = _select_model(origin, set(names) - {ADAPTER_FILE}, read)
    return replace(model, shards=(*model.shards, ADAPTER_FILE))


def _select_model(origin: str, names: Collection[str], read: JsonReader) -> Selection:
    named = read(CONFIG_FILE).get("transformers_weights") if CONFIG_FILE in names else None
    if named is not None:
        return _named_by_config(origin, names, read, str(named))
    if SINGLE_FILE in names:
        notes = (f"{INDEX_FILE} is ignored, as {SINGLE_FILE} comes first",) if INDEX_FILE in names else ()
        return Selection((SINGLE_FILE,), notes=notes)
    if INDEX_FILE not in names:
        return _last_resort(origin, names)
    weight_map = _weight_map(read(INDEX_FILE))
    is_stale = not any(shard in names for shard in weight_map.values())
    if is_stale and visible_shards(names):
        found = _last_resort(origin, names)
        return replace(found, notes=(f"{INDEX_FILE} is ignored, as it names none of the files here",))
    return _indexed(origin, names, INDEX_FILE, weight_map)


def _named_by_config(origin: str, names: Collection[str], read: JsonReader, named: str) -> Selection:
    if named in names and named.endswith(SHARD_SUFFIX):
        return Selection((named,))
    if named in names and named.endswith(f"{SHARD_SUFFIX}.index.json"):
        return _indexed(origin, names, named, _weight_map(read(named)))
    raise InputError(
        f"{origin}: {CONFIG_FILE}'s transformers_weights is {brief(named)!r}, which is not a safetensors file or index "
        f"in it; {_WHOLE}"
    )


def _weight_map(index: Mapping[str, Any]) -> dict[str, str]:
    stated = index.get("weight_map")
    return {name: str(shard) for name, shard in stated.items()} if isinstance(stated, dict) else {}


def _indexed(origin: str, names: Collection[str], index: str, weight_map: Mapping[str, str]) -> Selection:
    shards = tuple(sorted(set(weight_map.values())))
    if absent := [brief(shard) for shard in shards if shard not in names]:
        raise InputError(f"{origin}: {index} names {join_truncated(absent, 2)}, which it lacks; {_WHOLE}")
    if foreign := [brief(shard) for shard in shards if not shard.endswith(SHARD_SUFFIX)]:
        raise InputError(f"{origin}: {index} names {join_truncated(foreign, 2)}; give {SHARD_SUFFIX} shards only")
    return Selection(shards, weight_map)


def _last_resort(origin: str, names: Collection[str]) -> Selection:
    """A model's numbered shards that have lost their index, or else every shard."""
    if pickled := [name for name in PICKLED_FILES if name in names]:
        raise InputError(
            f"{origin}: its model is in {pickled[0]}, a format that is never loaded; save it as safetensors"
        )
    shards = visible_shards(names)
    numbered = [match for match in map(_NUMBERED_SHARD.fullmatch, shards) if match]
    of_model = [match for match in numbered if match["stem"] == "model"]
    for stem, total in sorted({(match["stem"], match["total"]) for match in of_model or numbered}):
        held = sum((match["stem"], match["total"]) == (stem, total) for match in numbered)
        if held < int(total):
            raise InputError(f"{origin}: it has {held} of the {int(total)} shards {stem}-*-of-{total}; {_WHOLE}")
    return Selection(tuple(match[0] for match in of_model) or shards)
