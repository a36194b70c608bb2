"""What the audit makes of one published trial."""

import json
import os
import time
from pathlib import Path

import replay
from benchmarks.adapters.publishing import NOTES_FILE
from replay.trust import Check
from simulator.wire import Json

TRAINING_CHECK = "replay.training"


def _outcome(check: Check | None) -> str:
    if check is not None and check.status == "fail":
        return "mismatch"
    if check is not None and check.undecided:
        return "inconclusive"
    if check is None or check.status == "skipped":
        return "skipped"
    return "consistent"


def _worst_row_over_noise(modules: Json) -> float | None:
    errors = [module["worst_row"] or 0.0 for module in modules.values()]
    noise = max((module["worst_row_noise"] or 0.0 for module in modules.values()), default=0.0)
    return max(errors) / noise if noise else None


def audited(folder: Path) -> Json:
    """The trial's notes and the audit's findings. The trials of a case share one store, beside their folders."""
    os.environ["REPLAY_CACHE"] = str(folder.parent / "store")
    began = time.process_time()
    report = replay.audit_round(1, folder / "site", threads=1)
    training = report.sections.get("training") or {}
    failed = [check.id for check in report.checks if check.status == "fail"]
    return json.loads((folder / NOTES_FILE).read_bytes()) | {
        "verdict": report.verdict.value,
        "outcome": _outcome(next((check for check in report.checks if check.id == TRAINING_CHECK), None)),
        "failed_proofs": [check_id for check_id in failed if check_id.startswith("adapter.")],
        "flags": [f"{check.id}: {check.detail}" for check in report.checks if check.id in failed or check.undecided],
        "cosine": training.get("cosine"),
        "distance": training.get("distance"),
        "noise": training.get("noise"),
        "worst_row": _worst_row_over_noise(training.get("modules") or {}),
        "suspects": [suspect["row"] for suspect in report.sections.get("suspects") or []],
        "edited": training.get("edited") or [],
        "seconds": time.process_time() - began,
    }
