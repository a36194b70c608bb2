"""A month in the life of a site, over loopback, with one `replay watch --once` a day."""

import shutil
import time

import pytest

from simulator import lies
from simulator.publisher import LIVELY, start
from simulator.rounds.histories import PLAIN
from simulator.rounds.lies import LIES
from simulator.rounds.plans import Plan, entrants
from simulator.rounds.run import Run
from simulator.wire import write
from tests.helpers import edit, load, lora_round_file, turn_file
from tests.watching import ATOM, Watch

DAY_SECONDS = 24 * 3600


class Month:
    """The site's files, its server and the calendar. Turns and rounds are published into the same folder."""

    def __init__(self, tmp_path, cli, serve, monkeypatch):
        self.turns = start(tmp_path, "llama")
        self.site = self.turns.site
        self.server = serve(self.site)
        self.watch = Watch(cli, tmp_path, self.server.url)
        self.rounds = None
        self.days = 0
        self._trainer = self.turns.trainer(LIVELY, sizes=(4,))
        self._late = {}
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + self.days * DAY_SECONDS)

    def day(self, code=0, *kinds):
        self.days += 1
        return self.watch.expect(code, *kinds)

    def turn(self, epoch, *, late=False, **how):
        self.turns.publish(epoch, self._trainer, **how)
        if late:
            self._late[epoch] = self.reveal(epoch).read_bytes()
            self.reveal(epoch).unlink()

    def reveal(self, epoch):
        return self.site / f"gate/reveal/{epoch}.json"

    def publish_reveal(self, epoch):
        self.reveal(epoch).write_bytes(self._late.pop(epoch))
        listed = [{"epoch": int(path.stem)} for path in self.site.glob("gate/reveal/[0-9]*.json")]
        write(self.site / "gate/reveal/index.json", {"reveals": listed})

    def change_protocol(self):
        self.rounds = Run(self.site.parent, checkpoint_every=3)


@pytest.fixture
def month(tmp_path, cli, serve, monkeypatch):
    return Month(tmp_path, cli, serve, monkeypatch)


def make_red(reveal):
    """The candidate and the head trade grades, so that a GREEN's gain becomes a loss."""
    data = load(reveal)
    head, candidate = data["head_per_task"], data["candidate_per_task"]
    edit(reveal, "head_per_task", head | candidate)
    edit(reveal, "candidate_per_task", {task: head[task] for task in candidate})
    edit(reveal, "revealed_after", lambda text: text.replace("green", "red"))
    edit(reveal, "checks.z_published", lambda z: -z)


