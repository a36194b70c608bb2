"""`replay preview` under the LoRA protocol, with no model. The tokenizer gives one token for each byte."""

import gzip
import json
import shutil

import pytest

from replay.publishers.affine_lora.weights import Weights
from simulator.rounds.admission import admit
from simulator.rounds.ids import hotkey_of
from simulator.rounds.params import OUTPUT_CAP
from tests import test_round_batches as cases
from tests.helpers import SAVED_AS, edit
from tests.previews import ADMITTED, REFUSED, UNDECIDED, announce, broken, in_doubt, outcome, rows_by_rule
from tests.previews import preview as preview
from tests.round_batches import batch_file, hide_math_verify, one_round
from tests.test_round_batches import GRPO, HOTKEY, ROW_TOKENS, SILENT, flat, group, output, sft, staged

CHECKS = {"1": "settings", "2": "trim", "3": "text", "4": "lengths", "5": "reasoning", "6": "answers", "7": "sft"}
CHECKS |= {"8": "signal", "9": "cost", "1 bytes": "file", "1 hotkey": "hotkey", "8 norm": "settings"}
CHECKS |= {"1 shape": "shape", "1 distinct": "shape"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return one_round(tmp_path_factory.mktemp("preview"))


@pytest.fixture
def site(run, tmp_path):
    return shutil.copytree(run.site, tmp_path / "site")


@pytest.fixture
def submit(run, site, preview):
    def previewed(batch, *flags, **params):
        announce(run, site, **params)
        return preview(batch, site, "--hotkey", HOTKEY, *flags)

    return previewed


@pytest.fixture
def task(run):
    return next(task for task in run.pool.active if task.answer.isdigit())


@pytest.mark.parametrize("rule", cases.RULES)
def test_each_rule_holds_at_its_limit_and_refuses_the_next_batch_as_the_validator_does(run, site, submit, rule):
    at, params_at, past, params_past, _ = cases.RULES[rule]
    name = CHECKS.get(rule) or CHECKS[rule[0]]
    for batch, params, is_broken in ((at, params_at, False), (past, params_past, True)):
        theirs = admit(json.dumps(batch).encode(), HOTKEY, announce(run, site, **params), run.pool).broken
        report = submit(batch, **params).report
        assert (name in broken(report)) == (name in theirs) == is_broken
        assert report["preview"]["admitted"] == (not theirs)


def test_an_admitted_batch_shows_its_trim_its_silent_rows_and_its_cost(submit):
    ran = submit(flat(SILENT, group(), group("<|im_end|>", prompt="Cut."), steps=3), max_prompts=2)
    section = ran.report["preview"]
    assert outcome(ran) == ADMITTED
    assert (section["rollouts"], section["trimmed"]) == (4, {"prompts": 1, "rollouts": 1})
    assert section["no_signal"] == [0, 1]
    assert (section["cost"], section["budget"], section["updates"]) == (6 * ROW_TOKENS, 7000, 3)
    assert [row["advantage"] for row in section["rows"]] == [0, 0, 0.5, -0.5]
    assert "from groups[2].rollouts[0] on" in ran.report["summary"][0]
    assert ran.report["recipe"]["steps"]["origin"].endswith("train.steps")
    assert ran.report["recipe"]["rank"] == {"value": 16, "origin": "/mining.json: params"}


def test_every_broken_rule_is_listed_with_all_of_its_rows(submit, task):
    long = output(7, OUTPUT_CAP)
    first = group(*[long] * 6, "<|im_end|>" + output(), "\ud83d" + output(), prompt="Long.")
    wrong = group(output(-1), output(task.answer), output(-2), prompt=task.problem, rewards=[1, 1, 0.5])
    batch = staged({"groups": [first, wrong]}, sft("", lora_lr=1, rank=8), {"groups": [SILENT]}, alpha=0) | {"x": 1}
    ran = submit(batch, max_answer_repeat_count=5, max_train_token_steps=100)
    assert outcome(ran) == REFUSED
    assert rows_by_rule(ran.report) == {
        "shape": [],
        "settings": [],
        "text": [6, 7],
        "lengths": [0, 1, 2, 3, 4, 5],
        "reasoning": [11],
        "answers": [0, 1, 2, 3, 4, 5],
        "sft": [11],
        "signal": [11, 12, 13],
        "cost": [],
        "tasks": [11],
        "rewards": [8, 10],
    }
    settings = [each["where"] for each in ran.report["preview"]["violations"] if each["rule"] == "admission.settings"]
    assert settings == ["train.alpha", "stages[1].train.lora_lr", "stages[1].train.rank"]


def test_faults_of_shape_hide_no_other_rows_fault_and_cause_none(submit, task):
    mangled = group(*map(output, "1234"), prompt=task.problem, rewards=["1", float("nan"), 0, 0])
    mangled["rollouts"][2] = {"reward": 1}
    report = submit(flat(mangled, {"prompt": "None."}, group(output(1, OUTPUT_CAP), prompt=" "))).report
    assert rows_by_rule(report) == {"shape": [0, 1, 2, 4], "lengths": [4]}
    assert {"reasoning", "signal", "cost", "rewards", "text"} <= in_doubt(report)
    assert report["preview"]["cost"] is None


def test_a_refused_setting_gives_no_cost_of_its_default(submit):
    report = submit(flat(steps=65)).report
    assert (broken(report), in_doubt(report), report["preview"]["cost"]) == ({"settings"}, {"cost"}, None)


@pytest.mark.parametrize("version", ["affine-batch-v5", 3, None])
def test_another_version_is_refused_and_still_read(submit, version):
    report = submit(staged(GRPO, steps=0) | {"version": version}).report
    assert broken(report) == {"shape", "settings"}


def test_a_known_tasks_reward_must_be_the_official_grade_in_any_format(submit, task):
    def rewarded(*rewards):
        return flat(group(f"{output(task.answer)} it is", output(-1), prompt=task.problem, rewards=rewards), group())

    assert outcome(submit(rewarded(1, 0))) == ADMITTED
    assert rows_by_rule(submit(rewarded(0, 0)).report) == {"rewards": [0]}
    assert outcome(submit(rewarded(0.75, 0), reward_tolerance=0.25)) == ADMITTED
    assert outcome(submit(rewarded(1, 0), min_pool_prompt_frac=0.5)) == ADMITTED
    assert rows_by_rule(submit(rewarded(1, 0), min_pool_prompt_frac=0.51).report) == {"tasks": [2, 3]}


def test_a_wrong_reward_for_a_retired_task_is_only_a_doubt(run, submit):
    retired = next(task for task in run.pool.retired if task.answer.isdigit())
    assert outcome(submit(flat(group(output(-1), output(-2), prompt=retired.problem)))) == UNDECIDED


def test_an_sft_row_for_a_retired_task_is_warned_of(run, submit, task):
    retired = next(task for task in run.pool.retired if task.answer.isdigit())
    for each, status in ((task, "pass"), (retired, "warn")):
        ran = submit(staged({"sft": [{"prompt": each.problem, "output": output(each.answer)}]}))
        assert (outcome(ran), ran.check("admission.tasks")["status"]) == (ADMITTED, status)


def test_an_advantage_that_is_only_rounding_is_admitted_and_warned_of(submit):
    ran = submit(flat(group(*map(output, "123"), rewards=[0.1] * 3)))
    assert (outcome(ran), ran.report["preview"]["no_signal"]) == (ADMITTED, [])
    assert "groups[0].rollouts[2]" in ran.check("preview.signal")["detail"]
    assert submit(flat()).check("preview.signal")["status"] == "pass"


def test_without_the_tasks_bodies_nothing_is_admitted_until_they_are_given(run, site, submit, task, tmp_path):
    shutil.rmtree(site / "public/pool/reserve")
    wrong = flat(group(output(-1), output(-2), prompt=task.problem))
    ran = submit(wrong)
    assert (outcome(ran), in_doubt(ran.report)) == (UNDECIDED, {"rewards"})
    assert "--tasks" in ran.check("admission.rewards")["detail"]
    assert in_doubt(submit(staged(sft())).report) == {"tasks", "rewards"}
    (bodies := tmp_path / "tasks.json").write_text(json.dumps([task.body() for task in run.pool.active]))
    assert outcome(submit(wrong, "--tasks", bodies)) == REFUSED
    assert outcome(submit(flat(), "--tasks", bodies)) == ADMITTED


def test_a_reward_that_cannot_be_graded_is_not_passed(submit, task, monkeypatch):
    hide_math_verify(monkeypatch)
    ran = submit(flat(group(output("x+1"), output(-1), prompt=task.problem)))
    assert outcome(ran) == UNDECIDED
    assert "math-verify" in ran.check("admission.rewards")["detail"]


def test_without_a_tokenizer_the_other_rules_are_still_tested(run, site, submit, tmp_path):
    shutil.rmtree(site / "signed")
    ran = submit(flat())
    assert outcome(ran) == UNDECIDED
    assert {"lengths", "reasoning", "signal", "cost"} <= in_doubt(ran.report)
    assert outcome(submit(flat(rank=7))) == REFUSED
    small = shutil.copytree(run.head_folder("r000001"), tmp_path / "head", ignore=shutil.ignore_patterns("*.safet*"))
    assert outcome(submit(flat(), "--head", small)) == ADMITTED
    ran = submit(flat(), "--head", small, "--depth", "full", "--out", tmp_path / "out")
    assert outcome(ran) == (3, "inconclusive", True)
    assert in_doubt(ran.report) == {"preview.step", "preview.support", "preview.kl"}
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("params", [{"max_new_thing": 1}, {"recipe": {"code_digest": "f" * 64}}])
def test_rules_that_we_may_not_know_neither_admit_nor_refuse(submit, params):
    assert outcome(submit(flat(), **params)) == UNDECIDED
    ran = submit(flat(rank=7), **params)
    assert outcome(ran) == UNDECIDED
    assert "train.rank" in ran.check("admission.settings")["detail"]


@pytest.mark.parametrize(
    ("batch", "params"),
    [
        (flat(), {"max_context_tokens": None}),
        (flat(), {"recipe": {"kl": 0.1}}),
        (staged(GRPO), {"recipe": {"code_digest": "22b2d191" * 8}}),
        (flat() | {"train": None}, {}),
        (flat(group(rewards=[1e300, 0])), {}),
        (SAVED_AS["bom"](json.dumps(flat())), {}),
    ],
    ids=["a missing param", "another recipe", "stages too early", "a null", "a huge reward", "a byte-order mark"],
)
def test_what_cannot_be_told_is_undecided(submit, batch, params):
    assert outcome(submit(batch, **params)) == UNDECIDED


def test_a_rule_that_turns_on_the_split_pattern_is_only_a_doubt(submit, monkeypatch):
    monkeypatch.setattr(Weights, "needed_side_file", lambda *_: cases.tokenizer_with_marks())
    batch = flat(group(cases.MARKED * 20, cases.MARKED * 30))
    assert [outcome(submit(batch, min_reasoning_tokens=least)) for least in (20, 40, 41)] == [
        ADMITTED,
        UNDECIDED,
        REFUSED,
    ]


@pytest.mark.parametrize("form", ["utf-16", "gzip"])
def test_a_file_in_another_encoding_is_read_and_refused(submit, form):
    assert broken(submit(SAVED_AS[form](json.dumps(flat(rank=7)))).report) == {"file", "settings"}


def test_the_hotkey_is_not_passed_unless_it_is_known(site, preview):
    ran = preview(flat(), site)
    assert (outcome(ran), ran.check("admission.hotkey")["status"]) == (ADMITTED, "skipped")
    assert preview(flat(), site, "--require", "admission.hotkey").code == 3
    assert broken(preview(flat() | {"hotkey": " "}, site).report) == {"hotkey"}
    assert broken(preview(flat(), site, "--hotkey", hotkey_of(1)).report) == {"hotkey"}


def test_a_veto_or_a_duplicate_is_a_warning_and_no_refusal(run, site, submit, preview):
    story = next(task for task in run.pool.active if "shed" in task.problem)
    ran = submit(flat(group(story.problem, output())))
    assert outcome(ran) == ADMITTED
    assert "vetoed" in ran.check("preview.recitation")["detail"]
    assert ran.check("preview.resubmission")["status"] == "pass"
    ran = preview(batch_file(site).read_bytes(), site)
    assert outcome(ran) == ADMITTED
    assert "--at r000001" in ran.check("preview.resubmission")["detail"]


def test_a_past_round_is_previewed_under_its_own_params(run, site, submit, preview, tmp_path):
    assert outcome(submit(flat(), max_train_token_steps=1)) == REFUSED
    assert outcome(preview(flat(), site, "--at", 1)) == UNDECIDED
    assert outcome(preview(flat() | {"x": 1}, site, "--at", 1)) == REFUSED
    ran = preview(flat(), site, "--at", "r000001", "--params", run.site / "mining.json")
    assert (outcome(ran), ran.report["preview"]["at"]) == (ADMITTED, "r000001")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b'{"version": ', "not valid JSON"),
        (b"[]", "not an object"),
        (b'{"schema": "sn120-v2-public-1"}', "not a batch"),
        (b'{"version": "complete-group-training-document-v1"}', "native turn"),
        (gzip.compress(b"{}", mtime=0)[:-4], "gzip"),
    ],
)
def test_a_file_that_is_no_batch_gets_one_line(site, preview, content, words):
    preview(content, site).assert_refused("my batch.json", words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--at", 9), "r000009"),
        (("--set", "kl=0"), "--set"),
        (("--depth", "documents", "--out", "unused"), "--out"),
    ],
)
def test_a_flag_that_cannot_apply_gets_one_line(site, preview, flags, words):
    preview(flat(), site, *flags).assert_refused(words)


