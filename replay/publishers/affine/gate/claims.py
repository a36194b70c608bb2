"""What each file says of one decision, under one set of names, so that all can be held against each other."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from replay.document import Document
from replay.paired import Thresholds

THRESHOLDS = ("z_min", "z_inclusive", "cap_max", "min_tasks")
FIGURES = (
    *("n", "z", "delta", "gain", "h_pass", "c_pass", "gains", "losses", "c_cap_rate", "h_cap_rate", "kept", "drawn"),
    *("se", "se_task", "sigma_run", "c_cap_rate_kept", "h_cap_rate_kept", "h_cap_rate_set", "cover"),
    *("c_cap_hits", "h_cap_hits", "c_rollouts", "h_rollouts"),
)
_NOT_JUDGED = ("heldout fail-closed:", "(not judged, no promotion)")


@dataclass(frozen=True)
class Claim:
    document: Document
    paths: Mapping[str, str]

    def get(self, name: str) -> Any:
        value = self.document.get(self.paths[name]) if name in self.paths else None
        if name == "decision" and self.paths.get(name) == "revealed_after" and value:
            match = re.match(r"DECISION\.json \((green|red)\b", value)
            return match[1] if match else None
        return None if value == "" else value

    def where(self, name: str) -> str:
        return self.document.where(self.paths[name])

    @property
    def thresholds(self) -> Thresholds | None:
        values = [self.get(name) for name in THRESHOLDS]
        return None if None in values else Thresholds(*values)

    @property
    def was_not_judged(self) -> bool:
        """RED by a timeout or a closed round, whatever the grades."""
        return any(mark in reason for reason in self.get("reasons") or () for mark in _NOT_JUDGED)


def _same(*names: str, under: str = "") -> dict[str, str]:
    return {name: under + name for name in names}


_WHO = _same("head", "candidate", "commitment", "decision", "reasons")
_INDEXED = {
    "c_cap_rate": "candidate_cap_rate",
    "h_pass": "head_pass",
    "c_pass": "candidate_pass",
    "batch_overlap": "batch_tasks_dropped",
}


def of_turn(turn: Document) -> Claim:
    paths = _WHO | _same("sample_size", "batch_overlap", "batch_tasks", *THRESHOLDS)
    return Claim(turn.part("decision"), paths | _same(*FIGURES, under="evaluated."))


def of_reveal(reveal: Document) -> Claim:
    """Of the reveal's `checks`, only z_published is read, and only as one more claim to test."""
    paths = {"commitment": "commitment_published", "decision": "revealed_after", "z": "checks.z_published"}
    return Claim(reveal, paths | _same("head", "candidate") | _same(*THRESHOLDS, under="decision_params."))


def of_gate_index(row: Document) -> Claim:
    paths = {"z": "paired_z", "n": "paired_tasks", "set_size": "sample_size"}
    return Claim(row, _WHO | _INDEXED | _same("heldout_round") | paths)


def of_ledger(row: Document) -> Claim:
    return Claim(row, _WHO | _INDEXED | _same("z", "n") | _same(*THRESHOLDS, under="thresholds."))


def of_round(round_file: Document) -> Claim:
    return Claim(round_file, _same("head", "commitment", "set_size"))


def of_round_turn(row: Document) -> Claim:
    paths = _same("candidate", "decision", "reasons") | _same(*FIGURES, under="evaluated.")
    return Claim(row, paths | (_same("z", "gain") if row.get("evaluated") is None else {}))


def of_k1(row: Document) -> Claim:
    return Claim(row, _same("head", "candidate", "z", "n", "h_pass", "c_pass") | {"c_cap_rate": "cap"})


def of_turns_index(row: Document) -> Claim:
    return Claim(row, _same("candidate", "decision"))
