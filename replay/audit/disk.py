"""The disk that an audit will take, known before any of it is spent."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.audit.inputs import StepCheckpoints
from replay.audit.options import Options
from replay.audit.outcome.probes import noted_values
from replay.audit.step import Outcome, Role
from replay.engine.blocks import Blocks
from replay.engine.memory import STREAMED_WAVE_TOKENS, boundary_values
from replay.engine.settings import Settings
from replay.errors import HashMismatchError, InputError, NoRoomError, SourceError
from replay.models.config import Architecture, read_architecture
from replay.models.layout import Layout
from replay.store.files import free_disk, nearest_existing
from replay.store.store import Store
from replay.wording import size

BF16_BYTES = 2


@dataclass(frozen=True)
class Disk:
    download: int = 0
    rebuilt: int = 0
    """Heads that the store keeps as patches, made whole for the audit."""
    scratch: int = 0
    out: int = 0
    elsewhere: Mapping[Path, int] = field(default_factory=dict)
    """The part of the download that goes to the Hub's cache, by folder."""
    for_second_replay: int = 0
    """The part of the scratch that only a whole second replay takes. An audit starts without room for it."""

    @property
    def total(self) -> int:
        return self.download + self.rebuilt + self.scratch

    @property
    def in_store(self) -> int:
        return self.total - sum(self.elsewhere.values())


def head_config(checkpoints: StepCheckpoints) -> tuple[dict[str, Any], Architecture] | None:
    """From the head's config.json alone. Any fault in it is reported later, once the whole head is hashed."""
    try:
        config = jsontext.parse(checkpoints.sources[Role.HEAD]().side_file("config.json"), "config.json")
        return config, read_architecture(config, "config.json")
    except (SourceError, HashMismatchError, InputError):
        return None


def parameters(model: Architecture) -> int:
    return sum(math.prod(shape) for shape in Layout(model).shapes().values())


def scratch_bytes(model: Architecture, lengths: Sequence[int], settings: Settings, gradients: int) -> int:
    """One wave's activations, some whole gradients, and a copy of the largest block while it is replaced."""
    blocks = [block.size for block in Blocks.of_layout(Layout(model), settings.tiling(model.hidden)).owned()]
    wave = min(sum(lengths), max([STREAMED_WAVE_TOKENS, *lengths]))
    boundaries = wave * boundary_values(
        model, range(len(model.is_linear)), settings.tiling(model.hidden), training=True
    )
    return (gradients * sum(blocks) + max(blocks) + boundaries) * settings.value_bytes


def disk_needed(outcome: Outcome, checkpoints: StepCheckpoints, roles: list[Role], options: Options) -> Disk:
    """What the audit of these roles will download and write."""
    sources = [checkpoints.sources[role]() for role in roles]
    download = sum(source.download_bytes for source in sources)
    rebuilt = sum(source.rebuild_bytes for source in sources)
    elsewhere: Counter[Path] = Counter()
    for source in sources:
        if source.download_folder and source.download_bytes:
            elsewhere[source.download_folder] += source.download_bytes
    will_replay = roles and options.replays and not outcome.row_lengths.error
    config = head_config(checkpoints) if will_replay else None
    if config is None:
        return Disk(download, rebuilt, elsewhere=elsewhere)
    _, model = config
    scratch = scratch_bytes(model, outcome.row_lengths(), options.settings, gradients=1)
    second = 0
    if Role.CANDIDATE in roles:
        width = options.settings.value_bytes
        noted = noted_values(len(outcome.row_lengths()), parameters(model)) * width
        second = parameters(model) * width + noted
        # The gradient holds its probes, and so does the sample of the noise. One block, which may have them all, is
        # held twice while it is replaced.
        scratch += 3 * noted + second
    out = BF16_BYTES * parameters(model) if options.out else 0
    return Disk(download, rebuilt, scratch, out, elsewhere, second)


def _share_a_disk(first: Path, second: Path) -> bool:
    return nearest_existing(first).stat().st_dev == nearest_existing(second).stat().st_dev


def disk_shortfall(disk: Disk, store: Store, out: Path | None) -> str | None:
    """What is too small, with the remedy. Files that a stopped run left count as free, since they are used again."""
    root = store.root
    reused = ("scratch", "partial") if disk.scratch else ("partial",)
    left_over = [path for area in reused for path in (root / area).rglob("*") if path.is_file()]
    free = free_disk(root) + sum(path.stat().st_size for path in left_over if path.exists())
    writes = [(root, disk.in_store), *disk.elsewhere.items()]
    if out:
        writes.append((out, disk.out))

    def needed_beside(path: Path) -> int:
        return sum(amount for place, amount in writes if _share_a_disk(place, path))

    for folder, amount in disk.elsewhere.items():
        if amount > free_disk(folder):
            needs = f"the download from the Hub needs {size(amount)} and {size(free_disk(folder))} is free"
            return f"{folder}: {needs}; free some disk, or set HF_HOME to a larger one"
    needed = needed_beside(root) - disk.for_second_replay
    if needed > free:
        remedy = "free some disk, or set REPLAY_CACHE to a larger one"
        if disk.scratch:
            remedy = "free some disk, set REPLAY_CACHE to a larger one, or use --sample or --depth weights"
        return f"{root}: this audit needs {size(needed)} and {size(free)} is free; {remedy}"
    if out and not _share_a_disk(out, root) and needed_beside(out) > free_disk(out):
        needs = f"the checkpoint needs {size(needed_beside(out))} and {size(free_disk(out))} is free"
        return f"{out}: {needs}; choose another --out"
    return None


def require_disk(disk: Disk, store: Store, out: Path | None = None) -> None:
    """Raises NoRoomError if there is a shortfall."""
    if shortfall := disk_shortfall(disk, store, out):
        raise NoRoomError(shortfall)
