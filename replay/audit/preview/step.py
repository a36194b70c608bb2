"""A proposed batch taken through one update of the model's own weights."""

from collections.abc import Mapping
from contextlib import ExitStack

from replay import jsontext
from replay.audit.adapter.opening import download_bytes
from replay.audit.disk import BF16_BYTES, Disk, parameters, require_disk, scratch_bytes
from replay.audit.options import Options
from replay.audit.outcome.comparison import OurUpdate
from replay.audit.outcome.masters import rounding_fault
from replay.audit.preview.effect import Effect, RowSupport, check_support
from replay.audit.preview.proposal import StepWork
from replay.audit.step import Role
from replay.checkpoints.checkpoint import Checkpoint
from replay.engine.engine import Engine
from replay.engine.run import Run, Scored, Start, Update
from replay.errors import HashMismatchError, InputError, SourceError
from replay.findings import Attempt, Findings, check
from replay.models.config import read_architecture
from replay.models.layout import model_tensors
from replay.models.model import Model
from replay.store.store import Store
from replay.training.optimizers.capped import CappedRule
from replay.training.plan import Plan
from replay.trust import Basis, CannotRunError, nothing_to_check, skipped
from replay.wording import count


def take_step(work: StepWork, engine: Engine, store: Store, options: Options, stack: ExitStack) -> Effect:
    """This is what takes hours. `store` holds the checkpoints."""
    effect = Effect()
    stepped = Attempt(lambda: _update(work, engine, store, options, stack))
    effect.checks.append(_check_step(stepped, engine, options, effect))
    if stepped.error:
        effect.checks += [skipped(each, stepped.error) for each in ("preview.support", "preview.kl")]
    else:
        scored = stepped()[1].scored
        effect.checks += [check_support(_support(work.plan(), scored), effect), _check_kl(scored, effect)]
    return effect


def _update(
    work: StepWork, engine: Engine, store: Store, options: Options, stack: ExitStack
) -> tuple[Checkpoint, Update]:
    plan, sources = work.plan(), work.sources()
    opened = {}
    role = Role.HEAD
    try:
        _require_disk(work, store, options)
        for role, source in sources.items():
            opened[role] = source.open(stack, engine.progress)
    except (HashMismatchError, SourceError) as error:
        kind = InputError if role in options.given else CannotRunError
        raise kind(f"the {role} cannot be had: {error}; give a sound copy with --{role}") from None
    return opened[Role.HEAD], Run(engine, plan, _start(opened, options)).update(stack)


def _require_disk(work: StepWork, store: Store, options: Options) -> None:
    config = jsontext.parse(work.sources()[Role.HEAD].side_file("config.json"), "config.json")
    model = read_architecture(config, "config.json")
    lengths = [len(row.tokens.tokens) for row in work.plan().stages[0].rows]
    disk = Disk(
        download=download_bytes(work.sources().values()),
        scratch=scratch_bytes(model, lengths, options.settings, gradients=1),
        out=BF16_BYTES * parameters(model) if options.out else 0,
    )
    require_disk(disk, store, options.out)


def _start(opened: Mapping[Role, Checkpoint], options: Options) -> Start:
    head, reference, master = opened[Role.HEAD], opened.get(Role.REFERENCE), opened.get(Role.MASTER)
    if master and (fault := rounding_fault(master, model_tensors(head))):
        kind = InputError if Role.MASTER in options.given else CannotRunError
        raise kind(f"the fp32 master is not the head's ({fault}); give this head's with --master")
    return Start(Model.of(head), Model.of(reference) if reference else None, master.tensors if master else None)


def _support(plan: Plan, scored: Scored) -> dict[str, RowSupport]:
    """Of the tokens before any derail cut, as a turn counts them."""
    rows = {}
    for row, term, loss in zip(plan.stages[0].rows, scored.terms, scored.losses, strict=True):
        if loss.outside_tokens is not None:
            tokens = len(term.objective.tokens.targets)
            rows[row.origin] = RowSupport(tokens, loss.outside_tokens, tokens - loss.outside_tokens)
    return rows


@check("preview.step", advice=True)
def _check_step(
    found: Findings, stepped: Attempt[tuple[Checkpoint, Update]], engine: Engine, options: Options, effect: Effect
) -> str:
    head, update = stepped()
    step, rule = update.step, update.step.rule
    assert isinstance(rule, CappedRule)
    engine.progress.start("Stepping", step.size)
    ours = OurUpdate(head, step, engine.settings.cpu_threads, engine.progress)
    change = ours.against_published(None, None, options.out)
    norm, moved = min(rule.raw_norm, rule.optimizer.overall_cap), change.total.moved
    norms = {"step_norm": norm, "norm_before_cap": rule.raw_norm}
    first = {"objective_loss": update.scored.objective_loss, "preclip_gradient_norm": step.preclip_norm}
    effect.figures |= norms | {"changed_weights": moved}
    effect.sections["replay"] = {"checkpoint": change.checkpoint_id, **first, **norms}
    if options.out:
        effect.summary.append(f"The candidate is in {options.out}.")
    capped = f", capped from {rule.raw_norm:.6g}" if rule.raw_norm > norm else ""
    text = f"the step's norm is {norm:.6g}{capped}, and it changes {moved:,} of {count(step.size, 'weight')}"
    if not moved:
        found.note(Basis.ODDITY, f"{text}, so the candidate would be the head")
    return text


@check("preview.kl", advice=True)
def _check_kl(found: Findings, scored: Scored, effect: Effect) -> str:
    means = [loss.k3_mean for loss in scored.losses if loss.k3_mean is not None]
    if not means:
        raise nothing_to_check("a turn has no KL floor or ceiling, and this step has no KL term")
    mean = effect.figures["k3_mean"] = sum(means) / len(means)
    return f"the KL term sees a mean k3 of {mean:.3g} from the reference; a turn has no KL floor or ceiling"
