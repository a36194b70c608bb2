"""The site and the feed that a watch writes."""

import json
import shlex
import shutil
from xml.etree import ElementTree

import pytest

from replay.publishers.standing import StepStanding, standing_section
from replay.rendering.standing import standing_view
from replay.schema import validate
from tests.helpers import change, edit, fields, load, lora_round_file, plus, turn_file
from tests.watching import ATOM, Page, Watch

HOSTILE = (
    "<script>alert(1)</script><img src=x onerror=alert(2)>\"' ]]></summary><entry>&amp;&x; [bold]{{ 7 * 7 }}"
    "$(touch pwned) `touch pwned` \x1b[2J\x00\x0b\ud800\uffff\u202e\n"
)
OUR_TAGS = {
    *("html", "head", "meta", "title", "style", "link", "body", "nav", "a", "h1", "h2", "h3", "p", "div", "span"),
    *("ul", "li", "dl", "dt", "dd", "table", "thead", "tbody", "tr", "th", "td", "details", "summary", "pre", "code"),
    *("strong", "wbr", "svg", "g", "line", "rect", "circle", "text", "polyline", "tspan"),
}


@pytest.fixture
def both_protocols(site, rounds_site):
    shutil.copytree(rounds_site, site, dirs_exist_ok=True)
    return site


def pages_of(watch):
    return {path: Page(path.read_text()) for path in watch.out.rglob("*.html")}


def test_every_page_is_linked_needs_nothing_else_and_gives_a_command_that_reproduces_it(cli, both_protocols, tmp_path):
    watch = Watch(cli, tmp_path, both_protocols, "--depth", "documents")
    edit(turn_file(both_protocols, 1), "training.objective_loss", plus(0.5))
    watch.visit()
    lora_round_file(both_protocols, 2).unlink()
    watch.expect(1, "deletion")
    pages = pages_of(watch)
    targets = {(path.parent / link).resolve() for path, page in pages.items() for link in page.links}
    files = {path for path in watch.out.rglob("*") if path.is_file() and path.name not in ("watch.json", ".lock")}
    assert targets == files
    for path, page in pages.items():
        assert set(page.tags) <= OUR_TAGS
        assert both_protocols.as_uri() in page.text
        command = page.commands[0]
        if path.parent.name in ("steps", "history"):
            report = load(path.with_suffix(".json"))
            validate("report", report, path.name)
            assert (report["command"], report["audited_at"] in page.text) == (command, True)
            words = shlex.split(command)
            again = cli(*words[words[0] == "replay" :], "--json").report
            assert (again["verdict"], again["subject"]) == (report["verdict"], report["subject"]), command


def test_the_index_gives_the_state_the_score_the_pay_and_the_coverage(cli, rounds_run, rounds_site, tmp_path):
    watch = Watch(cli, tmp_path, rounds_site, "--depth", "documents")
    visited = watch.expect(0)
    text = watch.page("index").text
    rates = [record["null_pass_rate"] for record in rounds_run.rounds if record.get("null_pass_rate") is not None]
    assert text.startswith("consistent")
    assert visited.report["watch"]["visited_at"] in text
    assert f"{rates[0]:.1%} at first, and {rates[-1]:.1%} most recently" in text
    for king in load(rounds_site / "mining.json")["paid_kings"]:
        assert f"UID {king['uid']} ({king['round_id']})" in text
    covered, _, uncovered = text.partition("Covered")[2].partition("Not covered")
    assert "the winner follows from the outcomes" in covered
    assert "the new head is the old one plus that adapter" in uncovered
    assert watch.feed() == []


def test_the_pay_over_time_is_what_the_publisher_listed_after_each_round(cli, tmp_path):
    from simulator.rounds import histories

    listed = []
    run = histories.deferred(
        tmp_path,
        params={"null_prune_from_round": "r000001", "confirm_next_round": False, "merge_after_confirm": False},
        after_round=lambda run: listed.append({king["uid"] for king in load(run.site / "mining.json")["paid_kings"]}),
    )
    spells = cli("verify", "ledger", "--source", run.site, "--json").report["standing"]["pay_spells"]
    assert [{each["uid"] for each in spells if each["first"] <= at <= each["last"]} for at in range(5)] == listed
    assert len(listed[-1]) < len(listed[-2])


def test_the_ledger_of_turns_gives_the_score_and_the_pay(cli, site, tmp_path):
    ran = cli("verify", "ledger", "--source", site, "--json", "--html", tmp_path / "ledger.html")
    standing, k1 = ran.report["standing"], load(site / "k1.json")
    assert standing["head_scores"] == pytest.approx([row["h_pass"] for row in k1["turns"]], abs=1e-6)
    assert {each["uid"] for each in standing["pay_spells"]} == {payee["uid"] for payee in k1["payees"]}
    assert "Who is paid" in Page((tmp_path / "ledger.html").read_text()).text


