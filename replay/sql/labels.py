"""Short names that tell systems apart, made from the paths of their files."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

_USUAL_NAMES = ("predict", "completions")
"""Evaluators and trainers give every system's file a name that starts so, and a folder of its own."""

Parts = tuple[str, ...]


def short_labels(paths: Sequence[Path]) -> list[str]:
    """A file's name, or if others share it, as few of its folders as set it apart. No two are the same."""
    # Links stay as the user named them.
    whole = [Path(os.path.normpath(path.absolute())).parts[1:] or (str(path),) for path in paths]
    namesakes: dict[str, list[Parts]] = {}
    for parts in dict.fromkeys(whole):
        namesakes.setdefault(parts[-1], []).append(parts)
    label_by_path: dict[Parts, str] = {}
    for group in namesakes.values():
        label_by_path |= dict(zip(group, _telling_parts(group), strict=True))
    sharers = Counter(label_by_path.values())
    clashing = [parts for parts, label in label_by_path.items() if sharers[label] > 1]
    label_by_path |= dict(zip(clashing, _distinct_ends(clashing), strict=True))

    labels = []
    uses: Counter[str] = Counter()
    for parts in whole:
        label = label_by_path[parts]
        while uses[label]:
            uses[label] += 1
            label = f"{label} ({uses[label]})"
        uses[label] += 1
        labels.append(label)
    return labels


def _telling_parts(group: list[Parts]) -> list[str]:
    """Labels for different paths that end in one name."""
    if len(group) == 1:
        (parts,) = group
        return ["/".join(parts[-2:]) if parts[-1].startswith(_USUAL_NAMES) else parts[-1]]
    while len({parts[-1] for parts in group}) == 1 and min(map(len, group)) > 1:
        group = [parts[:-1] for parts in group]
    return _distinct_ends(group)


def _distinct_ends(group: list[Parts]) -> list[str]:
    depth = 1
    while len({parts[-depth:] for parts in group}) < len(group):
        depth += 1
    return ["/".join(parts[-depth:]) for parts in group]
