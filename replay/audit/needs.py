"""The disk that an audit will take, known before any of it is spent."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.audit.holdings import CANDIDATE, HEAD, Holdings
from replay.engine.blocks import Blocks
from replay.engine.memory import STREAMED_WAVE_TOKENS, boundary_values
from replay.errors import HashMismatchError, InputError, SourceError
from replay.models.config import Architecture, read_architecture
from replay.models.layout import Layout
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.wording import size


@dataclass(frozen=True)
class Disk:
    download: int
    rebuilt: int
    """Heads that the store keeps as patches, made whole for the audit."""
    scratch: int
    out: int

    @property
    def in_store(self) -> int:
        return self.download + self.rebuilt + self.scratch


def model_of(holdings: Holdings) -> tuple[dict[str, Any], Architecture] | None:
    """From the head's config.json alone. Any fault in it is reported later, once the whole head is hashed."""
    try:
        config = jsontext.parse(holdings.offers[HEAD]().side_file("config.json"), "config.json")
        return config, read_architecture(config, "config.json")
    except (SourceError, HashMismatchError, InputError):
        return None


def parameters(model: Architecture) -> int:
    return sum(math.prod(shape) for shape in Layout(model).shapes().values())


def disk_needed(case: TurnInputs, holdings: Holdings, roles: list[str]) -> Disk:
    offers, options, scratch, out = [holdings.offers[role]() for role in roles], case.options, 0, 0
    if roles and options.replays and not case.groups.error and (found := model_of(holdings)):
        model = found[1]
        blocks = [block.size for block in Blocks.of(Layout(model), options.settings.tiling).owned()]
        lengths = [len(each.prompt) + len(each.output) for group in case.groups() for each in group.rollouts]
        wave = min(sum(lengths), max([STREAMED_WAVE_TOKENS, *lengths]))
        boundaries = wave * boundary_values(model, range(len(model.is_linear)), options.settings.tiling, True)
        # Weights that are compared may need a second gradient, to measure the noise.
        gradients = sum(blocks) * (2 if CANDIDATE in roles else 1) + max(blocks)
        scratch = (gradients + boundaries) * options.settings.value_bytes
        out = 2 * parameters(model) if options.out else 0
    return Disk(sum(each.download_bytes for each in offers), sum(each.rebuild_bytes for each in offers), scratch, out)


def _existing(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


def free_disk(path: Path) -> int:
    return shutil.disk_usage(_existing(path)).free


def disk_shortfall(case: TurnInputs, disk: Disk) -> str | None:
    root, out = case.publisher.site.store.root, case.options.out
    shared = out is None or _existing(out).stat().st_dev == _existing(root).stat().st_dev
    left_over = [path for area in ("scratch", "partial") for path in (root / area).rglob("*") if path.is_file()]
    free = free_disk(root) + sum(path.stat().st_size for path in left_over if path.exists())
    if (needed := disk.in_store + shared * disk.out) > free:
        remedy = "free some disk, set REPLAY_CACHE to a larger one, or use --sample or --depth weights"
        return f"{root}: this audit needs {size(needed)} and {size(free)} is free; {remedy}"
    if out and disk.out > free_disk(out):
        return f"{out}: the checkpoint needs {size(disk.out)} and {size(free_disk(out))} is free; choose another --out"
    return None


def require_disk(case: TurnInputs, holdings: Holdings, roles: list[str]) -> None:
    if shortfall := disk_shortfall(case, disk_needed(case, holdings, roles)):
        raise InputError(shortfall)
