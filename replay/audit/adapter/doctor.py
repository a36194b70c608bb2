"""`replay doctor` for a step that trains an adapter: what its audit will cost, before any of it is spent."""

import hashlib
import time
from dataclasses import asdict

from replay.audit.adaptation import Adaptation, Fold
from replay.audit.adapter.costs import FP32_BYTES, ReplayCost, disk_needed, replay_cost
from replay.audit.disk import Disk, disk_shortfall, parameters
from replay.audit.doctor import DAY_SECONDS, SCOPE, check_disk, check_memory, duration
from replay.audit.options import Options
from replay.audit.step import PublishedStep
from replay.errors import ReplayError
from replay.findings import Findings, check
from replay.folding.layout import shard_of_part
from replay.models.config import Architecture
from replay.report import Report
from replay.store.files import free_disk
from replay.trust import Basis, skipped
from replay.wording import count, size

FOLD_COST = 2.5
"""Reading, folding and hashing a master, in units of hashing its bytes in memory. See benchmarks/fold.py."""
LATER_ADAPTER_COST = 0.4
"""What each further adapter of the default rank adds, in the same units."""
MEMORY_BYTES = 10**9
"""A fold is streamed, so this is torch and some buffers, whatever the model."""
FOLDS_OF_A_REPLAY = 3
"""The published fold, the head that was trained on, and the candidate whose KL is measured."""
LONGEST_ON_A_CPU = DAY_SECONDS
_PROBE_BYTES = 2**25


def examine_adaptation(step: PublishedStep[Adaptation], options: Options) -> Report:
    """The download, disk, memory and time that auditing a step would take."""
    evidence = step.evidence
    errors: dict[str, ReplayError | None] = {}
    folds = []
    disk = Disk()
    if options.depth != "documents":
        attempts = evidence.folds.or_none() or ()
        folds = [attempt() for attempt in attempts if not attempt.error]
        errors["adapter"] = evidence.adapter.source.error if evidence.adapter else None
        errors["fold"] = evidence.folds.error or next((attempt.error for attempt in attempts if attempt.error), None)
        disk = disk_needed(evidence, options)
    training = evidence.training if options.depth == "full" else None
    if training:
        errors["head"] = training.head.error or evidence.architecture.error
        errors["batch"] = training.schedules.error or training.schedules()[0].error
    free = free_disk(step.store.root)
    checks = [skipped(f"doctor.{name}", error) for name, error in errors.items() if error]
    checks.append(check_disk(disk_shortfall(disk, step.store, None)))
    work = f", and {size(disk.rebuilt)} more of disk for the replay" if disk.rebuilt else ""
    summary = [f"Download and disk: {size(disk.download)} of weights{work}; {size(free)} is free."]
    if options.depth != "documents" and not evidence.adapter and not folds and not any(errors.values()):
        summary.append("This step has no winner, and so no weights. Name one that has, to see what they cost.")
    figures: dict[str, float] = {"download_bytes": disk.download, "disk_bytes": disk.total, "free_disk_bytes": free}
    model = evidence.architecture.or_none() if folds or training else None
    if model and folds:
        seconds = sum(_seconds(fold, model, options.settings.cpu_threads) for fold in folds)
        adapters = count(sum(len(fold.parent.adapters) + len(fold.adapters) for fold in folds), "adapter")
        summary.append(f"Time to fold {adapters}, without the download: about {duration(seconds)}.")
        figures |= {"seconds": seconds, "least_memory_bytes": MEMORY_BYTES}
    if model and training and not errors["head"] and not errors["batch"]:
        cost = replay_cost(training, model, options, step.store)
        memory = check_memory(cost.least_memory_bytes, cost.memory_budget_bytes)
        checks += [memory, _check_time(cost, on_gpu=options.settings.on_gpu)]
        summary = [*_replay_lines(cost), *summary, memory.detail]
        folding = FOLDS_OF_A_REPLAY * figures.get("seconds", 0)
        figures |= asdict(cost)
        figures |= {"seconds": cost.seconds + folding, "seconds_with_noise": cost.seconds_with_noise + folding}
    elif model:
        summary.append(f"Memory: about {size(MEMORY_BYTES)}.")
    not_checked = ["the replies, which depth weights also downloads and grades"] if options.depth != "documents" else []
    if training:
        not_checked.append("how much of the replay an earlier run has left in the store")
    sections = {"doctor": figures}
    return step.with_source(
        Report(f"needs of {step.subject}", SCOPE, tuple(checks), tuple(summary), tuple(not_checked), sections)
    )


def _replay_lines(cost: ReplayCost) -> list[str]:
    kl = f", and the KL {count(cost.kl_tokens, 'token')} on each of two models" if cost.kl_tokens else ""
    return [
        f"The replay takes {count(cost.updates, 'update')} over {count(cost.tokens, 'token')}{kl}.",
        f"Time to replay: about {duration(cost.seconds)}, or {duration(cost.seconds_with_noise)} if the noise must be "
        f"measured, as it must for a bf16 trainer. The first update shows after {duration(cost.first_update_seconds)}.",
    ]


@check("doctor.time", advice=True)
def _check_time(found: Findings, cost: ReplayCost, *, on_gpu: bool) -> str:
    text = f"a verdict takes about {duration(cost.seconds_with_noise)} here"
    if cost.seconds_with_noise > LONGEST_ON_A_CPU and not on_gpu:
        found.note(Basis.ODDITY, f"{text}, so it needs a GPU; use --device cuda, --updates N or --depth weights")
    return text


def _seconds(fold: Fold, model: Architecture, threads: int) -> float:
    began = time.perf_counter()
    hashlib.sha256(bytes(_PROBE_BYTES))
    rate = _PROBE_BYTES / (time.perf_counter() - began)
    shards = len({shard_of_part(name) for name in fold.child.master_files})
    cost = FOLD_COST + LATER_ADAPTER_COST * (len(fold.parent.adapters) + len(fold.adapters) - 1)
    return cost * FP32_BYTES * parameters(model) / rate / max(1, min(threads, shards))
