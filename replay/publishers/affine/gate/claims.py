"""A claim is what one file says of one decision.

Several files repeat a decision, each under its own keys. A claim maps one set of names onto a
file's keys, so that all can be compared.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from replay.document import Document
from replay.findings import Findings
from replay.publishers.affine import real_run
from replay.publishers.affine.publisher import GATE_INDEX, K1, LEDGER, TURNS
from replay.trust import Basis, basis_of_difference
from replay.wording import brief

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

OUTCOMES = ("decision", "commitment", "head", "candidate", "uid", "hotkey")
"""The values on which a summary can accuse."""
VERDICTS = ("green", "red")

_UNDECIDED = ("pending", "no_decision", "timeout-promote", "blocked")
"""What the summaries say of an epoch that the gate has not judged."""
_FILLED_IN = {"z_min": -1.0, "cap_max": 0.2, "min_tasks": 200}
"""What the ledger's writer puts where a decision carries no thresholds."""
_OVERRIDE_KEYS = ("signed_verdict", "regate", "rejudge")
_NOT_JUDGED_MARKS = ("heldout fail-closed:", "(not judged, no promotion)")
_VERDICT_IN_REVEAL = re.compile(r"DECISION\.json \((green|red)\b")
"""A reveal has no key for its verdict, which stands only in the text of `revealed_after`."""


@dataclass(frozen=True, eq=False)
class Claim:
    """One file, or one row of it, read by our names."""

    document: Document
    paths: Mapping[str, str]
    """From our name to the path in the document."""
    is_entry: bool = False
    """Of the ledger, the only file that keeps both runs of an epoch that was run twice."""
    lags: bool = False
    """The row shows its epoch as not decided, so it may be older than the rest, or of a later run."""

    def get(self, name: str) -> Any:
        """The stated value, or None. An empty string, a malformed value and an unknown verdict state nothing."""
        if name not in self.paths:
            return None
        value = self.document.hint(self.paths[name])
        if name == "decision":
            return self._verdict(value)
        return None if value == "" else value

    def _verdict(self, word: str | None) -> str | None:
        if word and self.paths["decision"] == "revealed_after":
            match = _VERDICT_IN_REVEAL.match(word)
            return match[1] if match else None
        return word if word in VERDICTS else None

    def basis(self, name: str) -> Basis:
        """What a finding rests on if this file's value is not what it should be."""
        is_outcome = name in OUTCOMES
        return basis_of_difference(in_summary=self.document.is_summary, is_outcome=is_outcome, is_stale=self.is_stale)

    @property
    def is_stale(self) -> bool:
        return self.lags or self.document.is_stale

    def note_unread(self, found: Findings) -> None:
        """Note each value that `get` passed over although the file states it."""
        document = self.document
        found.note(Basis.UNREAD, *document.faults_at(*self.paths.values()))
        word = document.hint(self.paths["decision"]) if "decision" in self.paths else None
        if word and word not in _UNDECIDED and self.get("decision") is None:
            basis = Basis.SUMMARY if document.is_summary else Basis.UNREAD
            found.note(basis, f"{self.where('decision')} is {brief(word)!r}, which names no verdict that we know")

    def where(self, name: str) -> str:
        """The file and path of a value, for a message."""
        return self.document.where(self.paths[name])

    @property
    def was_not_judged(self) -> bool:
        """RED by a timeout or a closed round, whatever the grades."""
        reasons = self.get("reasons") or ()
        return any(mark in reason for reason in reasons for mark in _NOT_JUDGED_MARKS)

    def without(self, *names: str) -> "Claim":
        """The claim as if its file did not state these."""
        return replace(self, paths={name: path for name, path in self.paths.items() if name not in names})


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
    """An entry of /gate.json, without thresholds that its writer only filled in."""
    paths = {
        **_OUTCOME,
        **_INDEX_FIGURES,
        **_same_names("z", "n"),
        **_same_names(*THRESHOLDS, under="thresholds."),
    }
    claim = Claim(row, paths, is_entry=True)
    stated = {name: claim.get(name) for name in _FILLED_IN if claim.get(name) is not None}
    if stated and stated.items() <= _FILLED_IN.items() and row["epoch"] >= real_run.ROUNDS_FROM_EPOCH:
        return claim.without(*THRESHOLDS)
    return claim


def of_round(round_file: Document) -> Claim:
    """What a round's file says of all its turns."""
    return Claim(round_file, _same_names("head", "commitment", "set_size"))


def of_round_turn(row: Document) -> Claim:
    """One turn in a round's file. A row without `evaluated` has z and the gain at its top."""
    paths = {
        **_same_names("candidate", "decision", "reasons"),
        **_same_names(*FIGURES, under="evaluated."),
    }
    if not row.has("evaluated"):
        paths |= _same_names("z", "gain")
    return Claim(row, paths)


def is_overridden(row: Document) -> bool:
    """Whether a row of /k1.json shows that the operator replaced the gate's verdict, for pay."""
    return any(row.hint(key) for key in _OVERRIDE_KEYS)


def of_k1(row: Document) -> Claim:
    """A row of /k1.json. It shows an epoch that was never judged as `red`, with a `chart_status` that says why."""
    paths = {
        **_same_names("head", "candidate", "uid", "hotkey", "z", "n", "h_pass", "c_pass"),
        "decision": "verdict",
        "c_cap_rate": "cap",
    }
    claim = Claim(row, paths, lags=row.hint("verdict") == "red" and row.has("chart_status"))
    return claim.without("decision") if is_overridden(row) else claim


def of_turns_index(row: Document) -> Claim:
    """A row of /k1/turns/index.json."""
    return Claim(row, _same_names("candidate", "decision", "uid"))


CLAIM_OF_ROW = {LEDGER: of_ledger, GATE_INDEX: of_gate_index, TURNS: of_turns_index, K1: of_k1}
"""The summaries that repeat a decision, in order of precedence."""
