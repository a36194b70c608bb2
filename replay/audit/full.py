"""Depth `full`: the checks that run the model. torch is imported only once there is something to run."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from replay.audit import agreement, attribution, scores
from replay.audit.holdings import HEAD, REFERENCE
from replay.audit.weights import Weights
from replay.findings import Attempt
from replay.report import Check
from replay.wording import count, join_truncated

if TYPE_CHECKING:
    from replay.audit.rerun import Rerun


@dataclass
class Outcome:
    checks: list[Check] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    sections: dict[str, Any] = field(default_factory=dict)
    reproduced: bool = False


def _rerun(weights: Weights, stack: ExitStack) -> "Rerun":
    case = weights.case
    roles = [HEAD, REFERENCE] if case.recipe().reference_id else [HEAD]
    case.require_tokens()
    if case.has_records:
        _ = case.records
    for role in roles:
        weights.holdings.offers[role]()
    from replay.audit.rerun import Rerun

    return Rerun(weights, stack)


def audit_full(weights: Weights, stack: ExitStack) -> Outcome:
    case, outcome = weights.case, Outcome()
    rerun, recipe = Attempt(lambda: _rerun(weights, stack)), case.recipe.or_none()
    units = Attempt(lambda: attribution.attribute(rerun()))
    # The weights come first: if they need the second precision, the scores can share it.
    last = [agreement.weights(rerun), attribution.rollout_weights(units)] if case.options.replays else []
    if last and not rerun.error and not rerun().before.error and weights.masters.after():
        last.append(agreement.master(rerun))
    totals = [scores.gradient_norm(rerun), scores.step(rerun), scores.loss(rerun)]
    outcome.checks = [
        scores.logprobs(rerun),
        *([scores.k3_means(rerun)] if recipe and recipe.reference_id else []),
        *([scores.support(rerun)] if recipe and recipe.objective.support else []),
        *([scores.derail(rerun)] if recipe and recipe.derail else []),
        *reversed(totals),
        *last,
    ]
    if not rerun.error:
        (_describe_replay if case.options.replays else _describe_sample)(rerun(), outcome)
    if case.options.replays and not units.error:
        _describe_attribution(units() or [], weights.seed, outcome)
    return outcome


def _describe_sample(rerun: "Rerun", outcome: Outcome) -> None:
    taken, total = len(rerun.rows), len(rerun.case.rows)
    missed, lies = 1.0, max(1, round(total / 10))
    for lie in range(lies):
        missed *= max(0, total - taken - lie) / (total - lie)
    chance = {"one_row": 1 - taken / total, "a_tenth_of_rows": missed}
    outcome.sections["sample"] = {"rows": list(rerun.rows), "seed": rerun.weights.seed, "chance_of_missing": chance}
    outcome.summary.append(
        f"{taken:,} of {count(total, 'rollout')} were scored. A false log-prob in one row is missed "
        f"{chance['one_row']:.0%} of the time, and in {count(lies, 'row')} {missed:.1%} of the time."
    )
    outcome.not_checked.append("the gradient, and so whether the step follows from the batch: leave out --sample")
    if not rerun.case.has_records:
        outcome.checks = [
            replace(each, undecided=each.undecided or each.status == "skipped") for each in outcome.checks
        ]


def _describe_replay(rerun: "Rerun", outcome: Outcome) -> None:
    from replay.engine.machine import describe

    replayed_id = None if rerun.before.error else rerun.published[0]
    outcome.reproduced = replayed_id is not None and replayed_id == rerun.case.turn.get("candidate.id")
    outcome.sections["environment"] = describe(rerun.case.options.settings)
    outcome.sections["replay"] = {
        "checkpoint": replayed_id,
        "objective_loss": rerun.scored.objective_loss,
        "preclip_gradient_norm": rerun.first.step.preclip_norm,
        "tensor_gradient_norms": rerun.first.step.gradient_norms,
        "rows": [
            {"advantage": each.advantage, "loss": its.loss, "logprob_mean": its.logp_mean, "k3_mean": its.k3_mean}
            for each, its in zip(rerun.scored.objectives, rerun.scored.losses, strict=True)
        ],
    }
    if replayed_id and not Attempt(rerun.weights.comparable).error:
        outcome.sections["weights"] = figures = agreement.section(rerun)
        line = f"{figures['agreement']:.2%} of the {figures['moved']:,} weights that moved agree with our replay"
        if noise := figures["noise"]:
            line += f" (our two precisions: {noise['agreement']:.2%}); {figures['unexplained']:.0%} of the update is "
            line += f"unexplained, against {noise['unexplained']:.0%} for noise"
        outcome.summary.append(line + ".")


def _describe_attribution(units: list[attribution.Attributed], seed: int, outcome: Outcome) -> None:
    outcome.sections["suspects"] = [unit.to_dict() for unit in sorted(units, key=lambda u: -u.z) if unit.is_suspect]
    if units:
        faint = [row for unit in units if not unit.is_testable for row in unit.rows]
        rows = [unit.to_dict() for unit in units]
        outcome.sections["attribution"] = {"seed": seed, "rows": rows, "untestable": faint}
        if faint:
            outcome.not_checked.append(f"the weight in the step of rows {join_truncated(faint, 12)}: too faint to test")
        if any(len(unit.rows) > 1 for unit in units):
            outcome.not_checked.append("single rollouts' weights: a batch this large is fitted by groups")
