"""A claim is what one file says of one decision.

Several files repeat a decision, each under its own keys. A claim maps one set of names onto a
file's keys, so that all can be compared.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from replay.document import Document

THRESHOLDS = ("z_min", "z_inclusive", "cap_max", "min_tasks")
FIGURES = (
    "n",
    "z",
    "delta",
    "gain",
    "h_pass",
    "c_pass",
    "gains",
    "losses",
    "c_cap_rate",
    "h_cap_rate",
    "kept",
    "drawn",
    "se",
    "se_task",
    "sigma_run",
    "c_cap_rate_kept",
    "h_cap_rate_kept",
    "h_cap_rate_set",
    "cover",
    "c_cap_hits",
    "h_cap_hits",
    "c_rollouts",
    "h_rollouts",
)
"""The keys of the publisher's `evaluated`, over all eras: `h_` is the head, `c_` the candidate."""

_NOT_JUDGED_MARKS = ("heldout fail-closed:", "(not judged, no promotion)")
_VERDICT_IN_REVEAL = re.compile(r"DECISION\.json \((green|red)\b")
"""A reveal has no key for its verdict, which stands only in the text of `revealed_after`."""


@dataclass(frozen=True)
class Claim:
    """One file, or one row of it, read by our names."""

    document: Document
    paths: Mapping[str, str]
    """From our name to the path in the document."""

    def get(self, name: str) -> Any:
        """The stated value, or None. An empty string states nothing."""
        if name not in self.paths:
            return None
        path = self.paths[name]
        value = self.document.get(path)
        if path == "revealed_after" and value:
            match = _VERDICT_IN_REVEAL.match(value)
            return match[1] if match else None
        return None if value == "" else value

    def where(self, name: str) -> str:
        """The file and path of a value, for a message."""
        return self.document.where(self.paths[name])

    @property
    def was_not_judged(self) -> bool:
        """RED by a timeout or a closed round, whatever the grades."""
        reasons = self.get("reasons") or ()
        return any(mark in reason for reason in reasons for mark in _NOT_JUDGED_MARKS)


def _same_names(*names: str, under: str = "") -> dict[str, str]:
    """Paths for values that a file calls as we do."""
    return {name: under + name for name in names}


_OUTCOME = _same_names("head", "candidate", "commitment", "decision", "reasons")
_INDEX_FIGURES = {
    "c_cap_rate": "candidate_cap_rate",
    "h_pass": "head_pass",
    "c_pass": "candidate_pass",
    "batch_overlap": "batch_tasks_dropped",
}


def of_turn(turn: Document) -> Claim:
    """The `decision` of a turn.json."""
    paths = {
        **_OUTCOME,
        **_same_names("sample_size", "batch_overlap", "batch_tasks", *THRESHOLDS),
        **_same_names(*FIGURES, under="evaluated."),
    }
    return Claim(turn.part("decision"), paths)


def of_reveal(reveal: Document) -> Claim:
    """A reveal. Of its own `checks`, only z_published is read, as one more claim to test."""
    paths = {
        "commitment": "commitment_published",
        "decision": "revealed_after",
        "z": "checks.z_published",
        **_same_names("head", "candidate"),
        **_same_names(*THRESHOLDS, under="decision_params."),
    }
    return Claim(reveal, paths)


def of_gate_index(row: Document) -> Claim:
    """A row of /gate/index.json."""
    paths = {
        **_OUTCOME,
        **_INDEX_FIGURES,
        **_same_names("heldout_round"),
        "z": "paired_z",
        "n": "paired_tasks",
        "set_size": "sample_size",
    }
    return Claim(row, paths)


def of_ledger(row: Document) -> Claim:
    """An entry of /gate.json."""
    paths = {
        **_OUTCOME,
        **_INDEX_FIGURES,
        **_same_names("z", "n"),
        **_same_names(*THRESHOLDS, under="thresholds."),
    }
    return Claim(row, paths)


def of_round(round_file: Document) -> Claim:
    """What a round's file says of all its turns."""
    return Claim(round_file, _same_names("head", "commitment", "set_size"))


def of_round_turn(row: Document) -> Claim:
    """One turn in a round's file. A row without `evaluated` has z and the gain at its top."""
    paths = {
        **_same_names("candidate", "decision", "reasons"),
        **_same_names(*FIGURES, under="evaluated."),
    }
    if row.get("evaluated") is None:
        paths |= _same_names("z", "gain")
    return Claim(row, paths)


def of_k1(row: Document) -> Claim:
    """A row of /k1.json. Its verdict is left out, since an operator can replace that."""
    paths = {
        **_same_names("head", "candidate", "z", "n", "h_pass", "c_pass"),
        "c_cap_rate": "cap",
    }
    return Claim(row, paths)


def of_turns_index(row: Document) -> Claim:
    """A row of /k1/turns/index.json."""
    return Claim(row, _same_names("candidate", "decision"))
