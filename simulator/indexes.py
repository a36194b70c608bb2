"""The files that a site rewrites after each turn, with the ways in which the real ones disagree with its records."""

import json
from dataclasses import dataclass
from pathlib import Path

import base58

from simulator.gates import Gate
from simulator.wire import Json, hashed, write

MAX_PAYEES = 10
FILLED_IN = {"z_min": -1.0, "z_inclusive": False, "cap_max": 0.2, "min_tasks": 200}
"""What the ledger's writer puts where a decision carries no thresholds."""


@dataclass
class Epoch:
    """One run of an epoch, as the writers of the indexes know it."""

    number: int
    uid: int
    head: str
    gate: Gate | None
    """None if it was never judged."""
    promoted: bool = False
    superseded: bool = False


def miner_key(uid: int) -> str:
    return hashed(f"miner {uid}")


def seat(uid: int) -> Json:
    hotkey = base58.b58encode(b"*" + bytes.fromhex(miner_key(uid)) + b"\0\0").decode()
    return {"uid": uid, "hotkey": hotkey, "reg_block": 5000 + uid, "queue_rule": "hotkey-once", "queue_position": 0}


def _outcome(epoch: Epoch, gate: Gate) -> Json:
    stated = {key: gate.decision[key] for key in ("head", "candidate", "commitment", "decision", "reasons")}
    return stated | {"epoch": epoch.number, "candidate_cap_rate": gate.decision["evaluated"].get("c_cap_rate")}


def _ledger_entry(epoch: Epoch, gate: Gate) -> Json:
    decision = gate.decision
    evaluated = decision["evaluated"]
    thresholds = {key: default if decision[key] is None else decision[key] for key, default in FILLED_IN.items()}
    verdict = "promoted" if epoch.promoted else {"green": "not-promoted", "red": "rejected"}[decision["decision"]]
    entry = _outcome(epoch, gate) | {"z": evaluated.get("z"), "n": evaluated.get("n"), "thresholds": thresholds}
    entry |= {"verdict": verdict, "applied": None if verdict == "not-promoted" else decision["decision"]}
    return entry | {"superseded": True} if epoch.superseded else entry


def _gate_row(epoch: Epoch) -> Json:
    gate = epoch.gate
    if gate is None:
        return {"epoch": epoch.number, "head": epoch.head, "candidate": "", "decision": "no_decision"}
    figures = {"paired_z": gate.decision["evaluated"].get("z"), "sample_size": gate.set_size}
    return _outcome(epoch, gate) | figures | {"heldout_round": gate.round_id}


def _queue_row(epoch: Epoch) -> Json:
    row = seat(epoch.uid) | {"epoch_index": epoch.number, "status": "turn", "head": epoch.head}
    if epoch.gate is None:
        return row | {"candidate": "", "verdict": "red", "chart_status": "no_decision", "z": None}
    decision = epoch.gate.decision
    evaluated = decision["evaluated"]
    row |= {"candidate": decision["candidate"], "verdict": decision["decision"], "cap": evaluated.get("c_cap_rate")}
    return row | {key: evaluated.get(key) for key in ("z", "n", "h_pass", "c_pass")}


def _k1(epochs: list[Epoch]) -> Json:
    rows = [_queue_row(epoch) for epoch in epochs]
    greens = [row for row in reversed(rows) if row["verdict"] == "green"][:MAX_PAYEES]
    payees = [
        {"uid": row["uid"], "hotkey": row["hotkey"], "green_epoch": row["epoch_index"], "still_registered": True}
        for row in greens
    ]
    shares = [[miner_key(payee["uid"]), 1 / len(payees)] for payee in payees]
    served = [{key: row[key] for key in ("uid", "hotkey", "reg_block", "epoch_index")} for row in rows]
    return {
        "version": "sn120-k1-public-v1",
        "turns": rows,
        "payees": payees,
        "score_sha256": hashed(json.dumps({"m": shares})),
        "queue": {"served": served},
    }


def write_indexes(site: Path, history: list[Epoch]) -> None:
    """Only the ledger keeps the first run of an epoch that was run twice."""
    epochs = [epoch for epoch in history if not epoch.superseded]
    judged = [(epoch, epoch.gate) for epoch in epochs if epoch.gate]
    turns = [
        {"epoch": epoch.number, "uid": epoch.uid} | {key: gate.decision[key] for key in ("decision", "candidate")}
        for epoch, gate in judged
    ]
    ledger = [_ledger_entry(epoch, epoch.gate) for epoch in history if epoch.gate]
    rounds = [
        {"round_id": gate.round_id, "head": epoch.head, "commitment": gate.decision["commitment"], "turns": 1}
        | {"opened_epoch": epoch.number, "closed": {"closing_epoch": epoch.number}}
        for epoch, gate in judged
        if gate.round_id
    ]
    write(site / "k1.json", _k1(epochs))
    write(site / "k1/turns/index.json", {"turns": turns})
    write(site / "gate/index.json", {"entries": [_gate_row(epoch) for epoch in epochs]})
    counts = {"total": len(ledger)}
    write(site / "gate.json", {"version": "sn120-promotion-gate-ledger-v1", "entries": ledger, "counts": counts})
    if rounds:
        write(site / "gate/heldout/index.json", {"rounds": rounds})
