"""A daily `--since-last`, and what the report of a range keeps of its steps."""

import json
import shutil
from datetime import UTC, datetime

import pytest

from replay.audit import ranges
from tests.helpers import DELETE, edit, load, lora_round_file, plus, round_file, turn_file


@pytest.fixture
def turn(cli, site):
    return lambda *words, depth="documents": cli("turn", *words, "--source", site, "--depth", depth)


@pytest.fixture
def daily(turn):
    def run(*words, **how):
        ran = turn("--since-last", *words, "--json", **how)
        return ran.code, {each["epoch"]: each["verdict"] for each in ran.report["turns"]}

    return run


@pytest.fixture
def depths(monkeypatch):
    """The depth of each audit that is made."""
    made, real = [], ranges.audit_step
    monkeypatch.setattr(
        ranges, "audit_step", lambda step, options, *rest: made.append(options.depth) or real(step, options, *rest)
    )
    return made


def delay(path):
    """Take a file or a folder off the site. Returns the function that publishes it."""
    aside = path.rename(path.with_name("late"))
    return lambda: aside.rename(path)


def swap_sides(site):
    reveal = load(file := site / "gate/reveal/1.json")
    reveal |= {"head_per_task": reveal["candidate_per_task"], "candidate_per_task": reveal["head_per_task"]}
    file.write_text(json.dumps(reveal))


@pytest.mark.parametrize("is_of_first_release", [False, True])
def test_a_late_reveal_that_contradicts_its_green_is_caught_once(daily, turn, site, store_root, is_of_first_release):
    publish = delay(site / "gate/reveal/1.json")
    assert daily("1..2") == (3, {1: "inconclusive", 2: "consistent"})
    if is_of_first_release:
        (state,) = (store_root / "runs").glob("*.json")
        state.write_text(json.dumps({"format": "grpo-replay-runs", "version": 1, "audited": [1, 2], "undecided": [1]}))
    assert daily("1..2") == (0, {})
    publish()
    swap_sides(site)
    assert daily("1..2") == (1, {1: "mismatch"})
    ran = turn("--since-last", "1..2")
    assert (ran.code, "An earlier run found a mismatch in turn 1." in ran.out) == (0, True)


def test_a_turn_that_stays_undecided_is_named_and_hides_no_news(daily, turn, site):
    delay(site / "gate/reveal/1.json")
    assert daily("1..1") == (3, {1: "inconclusive"})
    ran = turn("--since-last", "1..2", "--json")
    assert (ran.code, ran.report["verdict"], ran.report["earlier"]["undecided"]) == (0, "consistent", [1])
    assert ran.report["not_checked"][0].startswith("turn 1: still undecided")
    (site / "k1/turns/1/docs").rename(site / "lost")
    assert [daily("1..2"), daily("1..2")] == [(3, {1: "inconclusive"}), (0, {})]


def test_a_withheld_batch_is_not_tried_again_but_its_undecided_gate_is(daily, site, depths):
    whole = (file := round_file(site, 5)).read_text()
    edit(file, "seed", DELETE)
    assert daily("5..5") == (0, {5: "withheld"})
    file.write_text(whole)
    assert [daily("5..5"), daily("5..5"), len(depths)] == [(0, {5: "withheld"}), (0, {}), 2]


def test_weights_are_read_again_only_if_that_can_help(daily, site, depths):
    publish = delay(site / "gate/reveal/1.json")
    assert [daily("1..1", depth="weights")[0] for _ in range(2)] == [3, 0]
    assert depths == ["weights", "documents"]
    publish()
    publish = delay(site / "checkpoints")
    assert [daily("1..1", depth="weights")[0] for _ in range(2)] == [3, 0]
    publish()
    assert daily("1..1", depth="weights") == (0, {1: "consistent"})


def test_a_new_turn_with_no_report_fails_until_it_has_one(daily, site):
    publish = delay(turn_file(site, 1))
    assert [daily("1..1"), daily("1..1")] == [(2, {1: "no report"})] * 2
    publish()
    assert daily("1..1") == (0, {1: "consistent"})


def test_an_undecided_round_is_tried_again(cli, rounds_site):
    def daily():
        ran = cli("round", "--since-last", "3..3", "--source", rounds_site, "--depth", "documents", "--json")
        return ran.code, [each["verdict"] for each in ran.report["rounds"]], ran.report["up_to_date"]

    file = lora_round_file(rounds_site, 3)
    whole = file.read_text()
    edit(file, "round_seed", None)
    assert [daily(), daily()] == [(3, ["inconclusive"], False), (0, [], True)]
    file.write_text(whole)
    edit(file, "winner_uid", plus(1))
    assert daily() == (1, ["mismatch"], False)


def test_nothing_new_is_up_to_date_and_no_verdict_on_a_turn(turn, site, tmp_path):
    turn("--since-last", "2..2")
    ran = turn("--since-last", "2..2", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text().partition("</style>")[2]
    assert (ran.code, ran.out.split()[:3], ">up to date<" in page) == (0, ["UP", "TO", "DATE"], True)
    assert not any(word in text.lower() for word in ("inconclusive", "consistent") for text in (ran.out, ran.err))
    assert "could not decide" not in page
    report = turn("--since-last", "2..2", "--json").report
    assert (report["verdict"], report["up_to_date"]) == ("consistent", True)
    assert ([each["id"] for each in report["checks"]], report["scope"][:12]) == (["source.index"], "only whether")
    (site / "k1.json").write_text("{")
    ran = turn("--since-last", "2..2", "--json")
    assert (ran.code, ran.report["verdict"], ran.report["up_to_date"]) == (3, "inconclusive", False)


def test_a_site_that_moved_on_is_not_up_to_date_in_silence(turn, site, rounds_run):
    turn("--since-last", "6..")
    shutil.copy(rounds_run.site / "mining.json", site)
    assert "use `replay round`" in turn("--since-last", "6..", "--json").check("source.files")["detail"]


def test_a_range_keeps_the_date_the_source_and_what_each_turn_said(turn, site):
    report, alone = turn("1..3", "--json").report, turn(2, "--json").report
    assert abs(datetime.now(UTC) - datetime.fromisoformat(report["audited_at"])).total_seconds() < 60
    assert (report["source"]["url"], site.as_uri() in report["summary"][-1]) == (site.as_uri(), True)
    entry = report["turns"][1]
    assert (entry["uid"], entry["z"], entry["not_checked"]) == (2, alone["gate"]["z"], alone["not_checked"])
    assert entry["warnings"] == [each["detail"] for each in alone["checks"] if each["status"] == "warn"] != []
    assert sum("self-declared" in line for line in report["summary"]) == 1
    assert sum("rewards are deserved" in line for line in report["not_checked"]) == 1
    out = turn("1..3").out
    assert ["2", "consistent", "red", "2", f"{entry['z']:.4g}", "1"] in [line.split() for line in out.splitlines()]
    assert "`replay turn 1`" in out


def test_an_undecided_turn_that_cannot_be_read_is_never_up_to_date(daily, site):
    delay(site / "gate/reveal/1.json")
    assert daily()[0] == 3
    turn_file(site, 1).write_text("{")
    assert daily() == daily() == (2, {1: "no report"})
