"""A round's result in plain words, and as data."""

from typing import Any

from replay.explain import how_often
from replay.explain.figures import whole
from replay.findings import Attempt
from replay.paired import chance_above
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.gate.judging import Judged, Judging, score
from replay.publishers.affine_lora.record import Entry, Round
from replay.publishers.miner import NamedMiner
from replay.wording import brief, count, join_truncated, sentence


class Miner(NamedMiner):
    """Whose entry the user wants first."""

    def made(self, entry: Entry) -> bool:
        return self.matches(entry.row.hint("uid"), entry.row.hint("hotkey"))


class Story:
    """`judging` is None where the params are unknown, or no model was run."""

    def __init__(self, record: Round, judging: Judging | None, miner: Miner, next_round: Round | None) -> None:
        self._record = record
        self._judging = judging
        self._miner = miner
        self._next_round = next_round
        entries = judging.entries if judging else [self._scored_only(entry) for entry in record.known_entries]
        self._entries = sorted(entries, key=lambda each: (not miner.made(each.entry), each.status != "winner"))

    def _scored_only(self, entry: Entry) -> Judged:
        return Judged(entry, Attempt(lambda: score(self._record, entry)).or_none())

    @property
    def own_entries(self) -> list[Judged]:
        """The named miner's."""
        return [each for each in self._entries if self._miner.made(each.entry)]

    def lines(self) -> list[str]:
        """The named miner's entry, the round's result, the other entries, and what chance alone would do."""
        own = self.own_entries
        lines = [line for each in own for line in self._lines(each)]
        if self._miner.is_named and not own:
            names = join_truncated((each.entry.name for each in self._entries), 8)
            lines.append(f"{self._miner} has no entry in this round. It has {names or 'none'}.")
            lines[-1] += " Name no round to find their newest."
            if skipped := whole(self._record.hint("skipped")):
                lines[-1] += f" The publisher skipped {skipped:,} in the queue, and does not say whom or why."
        was_run = Attempt(lambda: self._record.was_run).or_none()
        if was_run is False:
            note = self._record.hint("note")
            return [
                *lines,
                "No model was run, so nobody won." + (f" The publisher notes: {brief(note, 120)}" if note else ""),
            ]
        if self._judging and not self._judging.winner and not self._judging.unread:
            lines.append("Nobody won.")
        lines += [line for each in self._entries if each not in own for line in self._lines(each)]
        if (chance := self.chance) is not None and self._judging:
            field, often = count(self._contenders, "entry"), how_often(chance)
            bar = self._judging.params.crown_bar
            lines.append(f"If {field} did no better than the head, a bar of {bar:g} would crown one {often}, at most.")
        return lines

    @property
    def _contenders(self) -> int:
        return sum(each.scores is not None for each in self._entries)

    @property
    def chance(self) -> float | None:
        """If the entries' scores were independent. They share the head's replies, which only lowers it."""
        bar = Attempt(lambda: self._judging.params.crown_bar if self._judging else None).or_none()
        if bar is None or not self._contenders:
            return None
        return 1 - (1 - chance_above(bar)) ** self._contenders

    def _lines(self, judged: Judged) -> list[str]:
        """The published winner's line is followed by what the next round says of it."""
        lines = [self._line(judged)]
        retest = self._next_round.part("confirmation") if self._next_round else None
        is_settled = retest and retest.hint("confirmed") is not None
        is_retested = retest and is_settled and retest.hint("pending_round_id") == self._record.id
        if self._next_round and retest and is_retested and judged.entry.row.hint("status") == "winner":
            result = "passed its retest" if retest.hint("confirmed") else "failed its retest, and so earns nothing"
            if retest.hint("n_tasks") == 0:
                result = "was left unconfirmed, with no retest"
            lines.append(f"The manifest's row for {self._next_round.id} says that {judged.entry.name} {result}.")
        elif self._next_round is None and self._miner.made(judged.entry) and judged.status == "winner":
            following = ids.round_id(self._record.number + 1)
            lines.append(f"Any retest of it is in {following}, which the manifest does not list as closed.")
        return lines

    def _line(self, judged: Judged) -> str:
        figures = ""
        if judged.scores:
            gate = judged.scores.gate
            figures = f" ({100 * gate.delta:+.1f} points against the head, z = {gate.z:.2f})"
        verb = {"winner": "won", "lost": "lost", None: "is published as"}.get(judged.status, "was left out")
        if judged.status is None:
            return sentence(f"{judged.entry.name} {verb} {brief(judged.entry.row.hint('status', 'unjudged'))}{figures}")
        stated = judged.entry.row.hint("status")
        if stated != judged.status:
            verb = f"should have {verb.replace('was ', 'been ')}"
        return sentence(f"{judged.entry.name} {verb}{figures}: {self._why(judged)}")

    def _why(self, judged: Judged) -> str:
        if judged.status is None or self._judging is None:
            return ""
        winner = self._judging.winner
        if judged is winner and judged.scores:
            bar = self._judging.params.crown_bar
            clears = f", and its z clears the bar of {bar:g}" if judged.scores.gate.z > bar else ""
            field = "the entries that could be judged" if self._judging.unread else "the eligible entries"
            return f"it has the highest gain of {field}, on {judged.scores.gate.n:,} tasks{clears}"
        checker = "nobody else" if judged.status == "duplicate" else "only its miner"
        vetoes = [f"{veto}, which {checker} can check" for veto in judged.vetoes]
        if grounds := [*vetoes, *map(str, judged.objections)]:
            return "; ".join(grounds)
        if winner and winner.delta > judged.delta:
            return (
                f"it was eligible, but {winner.entry.name} gained {100 * (winner.delta - judged.delta):.1f} points more"
            )
        return "it was eligible, but tied with an entry ahead of it in the queue"

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for judged in self._entries:
            row, scores = judged.entry.row, judged.scores
            figures: dict[str, Any] = dict.fromkeys(("delta", "se", "z", "tasks", "cap_rate", "anchor_z"))
            if scores:
                figures = {"delta": scores.gate.delta, "se": scores.gate.se, "z": scores.gate.z, "tasks": scores.gate.n}
                figures |= {
                    "cap_rate": float(scores.cap_rate),
                    "anchor_z": scores.anchors.z if scores.anchors else None,
                }
            identity = {key: row.hint(key) for key in ("uid", "hotkey", "queue_pos")}
            statuses = {"status": judged.status, "published_status": row.hint("status")}
            rescored = bool(scores and scores.outcomes)
            rows.append(identity | statuses | figures | {"rescored": rescored, "why": self._why(judged)})
        return rows

    def section(self) -> dict[str, Any]:
        """The report's `gate`. Where we cannot judge, the winner is the published one."""
        judging = self._judging
        is_ours = judging is not None and not judging.unread
        if judging and is_ours:
            winner = judging.winner
        else:
            winner = next((each for each in self._entries if each.entry.row.hint("status") == "winner"), None)
        vetoed = judging.deciding_veto if judging else None
        return {
            "decision": judging.outcome if judging and is_ours else self._record.hint("outcome"),
            "published_decision": self._record.hint("outcome"),
            "z": winner.scores.gate.z if winner and winner.scores else None,
            "winner_uid": winner.entry.row.hint("uid") if winner else None,
            "bar": Attempt(lambda: judging.params.crown_bar if judging else None).or_none(),
            "chance_of_a_crown": self.chance,
            "vetoed_uid": vetoed.entry.row.hint("uid") if vetoed else None,
            "entries": self.rows(),
        }
