"""`replay doctor`: what an audit will cost, from a step's documents and the head's config.json alone."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from datetime import timedelta

from replay.audit.disk import disk_needed, disk_shortfall, head_config, parameters
from replay.audit.inputs import StepCheckpoints
from replay.audit.options import Options
from replay.audit.outcome.noise_sample import usual_share
from replay.audit.step import Outcome, PublishedStep, Role
from replay.engine import limits
from replay.findings import Findings, check
from replay.progress import Progress
from replay.report import Report
from replay.store.files import free_disk
from replay.store.store import Store
from replay.trust import Basis, Check, skipped
from replay.wording import size

SCOPE = "an estimate from a quick measurement; nothing was audited"
COMPARING_PASSES = 2.0
"""The step and the comparison together, in units of sizing the step."""
NOISE_PASS_COST = 1.25
"""A bf16 replay rounds as it goes, which makes it this much slower than the first."""
SAMPLE_PASS_COST = 0.85
"""The same for a sample of the noise, which forms the gradient at the probes alone, against a training pass."""
HASHING_THREADS = 4
DAY_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Cost:
    seconds: float
    seconds_with_noise: float
    tokens: int | None = None
    least_memory_bytes: int | None = None
    memory_budget_bytes: int | None = None


def describe_machine(options: Options) -> Report:
    """What there is to spend, for a user who names no step."""
    root = Store().root
    threads = options.settings.cpu_threads
    memory = limits.free_memory()
    disk = free_disk(root)
    text = f"{threads} threads, {size(memory)} of free memory, and {size(disk)} of free disk under {root}"
    return Report(
        subject="this machine",
        scope=SCOPE,
        checks=(Check("doctor.machine", "pass", text),),
        summary=(f"{text}.",),
        not_checked=("any turn's needs: give an EPOCH",),
        sections={"doctor": {"threads": threads, "free_memory_bytes": memory, "free_disk_bytes": disk}},
    )


def examine(step: PublishedStep[Outcome], options: Options) -> Report:
    """The download, disk, memory and time that auditing a step would take."""
    outcome = step.evidence
    roles: list[Role] = []
    checks: list[Check] = []
    with ExitStack() as stack:
        checkpoints = StepCheckpoints(step, options, Progress(), stack)
        if options.depth != "documents":
            roles = checkpoints.wanted()
            checks = _unobtainable(outcome, checkpoints, options)
        disk = disk_needed(outcome, checkpoints, roles, options)
        cost = _cost(step, checkpoints, roles, options)
    free = free_disk(step.store.root)
    shortfall = disk_shortfall(disk, step.store, options.out)
    checks.append(check_disk(shortfall))
    summary = [
        f"Download: {size(disk.download)}" + (f" for the {', '.join(roles)}." if roles else "."),
        f"Disk: at most {size(disk.in_store)}, of which {size(disk.scratch)} is scratch; {size(free)} is free.",
    ]
    if disk.for_second_replay:
        summary.append(f"Of the scratch, {size(disk.for_second_replay)} is only for a whole second replay.")
    for folder, amount in disk.elsewhere.items():
        summary.append(f"The Hub's cache: {size(amount)} more under {folder}; {size(free_disk(folder))} is free.")
    if cost and cost.least_memory_bytes and cost.memory_budget_bytes:
        memory = check_memory(cost.least_memory_bytes, cost.memory_budget_bytes)
        summary.append(memory.detail)
        checks.append(memory)
    figures = {}
    if cost:
        summary.append(_time(cost))
        figures = {name: value for name, value in asdict(cost).items() if value is not None}
    figures |= {"download_bytes": disk.download, "disk_bytes": disk.total, "free_disk_bytes": free}
    report = Report(f"needs of {step.subject}", SCOPE, tuple(checks), tuple(summary), sections={"doctor": figures})
    return step.with_source(report)


@check("doctor.disk")
def check_disk(found: Findings, shortfall: str | None) -> str:
    """The store's disk has room."""
    if shortfall:
        found.note(Basis.INFERENCE, shortfall)
    return "there is enough"


