"""Who has won, who was confirmed and who is paid."""

from dataclasses import dataclass

from simulator.rounds.ids import GENESIS_TIME, hotkey_of
from simulator.wire import Json

IMPORTED_KINGS = ((17, "v1-e880", 1.75), (23, "v1-e881", 2.5))


@dataclass
class Win:
    """`king` is its row in `kings`, should it earn. A `tested` win waits for a confirmation, or has had one."""

    king: Json
    delta: float
    tested: bool
    earns: bool
    confirmation: Json | None = None
    confirmed_in: str | None = None

    def confirmation_row(self) -> Json:
        result = self.confirmation or {}
        decided = bool(result.get("n_tasks"))
        status = "pending"
        if result:
            status = result["payout_status"] if decided else "no_decision"
        row = {key: self.king[key] for key in ("round_id", "uid", "hotkey", "z")} | {
            "delta": self.delta,
            "status": status,
            "paid": result.get("paid", False),
            "confirmation_round_id": self.confirmed_in,
            "confirmed": result.get("confirmed"),
            "confirmation_z": result["z"] if decided else None,
            "confirmation_delta": result["delta"] if decided else None,
        }
        return row | {"merged": result["merged"]} if "merged" in result else row


def _promoted(kings: list[Json], king: Json, window: int) -> list[Json]:
    return [king, *(other for other in kings if other["uid"] != king["uid"])][:window]


class Ledger:
    def __init__(self) -> None:
        self.wins: dict[str, Win] = {}
        for index, (uid, round_id, z) in enumerate(IMPORTED_KINGS):
            king = {
                "uid": uid,
                "hotkey": hotkey_of(uid),
                "round_id": round_id,
                "head_version_id": "",
                "applied_at": GENESIS_TIME - 1000 + index,
                "z": z,
            }
            self.wins[round_id] = Win(king, 0.0, tested=False, earns=True)

    def kings(self, params: Json) -> list[Json]:
        kings: list[Json] = []
        for win in self.wins.values():
            if win.earns:
                kings = _promoted(kings, win.king, params["kings_window"])
        return kings

    def paid_kings(self, params: Json, rounds: list[Json]) -> list[Json]:
        """A king joins at the round that it won, and each null round since pruning began drops the oldest."""
        prune_from = params.get("null_prune_from_round", "")
        events = [(round_id, "applied") for _, round_id, _ in IMPORTED_KINGS]
        events += [(record["round_id"], record["outcome"]) for record in rounds]
        paid: list[Json] = []
        for round_id, outcome in events:
            if round_id in self.wins and self.wins[round_id].earns:
                paid = _promoted(paid, self.wins[round_id].king, params["kings_window"])
            if outcome == "null" and prune_from and round_id >= prune_from and len(paid) > 1:
                paid.pop()
        return [{"uid": king["uid"], "round_id": king["round_id"]} for king in paid]

    def confirmations(self) -> Json:
        rows = [win.confirmation_row() for win in reversed(self.wins.values()) if win.tested]
        statuses = [row["status"] for row in rows]
        decided = statuses.count("paid") + statuses.count("unpaid")
        total = {status: statuses.count(status) for status in ("paid", "pending", "no_decision")}
        return {
            "rows": rows,
            "total": total | {"n": decided, "rate": total["paid"] / decided if decided else None},
            "first_round_id": rows[-1]["round_id"] if rows else None,
            "last_round_id": rows[0]["round_id"] if rows else None,
        }
