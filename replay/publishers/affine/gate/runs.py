"""Which claims of an epoch can be compared. An epoch may have been run twice, or judged again by the operator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from replay.publishers.affine.gate.claims import FIGURES, THRESHOLDS, Claim, is_overridden


@dataclass(frozen=True)
class Run:
    """One run of an epoch."""

    claims: list[Claim]
    """By precedence."""
    others: list[Claim]
    """Those of the epoch's other run."""
    is_superseded: bool = False


def superseded_candidates(stated: Sequence[Claim]) -> set[str]:
    """Those of the runs that were replaced. The ledger's mark counts only if some file shows another run."""
    entries = [claim for claim in stated if claim.is_entry]
    marked = [entry for entry in entries if entry.document.hint("superseded")]
    if not marked:
        # The ledger is keyed by epoch and candidate, so an earlier entry that does not say is of an earlier run.
        marked = [entry for entry in entries[:-1] if entry.document.hint("superseded") is None]
    candidates = {entry.get("candidate") for entry in marked} - {None}
    shows_another = any("candidate" in claim.paths and claim.get("candidate") not in candidates for claim in stated)
    return candidates if shows_another else set()


def one_run(stated: Sequence[Claim], candidate: str | None = None) -> Run:
    """The run that made this candidate, or else the one of the first record, or else the last."""
    superseded = superseded_candidates(stated)
    of_records = (claim.get("candidate") for claim in stated if not claim.document.is_summary)
    is_superseded = (candidate or next(filter(None, of_records), None)) in superseded

    def is_of_this_run(claim: Claim) -> bool:
        if claim.get("candidate") is None and not claim.document.is_summary:
            return True
        return (claim.get("candidate") in superseded) == is_superseded

    claims = _comparable([claim for claim in stated if is_of_this_run(claim)])
    return Run(claims, [claim for claim in stated if not is_of_this_run(claim)], is_superseded)


def _comparable(claims: list[Claim]) -> list[Claim]:
    """Without the values that an honest file may state otherwise, and with the stale claims last."""
    claims = sorted(claims, key=lambda claim: claim.is_stale)
    decision = next(filter(None, (claim.get("decision") for claim in claims)), None)
    if decision is None:
        return claims
    if decision == "red" and any(claim.was_not_judged for claim in claims):
        # Such a decision carries the gate library's defaults.
        claims = [claim.without(*THRESHOLDS) for claim in claims]
    replacements = {claim.document.hint("verdict") for claim in claims if _shows_override(claim)}
    return sorted((_in_summary(claim, replacements) for claim in claims), key=lambda claim: claim.is_stale)


def _in_summary(claim: Claim, replacements: set[str | None]) -> Claim:
    """`replacements` are the verdicts that the operator has put in the gate's place."""
    if not claim.document.is_summary:
        return claim
    if _shows_override(claim):
        return claim.without(*FIGURES, "head", "candidate")  # They may be of another judging.
    if claim.get("decision") is None:
        return replace(claim, lags=True) if claim.get("candidate") is None else claim
    if claim.get("decision") in replacements and not claim.is_entry:
        return claim.without("decision", "reasons", *FIGURES)
    return claim


def _shows_override(claim: Claim) -> bool:
    return claim.document.is_summary and "hotkey" in claim.paths and is_overridden(claim.document)
