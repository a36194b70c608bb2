"""A preview as a report: admission, and at depth full what training on the batch gives."""

from contextlib import ExitStack

from replay.audit.options import Options
from replay.audit.preview.effect import Effect, private_store
from replay.audit.preview.proposal import AdapterWork, Proposal
from replay.audit.preview.rules import is_admitted
from replay.audit.preview.section import preview_section, summary_lines
from replay.hashing import digest
from replay.progress import Progress
from replay.report import Report
from replay.trust import nothing_to_check, skipped
from replay.wording import sentence

_NO_GATE = "whether the gate would pass it: a preview predicts no score"
_NO_MODEL = "the tokens outside the support, the size of the step and its KL: use --depth full"


def preview(proposal: Proposal, options: Options, progress: Progress) -> Report:
    """A batch that would be refused is never trained on, so it is not trained on here."""
    effect = Effect()
    if options.depth == "full" and is_admitted(proposal.rulings) is False:
        effect.checks.append(skipped("preview.step", nothing_to_check("a batch that is refused is not trained on")))
    elif options.depth == "full":
        effect = _train(proposal, options, progress)
    was_trained = "replay" in effect.sections
    summary = summary_lines(proposal)
    summary += [sentence(each.detail) for each in effect.checks if each.status == "pass"]
    if was_trained:
        summary += _beside_published(proposal, effect) + list(proposal.training_notes())
    elif options.out:
        summary.append(f"Nothing was written to {options.out}.")
    report = Report(
        subject=f"{proposal.name} under {proposal.terms.name}",
        scope=_scope(options.depth, was_trained=was_trained),
        checks=(*(ruling.check for ruling in proposal.rulings), *proposal.advice, *effect.checks),
        summary=(*summary, *effect.summary),
        not_checked=(*([] if options.depth == "full" else [_NO_MODEL]), *proposal.not_checked, _NO_GATE),
        sections={
            "depth": options.depth,
            "preview": preview_section(proposal, effect),
            "recipe": dict(proposal.terms.recipe),
            "inputs": {proposal.name: proposal.sha256},
            **effect.sections,
        },
    )
    return proposal.with_source(report)


def _scope(depth: str, *, was_trained: bool) -> str:
    if was_trained:
        return "admission and training, and not the gate"
    return "admission alone; " + ("nothing was trained" if depth == "full" else "no model was run")


def _beside_published(proposal: Proposal, effect: Effect) -> list[str]:
    theirs = proposal.published_norm
    if not theirs:
        return []
    gap = abs(effect.figures["step_norm"] / theirs - 1)
    return [f"The publisher trained on this very file and gives a norm of {theirs:.6g}, which ours is {gap:.2%} from."]


def _train(proposal: Proposal, options: Options, progress: Progress) -> Effect:
    from replay.audit.preview.adapter import train_adapter
    from replay.audit.preview.step import take_step
    from replay.engine import machine
    from replay.engine.engine import Engine

    machine.prototype(options.settings)  # Refuses a missing GPU before anything is downloaded.
    key = digest(["preview", proposal.sha256, proposal.terms.head])
    with private_store(proposal.store, key) as private, ExitStack() as stack:
        engine = Engine(options.settings, private, progress)
        if isinstance(proposal.work, AdapterWork):
            effect = train_adapter(proposal.work, engine, options, stack)
        else:
            effect = take_step(proposal.work, engine, proposal.store, options, stack)
    if "replay" in effect.sections:
        effect.sections["environment"] = machine.describe(options.settings)
    return effect
