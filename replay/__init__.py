"""Deterministic replay and audit of GRPO training steps, published or your own.

The names below are the whole public API. Every other module may change between releases.
"""

from replay.api import audit_round, audit_step, audit_turn, record_trl, verify_gate
from replay.errors import ReplayError
from replay.report import Report
from replay.trust import Check, Verdict
from replay.version import __version__

__all__ = [
    "Check",
    "ReplayError",
    "Report",
    "Verdict",
    "__version__",
    "audit_round",
    "audit_step",
    "audit_turn",
    "record_trl",
    "verify_gate",
]
