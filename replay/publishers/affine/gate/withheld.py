"""A decision whose grades are not public, explained from the publisher's own figures.

Nothing can be recomputed, but the verdict must still follow from the stated figures and thresholds.
"""

from collections.abc import Sequence

from replay import explain
from replay.errors import MissingFieldError
from replay.findings import Findings, check
from replay.paired import Thresholds
from replay.publishers.affine.gate.claims import FIGURES
from replay.publishers.affine.gate.records import GateAudit, Records, check_agreement
from replay.trust import Basis, CannotRunError, Check, skipped
from replay.wording import brief

SCOPE = "the publisher's own figures; nothing was recomputed from grades"

_FIGURE_BY_REASON = {"paired_z": "z", "weighted_z": "z", "cap_rate": "c_cap_rate"}
"""From the first word of a published reason to the figure that it is about."""


def audit_withheld(records: Records, no_grades: CannotRunError, seed_checks: Sequence[Check] = ()) -> GateAudit:
    """Audit what is left. `no_grades` says why, and `seed_checks` are those that could still run."""
    if not seed_checks:
        seed_checks = [skipped("gate.commitment", no_grades), skipped("gate.draw", no_grades)]
    checks = [*seed_checks, check_stated_figures(records, no_grades), check_agreement(records)]
    summary, section = explain_stated_figures(records, era=None)
    return GateAudit(checks, SCOPE, summary, section)


@check("gate.decision")
def check_stated_figures(found: Findings, records: Records, no_grades: CannotRunError) -> str:
    """Can fail on the stated figures, but never passes on them."""
    require_verdict_fits_figures(found, records)
    raise no_grades


def missed_thresholds(records: Records, thresholds: Thresholds) -> list[str]:
    """The thresholds that the stated figures miss. A figure that is not stated misses none."""
    tasks = records.first("n")
    z = records.first("z")
    cap_rate = records.first("c_cap_rate")
    missed = []
    if tasks is not None:
        missed += thresholds.count_reason("too few tasks ", tasks)
    if z is not None:
        missed += thresholds.z_reason("z", z)
    if cap_rate is not None:
        missed += thresholds.cap_reason(cap_rate)
    return missed


def require_verdict_fits_figures(found: Findings, records: Records) -> None:
    """The files state the same figures, a GREEN meets every threshold, and a RED has a reason."""
    colour = records.required("decision")
    records.require_agreement(found, ("z", "c_cap_rate", "n"))
    # In a round, an earlier file may hold the secret's commitment and a later one the draw's.
    if records.round is None and not records.first("heldout_round"):
        records.require_agreement(found, ("commitment",))

    missed = missed_thresholds(records, records.thresholds)
    if colour == "green" and missed:
        found.note(Basis.RECORD, f"decision expected red ({'; '.join(missed)}), found green")
    if colour == "red" and not missed and records.first("z") is not None:
        reasons = records.first("reasons")
        if not reasons:
            found.note(
                Basis.RECORD, "decision expected green (every threshold is met, and no reason is given), found red"
            )
        elif all(_is_about_a_stated_figure(reason, records) for reason in reasons):
            found.note(Basis.INFERENCE, f"RED for {brief(reasons)}, but the figures meet every threshold")


def _is_about_a_stated_figure(reason: str, records: Records) -> bool:
    figure = _FIGURE_BY_REASON.get(reason.partition(" ")[0])
    return figure is not None and records.first(figure) is not None


def explain_stated_figures(
    records: Records,
    era: str | None,
    differences: Sequence[float] = (),
) -> tuple[list[str], dict[str, object]]:
    """A report's summary and gate section, from the publisher's figures in place of ours."""
    try:
        colour = records.required("decision")
        thresholds = records.thresholds
    except MissingFieldError:
        return [], {"decision": records.first("decision"), "z": records.first("z"), "era": era}

    figures = {name: records.first(name) for name in FIGURES}
    reasons = records.first("reasons") or ()
    verdict, *rest = explain.explain(colour, figures, thresholds, reasons)
    summary = [f"By the publisher's figures, {verdict}", *rest]
    return summary, explain.section(era, colour, figures, thresholds, differences)
