"""What a reader at 80 columns sees first, sees once, and sees whole."""

import io
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from rich.text import Text

import replay
from replay.audit.reporting import finished
from replay.rendering import terminal
from replay.rendering.columns import wrap
from replay.rendering.grid import Grid
from replay.report import Report
from replay.trust import Check
from tests.helpers import DELETE, ROOT, checkpoint, edit, load, lora_round_file, other_hex, plus, turn_file

TENSOR = "model.language_model.layers.22.linear_attn.in_proj_qkv.weight"
HASH = "0123456789abcdef" * 4


def printed(show, *arguments, width=80, **options):
    console = Console(file=io.StringIO(), width=width)
    show(console, *arguments, **options)
    assert max(map(len, console.file.getvalue().splitlines())) <= width
    return console.file.getvalue()


def in_one_line(text):
    return " ".join(text.split())


@given(st.text("ab1./_-[] 字", max_size=60), st.integers(2, 30))
def test_wrapping_loses_nothing_and_keeps_every_word_that_fits(text, width):
    lines = wrap(Text(text), width)
    assert all(line.cell_len <= width for line in lines)
    assert "".join(line.plain for line in lines).replace(" ", "") == text.replace(" ", "")
    if "]" not in text and all(Text(word).cell_len <= width for word in text.split()):
        assert [word for line in lines for word in line.plain.split()] == text.split()


def test_a_word_longer_than_a_line_is_cut_at_its_joints():
    lines = wrap(Text(f"/some/folder/{HASH}/model.safetensors"), 70)
    assert [line.plain for line in lines] == ["/some/folder/", f"{HASH}/", "model.safetensors"]


@pytest.mark.parametrize("width", [70, 80, 120])
def test_names_and_numbers_stay_whole_in_a_table(width):
    rows = [[TENSOR, "1,234,567", "-1.907e-06", "0.9999", f"its hash is {HASH}, which is not the one listed"]]
    out = printed(
        terminal.show_grid, Grid("Tensors", ["name", "differing", "gap", "cosine", "note"], rows), width=width
    )
    assert {word for cell in rows[0] for word in cell.split()} <= set(out.split())


def test_the_finding_comes_first_and_whole():
    checks = (Check("a.advice", "warn", "by the way"), Check("weights.bounds", "fail", f"{TENSOR}[4, 166] is {HASH}"))
    out = printed(terminal.show, Report("turn 1", "documents", checks, ("A summary.",)))
    places = [out.index(words) for words in ("MISMATCH", f"{TENSOR}[4, 166]", HASH, "Scope", "by the way", "A summary")]
    assert places == sorted(places)


def test_one_cause_is_given_once_and_its_ids_are_kept_for_those_who_ask(site):
    report = replay.audit_turn(5, site)
    ids = [each.id for each in report.checks if each.undecided]
    short, long = (in_one_line(printed(terminal.show, report, verbose=flag)) for flag in (False, True))
    assert (len(ids) > 10, short.count("batch is withheld; its miner")) == (True, 1)
    assert [name for name in ids if name in short + " ".join(report.not_checked)] == ids[:1]
    assert all(name in long for name in ids)


def test_steps_that_lack_the_same_thing_share_a_line():
    checks = [Check(f"turn.{n}", "skipped", f"head {n:012x} cannot be had", undecided=True) for n in range(1, 21)]
    out = in_one_line(printed(terminal.show, finished(Report("turns", "20 turns", tuple(checks)))))
    assert (out.count("cannot be had"), "likewise turn.2 and 18 more" in out) == (1, True)


def test_a_range_gives_each_finding_once(cli, site):
    edit(turn_file(site, 1), "training.objective_loss", plus(1))
    (site / "k1/turns/4/batch.json").unlink()
    out = in_one_line(cli("turn", "1..4", "--source", site, "--depth", "documents").out)
    assert (out.count("objective_loss expected"), out.count("4/batch.json")) == (1, 1)


