"""`replay doctor`: what an audit will cost, from the turn's documents and the head's config.json alone."""

from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import psutil

from replay.audit import needs
from replay.audit.holdings import CANDIDATE, HEAD, MASTER, NEW_MASTER, REFERENCE, Holdings
from replay.audit.options import Options
from replay.findings import Attempt, skipped
from replay.progress import Progress
from replay.publishers.affine.provenance import with_source
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.turn import masters
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.report import Check, Report
from replay.store.store import Store
from replay.wording import size

SCOPE = "an estimate from a quick measurement; nothing was audited"
STEP_PASSES = 3.0
"""The survey, the step and the comparison together, in units of sizing the step."""


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 90 else f"{timedelta(seconds=round(seconds))} (h:mm:ss)"


def describe_machine(options: Options) -> Report:
    root, settings = Store().root, options.settings
    figures = {"threads": settings.cpu_threads, "free_memory_bytes": psutil.virtual_memory().available}
    figures["free_disk_bytes"] = needs.free_disk(root)
    text = f"{figures['threads']} threads, {size(figures['free_memory_bytes'])} of free memory, and "
    text += f"{size(figures['free_disk_bytes'])} of free disk under {root}"
    checks = (Check("doctor.machine", "pass", text),)
    return Report(
        "this machine", SCOPE, checks, (f"{text}.",), ("any turn's needs: give an EPOCH",), {"doctor": figures}
    )


def _unobtainable(case: TurnInputs, holdings: Holdings) -> list[Check]:
    recipe = case.recipe.or_none()
    roles = [HEAD, CANDIDATE] + [REFERENCE] * bool(recipe and recipe.reference_id and case.options.depth == "full")
    roles += [MASTER] * bool(
        recipe and recipe.update.master and Attempt(lambda: masters.is_carried(case.turn)).or_none()
    )
    errors = {role: holdings.offers[role].error for role in roles} | {
        "recipe": case.recipe.error,
        "batch": case.groups.error,
    }
    return [skipped(f"doctor.{name}", error) for name, error in errors.items() if error]


def _time_and_memory(case: TurnInputs, holdings: Holdings, roles: list[str]) -> dict[str, Any]:
    found, options = needs.model_of(holdings) if roles else None, case.options
    if found is None or case.groups.error:
        return {}
    from replay.engine import estimate, machine

    (config, model), settings = found, options.settings
    lengths = [len(each.prompt) + len(each.output) for group in case.groups() for each in group.rollouts] or [1]
    typical = sum(length * length for length in lengths) // sum(lengths)
    speeds, weights = estimate.measure(config, typical, settings, case.publisher.site.store), needs.parameters(model)
    hashed = sum(2 * (4 if role in (MASTER, NEW_MASTER) else 1) * weights for role in roles)
    seconds = hashed / speeds.hashing / min(4, settings.cpu_threads) + (CANDIDATE in roles) * weights / speeds.step
    if options.depth != "full":
        return {"seconds": seconds, "seconds_with_noise": seconds}
    lengths = lengths[:: max(1, len(lengths) // options.sample)][: options.sample] if options.sample else lengths
    passes = estimate.pass_seconds(model, lengths, settings, speeds, training=options.replays)
    passes += (REFERENCE in roles) * estimate.pass_seconds(model, lengths, settings, speeds, training=False)
    passes += options.replays * (STEP_PASSES - 1) * weights / speeds.step
    seconds += passes + options.replays * 2 * weights / speeds.hashing
    plan = estimate.memory_plan(model, lengths, settings, training=options.replays)
    held = psutil.Process().memory_info().rss
    return {
        "seconds": seconds,
        "seconds_with_noise": seconds + 1.25 * passes,
        "tokens": sum(lengths),
        "least_memory_bytes": held + plan.least_bytes,
        "memory_budget_bytes": settings.max_memory or held + machine.free_bytes(settings),
    }


def examine(publisher: AffinePublisher, epoch: int, options: Options) -> Report:
    case = TurnInputs(publisher, epoch, publisher.turn(epoch), options, Progress())
    with ExitStack() as stack:
        holdings, is_deep = Holdings(case, stack), options.depth != "documents"
        roles, checks = (holdings.wanted(), _unobtainable(case, holdings)) if is_deep else ([], [])
        disk, figures = needs.disk_needed(case, holdings, roles), _time_and_memory(case, holdings, roles)
    free, shortfall = needs.free_disk(publisher.site.store.root), needs.disk_shortfall(case, disk)
    checks.append(
        Check("doctor.disk", "warn" if shortfall else "pass", shortfall or "there is enough", bool(shortfall))
    )
    summary = [
        f"Download: {size(disk.download)}" + (f" for the {', '.join(roles)}." if roles else "."),
        f"Disk: at most {size(disk.in_store)}, of which {size(disk.scratch)} is scratch; {size(free)} is free.",
    ]
    if least := figures.get("least_memory_bytes"):
        budget = figures["memory_budget_bytes"]
        summary.append(f"Memory: at least {size(least)}; the budget is {size(budget)}.")
        checks.append(Check("doctor.memory", "warn" if least > budget else "pass", summary[-1], least > budget))
    if figures:
        noisy = figures["seconds_with_noise"] > figures["seconds"]
        with_noise = f", or {_duration(figures['seconds_with_noise'])} if the noise must be measured" * noisy
        summary.append(f"Time, without the download: about {_duration(figures['seconds'])}{with_noise}.")
    figures |= {"download_bytes": disk.download, "disk_bytes": disk.in_store, "free_disk_bytes": free}
    report = Report(
        f"needs of turn {epoch}", SCOPE, tuple(checks), tuple(summary), (), {"epoch": epoch, "doctor": figures}
    )
    return with_source(report, publisher)