def test_an_eventful_month_announces_each_event_once(month):
    watch = month.watch
    month.turn(1)
    month.turn(2, green=False)
    assert month.day().audited == {"steps/turn-1": "passed", "steps/turn-2": "passed"}
    assert month.day().audited == {}
    month.turn(3)
    assert month.day().audited == {"steps/turn-3": "passed"}

    # A GREEN's reveal is late, and when it comes it gives RED. Newer turns have come meanwhile.
    month.turn(4, late=True)
    assert month.day().counts == {"turns": {"passed": 3, "awaited": 1}}
    for epoch in (5, 6, 7):
        month.turn(epoch, green=epoch == 6)
    assert month.day().counts == {"turns": {"passed": 6, "awaited": 1}}
    month.publish_reveal(4)
    make_red(month.reveal(4))
    (late,) = month.day(1, "mismatch").announced
    assert "published as GREEN, but its own grades give RED" in late["title"]
    assert late["subjects"] == ["steps/turn-4"]
    assert any(detail.startswith("gate.decision") for detail in late["details"])
    # The ledger fails for the same cause, which is not announced twice.
    assert load(watch.out / "history/turn-ledger.json")["verdict"] == "mismatch"
    month.day(1)
    month.turn(8)
    month.day(1)
    assert watch.acknowledge(late["number"]).code == 0
    month.day()

    edit(turn_file(month.site, 1), "decision.decided_at", 5)
    (edited,) = month.day(3, "edit").announced
    assert "decision.decided_at went from" in edited["details"][0]
    month.day()

    turn_file(month.site, 3).unlink()
    (deleted,) = month.day(3, "deletion").announced
    assert deleted["subjects"] == ["steps/turn-3"]
    month.day()

    month.turn(9, lie=lies.planted("down_proj"))
    (lie,) = month.day(1, "mismatch").announced
    assert "down_proj" in lie["details"][0]
    month.day(1)

    # An outage does not hide the open mismatch, and the turn that it did hide is audited afterwards.
    month.server.fault = lambda request: request.reply(503)
    month.turn(10)
    month.day(1, "outage")
    watch.acknowledge()
    month.day(2)
    month.day(2)
    month.server.fault = lambda request: False
    assert month.day().audited["steps/turn-10"] == "passed"
    month.day()

    month.change_protocol()
    month.day(0, "protocol-change")
    month.rounds.publish(PLAIN[0])
    assert month.day().audited["steps/round-r000001"] == "passed"
    month.rounds.publish(PLAIN[1])
    month.day()
    month.rounds.publish(Plan(entrants("runner_up", "wins"), lie=LIES["wrong-winner"]))
    (crowned,) = month.day(1, "mismatch").announced
    assert "UID 130 was crowned, but its own outcomes make UID 131 the winner" in crowned["title"]
    assert crowned["subjects"] == ["steps/round-r000003"]
    month.rounds.publish(Plan(entrants("weak")))
    month.day(1)
    watch.acknowledge()
    lora_round_file(month.site, 1).unlink()
    month.day(3, "deletion")

    manifest = (month.site / "mining.json").read_bytes()
    edit(month.site / "mining.json", "schema", "sn120-v3-public-1")
    month.day(2, "unknown-protocol")
    month.day(2)
    (month.site / "mining.json").write_bytes(manifest)
    month.day()
    last = month.day()

    assert month.days == 30
    assert last.counts == {"turns": {"passed": 8, "mismatch": 2}, "rounds": {"passed": 3, "mismatch": 1}}
    sent = watch.received()
    assert [each["number"] for each in sent] == list(range(1, 10))
    assert [entry.findtext(f"{ATOM}id") for entry in watch.feed()] == [each["id"] for each in sent]
    assert len({each["id"] for each in sent}) == len(sent)


def test_an_honest_month_raises_nothing(month):
    """With all that an honest site does: late and withheld files, links signed anew, and rounds written again."""
    month.turn(1)
    month.day()
    month.turn(2, green=False)
    month.reveal(2).unlink()
    month.day()
    month.turn(3, late=True)
    month.day()
    month.day()
    month.publish_reveal(3)
    assert month.day().audited["steps/turn-3"] == "passed"
    month.turns.leave_undecided(4)
    month.day()
    month.turn(5, era="C", green=False, judging="failed closed")
    month.day()
    month.turn(6, era="D", free_file=True, green=False)
    assert month.day().audited["steps/turn-6"] == "withheld"

    # Only the present head is on offer, so one that came and went between two visits was never obtainable.
    month.turn(7, era="D", free_file=True)
    missed = month.turns.head
    month.turn(8, era="D", free_file=True)
    shutil.rmtree(month.turns.folder(missed))
    assert month.day().counts["turns"]["unobtainable"] == 2
    month.turns.sign_links(missed, query="?X-Amz-Signature=new")
    edit(turn_file(month.site, 1), "epoch", 1)
    month.day()
    month.day()

    month.change_protocol()
    month.day(0, "protocol-change")
    for plan in PLAIN[:5]:
        month.rounds.open_round(plan)
        month.day()
        month.rounds.publish(plan)
        month.day()
    edit(lora_round_file(month.site, 5), "wall_s", 1234.5)
    assert "Written again" in month.day().report["summary"][-1]
    month.rounds.renew_links()
    assert month.day().audited == {}
    month.rounds.revert("r000003")
    month.day()
    month.rounds.change_params(z_crown=1.4)
    month.rounds.publish(PLAIN[5])
    month.day()
    for expired in (*month.site.glob("public/irt/*"), *month.site.glob("public/pool/rotation/*")):
        expired.unlink()
    month.rounds.renew_links()
    for _ in range(3):
        month.day()
    last = month.day()

    assert month.days == 30
    assert last.counts["turns"] == {"passed": 4, "withheld": 1, "unobtainable": 2}
    assert sum(last.counts["rounds"].values()) == 6
    assert [each["kind"] for each in month.watch.received()] == ["protocol-change"]