def test_a_preview_gives_a_broken_rule_once_with_all_its_rows(cli, rounds_run, tmp_path):
    group = {"prompt": "Why?", "rollouts": [{"output": "So.", "reward": "high"}] * 9}
    (file := tmp_path / "batch.json").write_text(json.dumps({"version": 2, "groups": [group]}))
    short, long = (cli("preview", file, "--source", rounds_run.site, *flags).out for flags in ([], ["--verbose"]))
    assert (short.count("rollouts[1].reward"), "(rows 0-8)" in in_one_line(short)) == (1, True)
    assert "rollouts[8].reward" in long


def test_a_wrong_verdict_is_named_before_the_figures_behind_it(site):
    reveal = load(file := site / "gate/reveal/1.json")
    reveal |= {"head_per_task": reveal["candidate_per_task"], "candidate_per_task": reveal["head_per_task"]}
    file.write_text(json.dumps(reveal))
    assert "expected red, found green" in replay.verify_gate(1, site).check("gate.decision").detail.split(";")[0]


SPOILERS = {
    "a false seed": lambda site: edit(site / "gate/reveal/1.json", "sample_seed", other_hex),
    "a late reveal": lambda site: (site / "gate/reveal/1.json").unlink(),
    "an unreadable side file": lambda site: (site / "k1.json").write_text("{"),
}


@pytest.mark.parametrize("command", [("verify", "gate-reveal", 1), ("turn", 1, "--depth", "documents")], ids=str)
@pytest.mark.parametrize("spoiler", [*SPOILERS, "a required check", None])
def test_only_a_pass_says_that_the_gate_holds(cli, site, tmp_path, command, spoiler):
    SPOILERS.get(spoiler, str)(site)
    words = (*command, "--source", site, *(("--require", "no.such") if spoiler == "a required check" else ()))
    ran = cli(*words, "--html", tmp_path / "page.html")
    assert bool(ran.code) == bool(spoiler)
    for text in (in_one_line(ran.out), (tmp_path / "page.html").read_text(), cli(*words, "--json").report["scope"]):
        assert (" holds" in text, "arithmetic holds; the grades are the publisher" in text) == (not spoiler,) * 2


@pytest.mark.parametrize("epoch", [3, 4])
def test_no_gate_holds_in_a_report_that_fails_elsewhere(run_of_every_era, epoch):
    report = replay.verify_gate(epoch, run_of_every_era.site)
    failing = replace(report, checks=(*report.checks, Check("recipe.attested", "fail", "another bar")))
    assert ("holds" in report.scope, "holds" in failing.scope) == (True, False)


def test_a_scope_names_only_what_could_be_checked(cli, site, rounds_site):
    edit(site / "gate/reveal/1.json", "sample_seed", DELETE)
    assert replay.verify_gate(1, site).scope.startswith("the arithmetic is unconfirmed")
    (site / "k1/turns/4/batch.json").unlink()
    assert replay.audit_turn(4, site, depth="documents").scope.startswith("part of the documents;")
    turn_file(site, 2).write_text("{")
    scope = cli("turn", "1..3", "--source", site, "--depth", "documents", "--json").report["scope"]
    assert scope == "2 turns at depth documents, 1 of them undecided; 1 could not be audited"
    edit(lora_round_file(rounds_site, 3), "round_seed", None)
    assert "the draw" not in replay.verify_gate("r000003", rounds_site).scope
    assert replay.audit_round(3, rounds_site, depth="documents").scope.startswith("part of the documents")


def test_a_report_that_judges_no_publisher_does_not_say_that_one_is_wrong(cli, site):
    out = cli("diff", checkpoint(site, 1), checkpoint(site, 1, "output_checkpoint")).out
    assert (out.split()[0], "contradicts" in out) == ("DIFFERENT", False)
    ran = cli("turn", "5..5", "--source", site, "--depth", "documents")
    assert (ran.code, ran.out.split()[0]) == (0, "WITHHELD")


def test_a_fixture_that_pins_a_mismatch_does_not_read_as_a_pass_of_its_step(cli):
    out = in_one_line(cli("fixture", "check", ROOT / "fixtures/rollout-dropped").out)
    assert (out.split()[0], "pins a step that is a mismatch" in out, "none failed" in out) == ("SAME", True, False)
