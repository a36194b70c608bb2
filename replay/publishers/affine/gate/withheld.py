"""A decision whose grades are not public, explained from the publisher's own figures."""

from collections.abc import Sequence

from replay import explain
from replay.errors import MissingFieldError
from replay.findings import CannotRunError, Findings, check, skipped
from replay.paired import Thresholds
from replay.publishers.affine.gate.claims import FIGURES
from replay.publishers.affine.gate.records import GateAudit, Records, agreement
from replay.report import Check
from replay.wording import brief

SCOPE = "the publisher's own figures; nothing was recomputed from grades"


def shortfalls(z: float | None, capped: float | None, tasks: int | None, thresholds: Thresholds) -> list[str]:
    """The thresholds that the stated figures miss. A figure that is not stated misses none."""
    return [
        *(thresholds.count_reason("too few tasks ", tasks) if tasks is not None else ()),
        *(thresholds.z_reason("z", z) if z is not None else ()),
        *(thresholds.cap_reason(capped) if capped is not None else ()),
    ]


def hold_to_thresholds(found: Findings, records: Records) -> None:
    colour, z = records.needed("decision"), records.first("z")
    records.hold(found, {name: records.first(name) for name in ("z", "c_cap_rate", "n")})
    if records.round is None and not records.first("heldout_round"):
        records.hold(found, {"commitment": records.first("commitment")})
    missed = shortfalls(z, records.first("c_cap_rate"), records.first("n"), records.thresholds)
    if colour == "green" and missed:
        found.failures.append(f"decision expected red ({'; '.join(missed)}), found green")
    if colour == "red" and z is not None and not missed and not records.first("reasons"):
        found.failures.append("decision expected green (every threshold is met, and no reason is given), found red")
    elif colour == "red" and z is not None and not missed:
        figures = {"paired_z": z, "weighted_z": z, "cap_rate": records.first("c_cap_rate")}
        if all(figures.get(reason.partition(" ")[0]) is not None for reason in records.first("reasons")):
            found.doubts.append(f"RED for {brief(records.first('reasons'))}, but the figures meet every threshold")


@check("gate.decision")
def own_figures(found: Findings, records: Records, absence: CannotRunError) -> str:
    hold_to_thresholds(found, records)
    raise absence


def own_account(
    records: Records, era: str | None, differences: Sequence[float] = ()
) -> tuple[list[str], dict[str, object]]:
    figures = {name: records.first(name) for name in FIGURES}
    try:
        colour, thresholds = records.needed("decision"), records.thresholds
    except MissingFieldError:
        return [], {"decision": records.first("decision"), "z": records.first("z"), "era": era}
    summary = explain.explain(colour, figures, thresholds, records.first("reasons") or ())
    return [f"By the publisher's figures, {summary[0]}", *summary[1:]], explain.section(
        era, colour, figures, thresholds, differences
    )


def audit_withheld(records: Records, absence: CannotRunError, seeds: Sequence[Check] = ()) -> GateAudit:
    checks = seeds or [skipped(name, absence) for name in ("gate.commitment", "gate.draw")]
    return GateAudit([*checks, own_figures(records, absence), agreement(records)], SCOPE, *own_account(records, None))