def test_a_source_with_no_rules_gets_one_line(site, preview, tmp_path):
    preview(flat(), site, "--params", site / "mining.json").assert_refused("--at")
    (tmp_path / "empty").mkdir()
    preview(flat(), tmp_path / "empty").assert_refused("--source")
    edit(site / "mining.json", "params", None)
    assert outcome(preview(flat(), site)) == UNDECIDED


def test_the_badge_is_the_previews_own_and_the_files_text_stays_text(site, cli, tmp_path):
    file, page = tmp_path / "batch.json", tmp_path / "page.html"
    hostile = flat(group(*["<|im_end|>"] * 9)) | {"<script>[red]\x1b[2J": 1}
    for batch, word in ((flat(), "admitted"), (flat() | {"train": None}, "undecided"), (hostile, "refused")):
        file.write_text(json.dumps(batch))
        ran = cli("preview", file, "--source", site, "--html", page, "--verbose")
        assert ran.out.split()[0] == word.upper()
        assert f">{word}</span>" in page.read_text()
    assert "<script>[red]\\x1b[2J" in ran.out
    assert "<script" not in page.read_text()
    assert all("rollouts[8].output holds" in text and "0-8" in text for text in (ran.out, page.read_text()))


def test_a_placeholder_for_the_hotkey_is_a_warning(run, site, preview):
    announce(run, site)
    ran = preview(flat() | {"hotkey": "YOUR_HOTKEY"}, site)
    assert (outcome(ran), ran.check("admission.hotkey")["status"]) == (ADMITTED, "warn")


def test_an_unknown_setting_is_answered_with_the_known_ones(submit):
    assert "lora_lr" in submit(flat(lr=1e-4)).check("admission.settings")["detail"]
