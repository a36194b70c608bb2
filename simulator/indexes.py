"""The files that a site rewrites after each turn."""

import json
from pathlib import Path

import base58

from simulator.gates import Gate
from simulator.wire import Json, hashed, write


def seat(uid: int) -> Json:
    hotkey = base58.b58encode(b"*" + bytes.fromhex(hashed(f"miner {uid}")) + b"\0\0").decode()
    return {"uid": uid, "hotkey": hotkey, "reg_block": 5000 + uid, "queue_rule": "hotkey-once", "queue_position": 0}


def write_indexes(site: Path, history: list[tuple[Json, Gate]]) -> None:
    turns, entries, ledger, queue, rounds = [], [], [], [], []
    for turn, gate in history:
        epoch, decision, stated = turn["epoch"], gate.decision, gate.decision["evaluated"]
        who = {"epoch": epoch} | {
            key: decision[key] for key in ("head", "candidate", "commitment", "decision", "reasons")
        }
        turns.append(
            {"epoch": epoch, "uid": turn["turn"]["uid"], "decision": who["decision"], "candidate": who["candidate"]}
        )
        who["candidate_cap_rate"] = stated["c_cap_rate"]
        entries.append(who | {"paired_z": stated["z"], "sample_size": gate.set_size, "heldout_round": gate.round_id})
        thresholds = {key: decision[key] for key in ("z_min", "z_inclusive", "cap_max", "min_tasks")}
        verdict = "promoted" if turn["promoted"] else "rejected"
        ledger.append(who | {"z": stated["z"], "n": stated["n"], "thresholds": thresholds, "verdict": verdict})
        queue.append(
            seat(turn["turn"]["uid"])
            | {"epoch_index": epoch, "status": "turn", "head": who["head"], "candidate": who["candidate"]}
            | {"verdict": who["decision"], "z": stated["z"], "n": stated["n"], "cap": stated["c_cap_rate"]}
            | {key: stated.get(key) for key in ("h_pass", "c_pass")}
        )
        if gate.round_id:
            rounds.append({"round_id": gate.round_id, "head": who["head"], "commitment": who["commitment"], "turns": 1})
            rounds[-1] |= {"opened_epoch": epoch, "closed": {"closing_epoch": epoch}}
    payees = [
        {"uid": row["uid"], "hotkey": row["hotkey"], "green_epoch": row["epoch_index"], "still_registered": True}
        for row in reversed(queue)
        if row["verdict"] == "green"
    ][:10]
    shares = [[hashed(f"miner {payee['uid']}"), 1 / len(payees)] for payee in payees]
    served = [{key: row[key] for key in ("uid", "hotkey", "reg_block", "epoch_index")} for row in queue]
    k1 = {
        "turns": queue,
        "payees": payees,
        "score_sha256": hashed(json.dumps({"m": shares})),
        "queue": {"served": served},
    }
    write(site / "k1.json", k1 | {"version": "sn120-k1-public-v1"})
    write(site / "k1/turns/index.json", {"turns": turns})
    write(site / "gate/index.json", {"entries": entries})
    write(
        site / "gate.json",
        {"version": "sn120-promotion-gate-ledger-v1", "entries": ledger, "counts": {"total": len(ledger)}},
    )
    if rounds:
        write(site / "gate/heldout/index.json", {"rounds": rounds})
