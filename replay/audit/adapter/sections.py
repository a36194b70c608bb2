"""A replayed training as sections of the report. docs/reports.md lists their keys."""

import math
from typing import Any

from replay.audit.adaptation import AdapterClaims
from replay.audit.adapter.agreement import Agreement, room_left
from replay.audit.adapter.retraining import Retraining
from replay.engine.machine import describe


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def training_sections(run: Retraining, claims: AdapterClaims | None, agreement: Agreement | None) -> dict[str, Any]:
    histories = {each.precision: each.history(each.reached) for each in run.replays if each.reached}
    if run.first.precision not in histories:
        return {}
    first = histories[run.first.precision]
    training: dict[str, Any] = {
        "updates": run.plan.updates,
        "replayed": len(first),
        "stage_starts": run.plan.stage_starts[:-1],
        "reading": run.schedule.reading,
        "replays": [
            {"precision": precision, "losses": list(each.losses), "gradient_norms": list(each.gradient_norms)}
            for precision, each in histories.items()
        ],
        "published": {
            "losses": list(claims.losses) if claims else [],
            "gradient_norms": list(claims.gradient_norms) if claims else [],
        },
        **dict.fromkeys(("cosine", "distance", "noise", "size", "room", "nearer")),
        "modules": {},
        "edited": [],
    }
    sections: dict[str, Any] = {
        "training": training,
        "replay": {"objective_loss": first.losses[0], "preclip_gradient_norm": first.gradient_norms[0]},
        "environment": describe(run.first.engine.settings),
    }
    if agreement:
        training |= _agreement_figures(agreement)
        sections["weights"] = {"moved": None, "differing": None, "update_cosine": training["cosine"]}
        sections["suspects"] = [
            {"row": run.schedule.row_numbers[each.row], "weight": each.weight, "origin": each.row.origin}
            for each in agreement.suspects
        ]
    return sections


def _agreement_figures(agreement: Agreement) -> dict[str, Any]:
    whole, noise = agreement.found.whole, agreement.noise
    modules = {
        name: {
            "cosine": gap.cosine,
            "distance": _finite(gap.distance),
            "worst_row": _finite(float(gap.row_errors_O.max())),
            "noise": _finite(noise.modules[name].distance) if noise else None,
            "worst_row_noise": _finite(float(noise.modules[name].row_errors_O.max())) if noise else None,
        }
        for name, gap in agreement.found.modules.items()
    }
    return {
        "cosine": whole.cosine,
        "distance": _finite(whole.distance),
        "noise": _finite(noise.whole.distance) if noise else None,
        "size": _finite(whole.size),
        "room": _finite(room_left(agreement)),
        "nearer": agreement.nearer.precision,
        "modules": modules,
        "edited": agreement.edited,
    }
