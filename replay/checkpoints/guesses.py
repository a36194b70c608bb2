"""An id does not list its files. These are the likely lists, for a folder whose published list cannot be had."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from replay.checkpoints.selection import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    CONFIG_FILE,
    INDEX_FILE,
    SHARD_SUFFIX,
    SINGLE_FILE,
    WEIGHTS_SUFFIXES,
    is_hidden,
    loose_json,
    select_weights,
    visible_shards,
)
from replay.errors import InputError

OLD_TOKENIZER_FILES = frozenset({"added_tokens.json", "special_tokens_map.json"})
"""transformers 4 saves these, and 5 does not."""
SLOW_TOKENIZER_FILES = frozenset({"merges.txt", "tokenizer.model", "vocab.json"})
SIDE_FILES = frozenset(
    {
        ADAPTER_CONFIG_FILE,
        CONFIG_FILE,
        INDEX_FILE,
        "chat_template.jinja",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        *OLD_TOKENIZER_FILES,
        *SLOW_TOKENIZER_FILES,
    }
)
SETTINGS_SUFFIXES = (".json", ".jinja", ".py")
MOST_FILES_PAIRED = 24
"""Among more side files than this, leaving out pairs is no longer cheap."""


def likely_lists(folder: Path, names: Collection[str]) -> Iterator[frozenset[str]]:
    """Those that need the least hashing come first."""
    for weights in _likely_weights(folder, names):
        for sides in _likely_sides(names):
            yield weights | sides
    yield frozenset(name for name in names if not is_hidden(name))
    yield frozenset(names)


def _likely_weights(folder: Path, names: Collection[str]) -> list[frozenset[str]]:
    """What transformers would load, then that without files that may have strayed in and won, then all."""
    choices = []
    for intruders in ((), (ADAPTER_FILE,), (ADAPTER_FILE, SINGLE_FILE), (ADAPTER_FILE, INDEX_FILE)):
        with suppress(InputError):
            rest = set(names).difference(intruders)
            choices.append(select_weights(str(folder), rest, lambda name: loose_json(folder / name)).shards)
    choices.append(visible_shards(names))
    return list(dict.fromkeys(frozenset(shards) for shards in choices if shards))


def _likely_sides(names: Collection[str]) -> Iterator[frozenset[str]]:
    """A few usual sets of side files, each whole and then short of one or two."""
    others = frozenset(name for name in names if not name.endswith(WEIGHTS_SUFFIXES) and not name.startswith("._"))
    usual = others & SIDE_FILES
    visible = frozenset(name for name in others if not is_hidden(name))
    with_processors = usual | {name for name in visible if name.endswith("processor_config.json")}
    with_settings = usual | {name for name in visible if name.endswith(SETTINGS_SUFFIXES)}
    starts = [
        kept - dropped
        for kept in (usual, with_processors, with_settings, visible, others)
        for dropped in (frozenset[str](), OLD_TOKENIZER_FILES, OLD_TOKENIZER_FILES | SLOW_TOKENIZER_FILES)
    ]
    for number in (0, 1, 2):
        for start in dict.fromkeys(starts):
            if not number or len(start) <= MOST_FILES_PAIRED:
                yield from (start.difference(strays) for strays in combinations(sorted(start), number))


def is_side_file(name: str) -> bool:
    """Whether a folder's id covers it, when no id is asked for."""
    return name in SIDE_FILES or (name.endswith(f"{SHARD_SUFFIX}.index.json") and not is_hidden(name))
