"""`replay doctor` for a step that trains an adapter: what depth `weights` will cost, before any of it is spent."""

import hashlib
import time

from replay.audit.adaptation import Adaptation, Fold
from replay.audit.adapter.audit import NOT_REPLAYED
from replay.audit.adapter.opening import download_bytes
from replay.audit.disk import Disk, disk_shortfall, parameters
from replay.audit.doctor import SCOPE, check_disk, duration
from replay.audit.options import Options
from replay.audit.step import PublishedStep
from replay.errors import ReplayError
from replay.folding.layout import shard_of_part
from replay.models.config import Architecture
from replay.report import Report
from replay.store.files import free_disk
from replay.trust import skipped
from replay.wording import count, size

FOLD_COST = 2.5
"""Reading, folding and hashing a master, in units of hashing its bytes in memory. See benchmarks/fold.py."""
LATER_ADAPTER_COST = 0.4
"""What each further adapter of the default rank adds, in the same units."""
MEMORY_BYTES = 10**9
"""A fold is streamed, so this is torch and some buffers, whatever the model."""
MASTER_BYTES_PER_WEIGHT = 4
_PROBE_BYTES = 2**25


def examine_adaptation(step: PublishedStep[Adaptation], options: Options) -> Report:
    """The download, disk, memory and time that auditing a step would take."""
    evidence = step.evidence
    errors: dict[str, ReplayError | None] = {}
    folds = []
    download = 0
    if options.depth != "documents":
        attempts = evidence.folds.or_none() or ()
        folds = [attempt() for attempt in attempts if not attempt.error]
        errors["adapter"] = evidence.adapter.source.error if evidence.adapter else None
        errors["fold"] = evidence.folds.error or next((attempt.error for attempt in attempts if attempt.error), None)
        download = download_bytes(evidence.sources())
    root = step.store.root
    checks = [skipped(f"doctor.{name}", error) for name, error in errors.items() if error]
    checks.append(check_disk(disk_shortfall(Disk(download), step.store, None)))
    summary = [f"Download and disk: {size(download)} of weights; {size(free_disk(root))} is free."]
    figures: dict[str, float] = {"download_bytes": download, "disk_bytes": download, "free_disk_bytes": free_disk(root)}
    model = evidence.architecture.or_none() if folds else None
    if model:
        seconds = sum(_seconds(fold, model, options.settings.cpu_threads) for fold in folds)
        adapters = count(sum(len(fold.parent.adapters) + len(fold.adapters) for fold in folds), "adapter")
        summary.append(f"Memory: about {size(MEMORY_BYTES)}.")
        summary.append(f"Time to fold {adapters}, without the download: about {duration(seconds)}.")
        figures |= {"seconds": seconds, "least_memory_bytes": MEMORY_BYTES}
    not_checked = ["the replies, which depth weights also downloads and grades"] if options.depth != "documents" else []
    if options.depth == "full" and evidence.adapter:
        not_checked.append(NOT_REPLAYED)
    sections = {"doctor": figures}
    return step.with_source(
        Report(f"needs of {step.subject}", SCOPE, tuple(checks), tuple(summary), tuple(not_checked), sections)
    )


def _seconds(fold: Fold, model: Architecture, threads: int) -> float:
    began = time.perf_counter()
    hashlib.sha256(bytes(_PROBE_BYTES))
    rate = _PROBE_BYTES / (time.perf_counter() - began)
    shards = len({shard_of_part(name) for name in fold.child.master_files})
    cost = FOLD_COST + LATER_ADAPTER_COST * (len(fold.parent.adapters) + len(fold.adapters) - 1)
    return cost * MASTER_BYTES_PER_WEIGHT * parameters(model) / rate / max(1, min(threads, shards))
