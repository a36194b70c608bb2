"""Ranges, diffs, and what reaches the terminal and the page."""

import json
import shutil
from html.parser import HTMLParser

import pytest
from safetensors.torch import load_file, save_file

import replay
from replay.audit import ranges
from replay.hashing import digest
from replay.store.files import write_json
from simulator.indexes import write_indexes
from tests.helpers import checkpoint, edit, plus, turn_file

HOSTILE = '[/bold]<script>alert(1)</script>\x1b[2J[link=x]"'


@pytest.fixture
def audit(cli, site):
    return lambda *words: cli("turn", *words, "--source", site, "--depth", "documents", "--json")


def test_the_api_gives_the_commands_report(audit, cli, site):
    assert audit(1).report == json.loads(json.dumps(replay.audit_turn(1, site, depth="documents").to_dict()))
    assert cli("verify", "gate-reveal", 1, "--source", site, "--json").report == replay.verify_gate(1, site).to_dict()


def test_a_range_exits_with_the_worst_result(audit, site):
    assert (audit("1..9").code, audit("1..9").report["counts"]) == (0, {"consistent": 5, "withheld": 1})
    (site / "k1/turns/4/batch.json").unlink()
    assert audit("1..6").code == 3
    turn_file(site, 2).write_text("{")
    assert audit("1..6").code == 2
    edit(turn_file(site, 1), "training.objective_loss", plus(1))
    assert [audit(span).code for span in ("1..6", "3..3", "6..1", "50..60")] == [1, 0, 2, 2]


def test_a_turn_left_out_of_the_index_is_still_audited(audit, site):
    edit(site / "k1/turns/index.json", "turns", lambda turns: turns[:1] + turns[2:])
    assert [turn["epoch"] for turn in audit("1..3").report["turns"]] == [1, 2, 3]


def test_a_range_resumes(audit, monkeypatch):
    audited, real = [], ranges.audit_step

    def interrupted_once(step, *rest):
        audited.append(int(step.subject.split()[1]))
        if audited == [1, 2, 3]:
            raise KeyboardInterrupt
        return real(step, *rest)

    monkeypatch.setattr(ranges, "audit_step", interrupted_once)
    assert (audit("1..4").code, audit("1..4").code, audited) == (130, 0, [1, 2, 3, 3, 4])


def test_since_last_remembers_what_the_first_release_saw(cli, site, store_root):
    options = (
        "Options(depth='documents', given={}, batch=None, out=None, sample=None, seed=None, overrides={'kl': 0.5}, "
        "settings=Settings(precision='fp32', device='cpu', threads=None, max_memory=None, "
        "tiling=Tiling(tokens=512, vocabulary_rows=8192, gradient_values=4194304)))"
    )
    seen = {"format": "grpo-replay-runs", "version": 1, "audited": [1, 2, 3, 4, 5], "undecided": []}
    write_json(store_root / "runs" / f"{digest([site.as_uri(), None, options, []])}.json", seen)
    ran = cli("turn", "--since-last", "--source", site, "--depth", "documents", "--set", "kl=0.5", "--json")
    assert [turn["epoch"] for turn in ran.report["turns"]] == [6]


def test_since_last_audits_only_new_turns(audit, site, run_of_every_era):
    write_indexes(site, run_of_every_era.history[:4])
    assert len(audit("--since-last").report["turns"]) == 4
    write_indexes(site, run_of_every_era.history)
    assert [turn["epoch"] for turn in audit("--since-last").report["turns"]] == [5, 6]
    assert (audit("--since-last").code, audit("--since-last").report["turns"]) == (0, [])


def test_diff_tells_other_files_from_other_tensors(cli, site, tmp_path):
    head, candidate = checkpoint(site, 1), checkpoint(site, 1, "output_checkpoint")
    resaved = shutil.copytree(head, tmp_path / "resaved")
    shard = next(head.glob("*.safetensors"))
    save_file(load_file(shard), resaved / shard.name, {"note": "saved again"})
    assert cli("diff", head, head, "--json").report["verdict"] == "exact"
    ran = cli("diff", head, resaved)
    assert (ran.code, "Files differ, tensors equal" in ran.out) == (0, True)
    ran = cli("diff", head.name, candidate, "--base", head, "--source", site, "--json")
    assert (ran.code, ran.report["weights"]["agreement"]) == (1, 0)
    assert ran.report["diff"]["differing"] == ran.report["weights"]["moved"] > 1000


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_published_text_stays_text(cli, site, tmp_path):
    edit(turn_file(site, 1), "training.trajectories.0.outcome", HOSTILE)
    ran = cli("turn", 1, "--source", site, "--depth", "documents", "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert ran.out.split()[0] == "MISMATCH"
    assert "\x1b" not in ran.out
    assert "[/bold]<script>alert(1)</script>" in ran.out
    assert ("script" in page.tags, "<script>alert(1)</script>" in page.text) == (False, True)


def test_the_page_is_self_contained_and_has_every_chart(cli, tmp_path):
    cli("demo", "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert (page.tags.count("svg"), page.attributes & {"src", "href"}) == (3, set())
    assert all(words in page.text for words in ("mismatch", "row 13", "Agreement among moved weights", "needed"))


@pytest.mark.parametrize(
    "flags",
    [
        ("--depth", "deep"),
        ("--max-memory", "lots"),
        ("--precision", "fp8"),
        ("--set", "lr=1"),
        ("--authority", "me"),
        ("--sample", "0"),
    ],
)
def test_wrong_usage_is_one_line(cli, site, flags):
    cli("turn", 1, "--source", site, *flags).assert_refused(flags[0])
