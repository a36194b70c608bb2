"""What the user asks of a step's audit."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replay.checkpoints.writing import DRAFT
from replay.engine.settings import Settings
from replay.errors import InputError

DEPTHS = ("documents", "weights", "full")


@dataclass(frozen=True)
class Options:
    depth: str = "full"
    given: Mapping[str, str] = field(default_factory=dict)
    """The user's own head, reference, candidate or master: a folder, a URL or hf://repo@revision."""
    batch: Path | None = None
    out: Path | None = None
    sample: int | None = None
    seed: int | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    settings: Settings = Settings()
    updates: int | None = None
    """Stop a training of many updates after this many."""

    def __post_init__(self) -> None:
        if self.depth not in DEPTHS:
            raise InputError(f"--depth: {self.depth!r} is not known; use {', '.join(DEPTHS)}")
        if self.sample is not None and self.sample < 1:
            raise InputError("--sample: give a number of rollouts from 1 up")
        if self.sample is not None and self.depth != "full":
            raise InputError("--sample: it runs the model, so it needs depth full")
        if self.seed is not None and self.seed < 0:
            raise InputError("--seed: give a whole number of 0 or more")
        if self.updates is not None and (self.updates < 1 or self.depth != "full"):
            raise InputError("--updates: give a number of updates from 1 up, at depth full")
        if self.out and self.updates is not None:
            raise InputError("--out: only a whole replay makes an adapter; leave out --updates")
        if self.out and not self.replays:
            raise InputError("--out: only a whole replay makes a checkpoint; use depth full, without --sample")
        if self.out:
            require_empty(self.out)

    @property
    def replays(self) -> bool:
        """Whether the whole batch goes through a backward pass."""
        return self.depth == "full" and self.sample is None


def require_empty(out: Path) -> None:
    """Refuse a folder that holds files. The draft that a stopped run left does not count."""
    if out.exists() and (not out.is_dir() or any(each.name != DRAFT for each in out.iterdir())):
        raise InputError(f"{out}: already holds files, or is one; give --out a new or empty folder")


def given_places(**places: str | os.PathLike[str] | None) -> dict[str, str]:
    """The user's own checkpoints by role, without those that were not given."""
    return {role: os.fspath(place) for role, place in places.items() if place is not None}