@check("doctor.memory")
def check_memory(found: Findings, least_bytes: int, budget_bytes: int) -> str:
    """The budget holds what one thread needs."""
    figures = f"Memory: at least {size(least_bytes)}; the budget is {size(budget_bytes)}."
    if least_bytes > budget_bytes:
        found.note(Basis.INFERENCE, figures)
    return figures


def duration(seconds: float) -> str:
    """A time as a person would say it."""
    if seconds >= 2 * DAY_SECONDS:
        return f"{seconds / DAY_SECONDS:,.1f} days"
    return f"{max(seconds, 1):.0f} s" if seconds < 90 else f"{timedelta(seconds=round(seconds))} (h:mm:ss)"


def _time(cost: Cost) -> str:
    text = f"Time, without the download: about {duration(cost.seconds)}"
    if cost.seconds_with_noise > cost.seconds:
        text += f", or {duration(cost.seconds_with_noise)} if a sample of the noise does not clear the turn"
    return f"{text}."


def _unobtainable(outcome: Outcome, checkpoints: StepCheckpoints, options: Options) -> list[Check]:
    rules = outcome.rules.or_none()
    roles = [Role.HEAD, Role.CANDIDATE]
    if rules and rules.loss.kl and options.depth == "full":
        roles.append(Role.REFERENCE)
    if rules and rules.has_master and outcome.master.is_carried.or_none():
        roles.append(Role.MASTER)
    errors = {role.value: checkpoints.sources[role].error for role in roles}
    errors |= {"recipe": outcome.rules.error, "batch": outcome.row_lengths.error}
    return [skipped(f"doctor.{name}", error) for name, error in errors.items() if error]


def _sampled(lengths: Sequence[int], sample: int | None) -> Sequence[int]:
    if sample is None:
        return lengths
    return lengths[:: max(1, len(lengths) // sample)][:sample]


def _cost(
    step: PublishedStep[Outcome], checkpoints: StepCheckpoints, roles: list[Role], options: Options
) -> Cost | None:
    found = head_config(checkpoints) if roles else None
    outcome = step.evidence
    if found is None or outcome.row_lengths.error:
        return None
    from replay.engine import estimate, machine

    config, model = found
    settings = options.settings
    machine.prototype(settings)  # Refuses a missing GPU.
    weights = parameters(model)
    lengths = outcome.row_lengths() or [1]
    typical_length = sum(length * length for length in lengths) // sum(lengths)
    speeds = estimate.measure(config, typical_length, settings, step.store)

    hashed = sum((8 if role in (Role.MASTER, Role.NEW_MASTER) else 2) * weights for role in roles)
    seconds = hashed / speeds.hashing / min(HASHING_THREADS, settings.cpu_threads)
    if Role.CANDIDATE in roles:
        seconds += weights / speeds.step
    if options.depth != "full":
        return Cost(seconds, seconds)

    lengths = _sampled(lengths, options.sample)
    passes = estimate.pass_seconds(model, lengths, settings, speeds, training=options.replays)
    if options.replays:
        seconds += SAMPLE_PASS_COST * usual_share(len(lengths)) * passes
    if Role.REFERENCE in roles:
        passes += estimate.pass_seconds(model, lengths, settings, speeds, training=False)
    if options.replays:
        passes += COMPARING_PASSES * weights / speeds.step
        seconds += 2 * weights / speeds.hashing
    plan = estimate.memory_plan(model, lengths, settings, training=options.replays)
    held = machine.held_bytes(settings)
    return Cost(
        seconds=seconds + passes,
        seconds_with_noise=seconds + (1 + NOISE_PASS_COST) * passes,
        tokens=sum(lengths),
        least_memory_bytes=held + plan.least_bytes,
        memory_budget_bytes=settings.max_memory or held + machine.free_bytes(settings),
    )