def test_no_secret_of_the_source_reaches_the_folder(cli, rounds_run, rounds_site, serve, tmp_path):
    server = serve(rounds_site)
    server.fault = lambda request: request.name.startswith("/signed/") and request.reply(403)
    watch = Watch(cli, tmp_path, server.url.replace("//", "//me:hunter2@") + "?token=hunter2")
    assert watch.visit().counts["rounds"]["unobtainable"]
    for path in filter(lambda path: path.is_file(), watch.out.rglob("*")):
        assert "hunter2" not in path.read_text()
        assert rounds_run.link_token not in path.read_text()


def spoil(file, keep=()):
    """Put the hostile text after every string, and in a key of its own."""
    data = load(file)
    for path, value in list(fields(data)):
        if isinstance(value, str) and path[-1] not in keep:
            change(data, path, HOSTILE + value)
    file.write_text(json.dumps(data | {HOSTILE: HOSTILE}))


def assert_all_is_text(watch, cli, tmp_path):
    pages = pages_of(watch)
    for path, page in pages.items():
        assert set(page.tags) <= OUR_TAGS, path
        assert not any(name.startswith("on") for name in page.attributes), path
        assert all((path.parent / link).is_file() for link in page.links), path
        assert "pwned" not in "".join(page.commands), path
        assert all(char.isprintable() or char == "\n" for char in path.read_text()), path
    assert "<script>alert(1)</script>" in watch.page("index").text
    feed = ElementTree.parse(watch.out / "feed.xml").getroot()
    sent = watch.received()
    assert [entry.findtext(f"{ATOM}title") for entry in watch.feed()] == [each["title"] for each in sent]
    assert all(len(element) == 0 and element.get("type") == "text" for element in feed.iter(f"{ATOM}summary"))
    assert any("<script>alert(1)" in element.text for element in feed.iter(f"{ATOM}summary"))
    assert any("<script>alert(1)" in detail for each in sent for detail in each["details"])
    assert "\x1b" not in cli(*watch.arguments("--once", "--verbose")).out
    assert not list(tmp_path.rglob("pwned"))


FILES_OF_TURNS = ("k1/turns/*/turn.json", "gate/reveal/*.json", "gate/heldout/r*.json", "gate.json", "k1.json")
FILES_OF_ROUNDS = ("public/rounds/*/round.json", "public/rollouts/gate/*/meta.json", "public/head_chain.json")
NAMES = ("schema", "round_id", "head", "candidate", "head_version_id", "params_hash", "version_id", "decision")
"""With these left alone, an audit gets further, and quotes other fields."""


@pytest.mark.parametrize("keep", [(), NAMES], ids=["every field", "but for names"])
def test_hostile_text_stays_text(cli, both_protocols, tmp_path, monkeypatch, keep):
    monkeypatch.chdir(tmp_path)
    watch = Watch(cli, tmp_path, both_protocols, "--depth", "documents")
    watch.visit()
    for pattern in (*FILES_OF_TURNS, *FILES_OF_ROUNDS):
        for file in both_protocols.glob(pattern):
            spoil(file, keep)
    spoil(both_protocols / "mining.json", ("schema", *keep))
    assert "edit" in watch.visit().kinds
    edit(both_protocols / "mining.json", "schema", HOSTILE)
    assert "unknown-protocol" in watch.visit().kinds
    assert_all_is_text(watch, cli, tmp_path)


def test_a_figure_that_breaks_a_chart_does_not_hide_the_verdict(cli, site, tmp_path, monkeypatch):
    monkeypatch.setattr("replay.rendering.charts.gauge", lambda gate: gate and 1 / 0)
    edit(turn_file(site, 1), "training.objective_loss", plus(0.5))
    watch = Watch(cli, tmp_path, site, "--depth", "documents")
    watch.expect(1, "mismatch")
    for name in ("steps/turn-1", "findings/1"):
        assert "objective_loss" in watch.page(name).text
        assert "charts are left out" in watch.page(name).text


def test_the_newest_of_many_miners_are_drawn_on_their_own_stretch_of_the_run():
    steps = [StepStanding(str(number), None, [number // 10]) for number in range(1000)]
    newest, whole = standing_view(standing_section("turn", steps, []))["pay"]
    assert (newest["first"], whole["first"], len(whole["miners"])) == ("turn 880", "turn 0", 100)
    assert [(each["uid"], each["steps"]) for each in newest["miners"]] == [(uid, 10) for uid in range(99, 87, -1)]
    assert newest["miners"][-1]["bars"] == [{"x": 0, "width": pytest.approx(100 / 12, abs=0.01), "span": "880 to 889"}]
