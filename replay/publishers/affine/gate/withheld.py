"""A decision whose grades are not public, explained from the publisher's own figures.

Nothing can be recomputed, but the verdict must still follow from the stated figures and thresholds.
"""

from collections.abc import Sequence

from replay import explain
from replay.errors import MissingFieldError
from replay.explain.figures import rate
from replay.findings import Findings, check
from replay.paired import Thresholds
from replay.publishers.affine.gate.claims import FIGURES
from replay.publishers.affine.gate.records import GateAudit, Records, check_agreement, rounding_slack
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
    require_same_figures(found, records)
    require_verdict_fits_figures(found, records)
    raise no_grades


def missed_thresholds(records: Records, thresholds: Thresholds, *, leniency: int = 0) -> list[str]:
    """The thresholds that the stated figures miss. A figure that is not stated misses none.

    With a leniency of 1, a summary's rounded figure is read in the candidate's favour, and with -1 against it.
    """

    def shift(name: str) -> float:
        source = records.source_of(name)
        return leniency * rounding_slack(source.get(name)) if source and source.document.is_summary else 0.0

    tasks = records.first("n")
    z = records.first("z")
    cap_rate = records.first("c_cap_rate")
    missed = []
    if tasks is not None:
        missed += thresholds.count_reason("too few tasks ", tasks)
    if z is not None and not thresholds.clears(z + shift("z")):
        missed += thresholds.z_reason("z", z) or ["z may be at the bar"]
    if cap_rate is not None and thresholds.cap_reason(cap_rate - shift("c_cap_rate")):
        missed += thresholds.cap_reason(cap_rate) or ["the cap rate may be at its limit"]
    return missed


def require_same_figures(found: Findings, records: Records) -> None:
    """The files state the same figures and, outside a round, the same commitment."""
    records.require_agreement(found, ("z", "c_cap_rate", "n"))
    # In a round, an earlier file may hold the secret's commitment and a later one the draw's.
    basis = Basis.SUMMARY if records.is_of_a_round else None
    if records.round is None and not records.first("heldout_round"):
        records.require_equal(found, {"commitment": records.first("commitment")}, basis)


def require_verdict_fits_figures(found: Findings, records: Records) -> None:
    """A GREEN meets every threshold, and a RED has a reason."""
    colour = records.required("decision")
    if colour == "green":
        if missed := missed_thresholds(records, records.thresholds, leniency=1):
            found.note(records.verdict_basis, f"decision expected red ({'; '.join(missed)}), found green")
        return
    z = records.first("z")
    # No gate has had a bar under 0 since its decisions ceased to state their thresholds.
    is_plainly_red = z is None or records.was_not_judged or (z <= 0 and records.first("z_min") is None)
    if is_plainly_red or missed_thresholds(records, records.thresholds, leniency=-1):
        return
    reasons = records.required("reasons")
    if not reasons:
        for name in ("n", "c_cap_rate"):
            records.required(name)
        found.note(records.verdict_basis, "decision expected green (every threshold is met, with no reason), found red")
    elif all(_is_about_a_stated_figure(reason, records) for reason in reasons):
        found.note(Basis.UNEXPLAINED, f"RED for {brief(reasons)}, but the figures meet every threshold")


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
    head_rates = (rate(figures[name]) for name in ("h_cap_rate", "h_cap_rate_set"))
    figures["h_cap_rate"] = next((each for each in head_rates if each is not None), None)
    reasons = records.first("reasons") or ()
    verdict, *rest = explain.explain(colour, figures, thresholds, reasons)
    summary = [f"By the publisher's figures, {verdict}", *rest]
    return summary, explain.section(era, colour, figures, thresholds, differences)
