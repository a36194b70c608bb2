"""`replay preview` of a free file. The tokenizer gives one token for each byte."""

import json
import shutil
from dataclasses import replace

import pytest

from replay.publishers.affine import real_run
from simulator.admission import admit
from simulator.publisher import LIVELY
from simulator.wire import folder_hashes, named
from tests.helpers import DELETE, edit, load, turn_file
from tests.previews import ADMITTED, REFUSED, UNDECIDED, broken, in_doubt, outcome, rows_by_rule
from tests.previews import preview as preview

CAP = LIVELY.cap
CAPS = "training.k1.caps."


def group(*outputs, prompt="Add.", rewards=None):
    outputs = outputs or ("yes", "no")
    rewards = rewards or range(len(outputs))
    return {"prompt": prompt, "rollouts": [{"output": a, "reward": b} for a, b in zip(outputs, rewards, strict=True)]}


def free(*groups, **train):
    return {"version": "affine-batch-v2", "hotkey": "mine", "train": train, "groups": list(groups or [group()])}


def upload(run, epoch):
    return run.uploads[epoch][f"k1/turns/{epoch}/batch.json"]


RULES = {
    "file": (free(), json.dumps(free()).encode("utf-16"), []),
    "shape: a reward": (free(group(rewards=[10, -1])), free(group(rewards=[1, True])), [1]),
    "shape: infinity": (free(), free(group(rewards=[float("inf"), 0])), [0]),
    "shape: a repeat": (free(group(), group(prompt="Add")), free(group(), group()), [2, 3]),
    "shape: a blank": (free(group("", "a")), free(group(prompt="\n")), [0, 1]),
    "shape: a key": (free(), free() | {"note": 1}, []),
    "shape: a round's version": (free(), free() | {"version": "affine-batch-v3"}, []),
    "shape: settings in v1": (free(kl=0), free(kl=0) | {"version": "affine-batch-v1"}, []),
    "hotkey": (free(), free() | {"hotkey": "theirs"}, []),
    "settings: a number": (free(kl=0), free(kl=-1), []),
    "settings: a word": (free(loss_agg="token_mean"), free(loss_agg="sum"), []),
    "settings: eps": (free(adam_eps=1e-8, adv_clip=None), free(adam_eps=0), []),
    "trim": (free(group(*"abcd")), free(group(*"abcde")), [0, 1, 2, 3, 4]),
    "text: a marker": (free(group("a", "<|im_end|")), free(group("a", "<|im_end|>")), [1]),
    "text: a surrogate": (free(group(prompt="\U0001f600")), free(group(prompt="\ud83d")), [0, 1]),
    "lengths": (free(group("a", "b" * CAP)), free(group("a", "b" * (CAP + 1))), [1]),
}


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_holds_at_its_limit_and_refuses_the_next_file(run_of_every_era, site, preview, rule):
    at, past, rows = RULES[rule]
    name = rule.partition(":")[0]
    edit(site / "mining.json", CAPS + "max_rollouts", 4)
    edit(turn_file(site, 6), "turn.rollouts", 4)
    for file, expected in ((at, {}), (past, {name: rows})):
        raw = file if isinstance(file, bytes) else json.dumps(file).encode()
        ran = preview(raw, site, "--hotkey", "mine")
        assert (outcome(ran), rows_by_rule(ran.report)) == (REFUSED if expected else ADMITTED, expected)
        assert admit(raw, "mine", run_of_every_era.tokenizer, CAP, 4).broken == set(expected)


def test_an_admitted_file_shows_its_trim_its_silent_rows_and_its_tokens(site, preview):
    edit(site / "mining.json", CAPS + "max_rollouts", 5)
    penalised = group("a", "b" * CAP, rewards=[1, 1], prompt="Long.")
    dropped = group("<|im_end|>", "b", rewards=[1e300, 0], prompt="Cut.")
    ran = preview(free(group(rewards=[2, 2]), penalised, dropped, group("a", prompt="Fits.")), site)
    section = ran.report["preview"]
    assert outcome(ran) == ADMITTED
    assert (section["rollouts"], section["trimmed"]) == (4, {"prompts": 2, "rollouts": 3})
    assert section["no_signal"] == [0, 1]
    assert [(row["advantage"], row["is_capped"]) for row in section["rows"][2:]] == [(0.25, False), (-0.25, True)]
    assert section["cost"] == sum(row["prompt_tokens"] for row in section["rows"]) + 4 + 3 + 2 + CAP
    assert preview(free(group(rewards=[2, 2])), site).check("preview.signal")["status"] == "warn"


def test_a_cap_that_is_inferred_from_a_turn_excuses_no_fault_beyond_it(site, preview):
    edit(turn_file(site, 6), "turn", lambda turn: turn | {"dropped_groups": 1, "rollouts": 12})
    groups = [group(prompt=f"Add {number}.") for number in range(3)]
    ran = preview(free(*groups, group()), site)
    assert (outcome(ran), ran.report["preview"]["prompts"]) == (ADMITTED, 3)
    assert ran.check("admission.trim")["status"] == "warn"
    ran = preview(free(*groups, group("<|im_end|>", "b" * (CAP + 1), rewards=[0, None]), {}), site)
    assert (outcome(ran), in_doubt(ran.report)) == (UNDECIDED, {"shape", "text", "lengths"})


def test_a_setting_is_allowed_only_between_values_that_were(site, preview):
    assert outcome(preview(free(step_mult=1.5, kl=0.005), site)) == ADMITTED
    ran = preview(free(step_mult=3), site)
    assert outcome(ran) == UNDECIDED
    assert "only 1 to 2" in ran.check("admission.settings")["detail"]
    assert outcome(preview(free(momentum=0.9), site)) == UNDECIDED


def test_sizes_that_a_manifest_may_have_kept_from_native_turns_never_refuse(site, preview):
    edit(site / "mining.json", CAPS + "rollouts_per_task", [2, 3])
    ran = preview(free(group("a")), site)
    assert (outcome(ran), ran.check("admission.groups")["status"]) == (ADMITTED, "warn")
    assert in_doubt(preview(free(group(*"abcd")), site).report) == {"groups"}
    edit(site / "mining.json", CAPS + "min_tasks", 2)
    assert in_doubt(preview(free(), site).report) == {"groups"}


def test_todays_manifest_outranks_the_last_turn_but_not_a_past_one(site, preview):
    edit(site / "mining.json", "training.loss.overlong_max_tokens", CAP - 1)
    file = free(group("a", "b" * CAP))
    assert broken(preview(file, site).report) == {"lengths"}
    assert outcome(preview(file, site, "--at", 4)) == ADMITTED
    assert outcome(preview(file, site, "--set", f"overlong_end={CAP - 2}")) == UNDECIDED


def test_the_last_miners_settings_are_not_inherited_and_a_removed_kl_stays_removed(site, preview):
    assert preview(free(), site).report["recipe"]["kl"]["value"] == LIVELY.kl
    assert preview(free(kl=0.01), site).report["recipe"]["kl"]["value"] == 0.01
    edit(turn_file(site, 6), "training.train_params.kl_ignored", True)
    assert preview(free(kl=0.01), site).report["recipe"]["kl"]["value"] == 0


def test_the_real_runs_unstated_caps_come_from_our_table_and_only_doubt(site, preview):
    edit(site / "mining.json", "run_id", real_run.RUN_ID)
    edit(site / "mining.json", "training.epoch_index", 600)
    assert outcome(preview(free(group("a", "b" * 12288)), site)) == ADMITTED
    assert in_doubt(preview(free(group("a", "b" * 12289)), site).report) == {"lengths"}
    assert in_doubt(preview(free(group(prompt="p" * 16384)), site).report) == {"lengths"}


def test_a_site_of_native_turns_admits_nothing_for_sure(site, preview):
    ran = preview(free(), site, "--at", 2)
    assert (outcome(ran), in_doubt(ran.report)) == (UNDECIDED, {"protocol"})
    assert ran.report["preview"]["rollouts"] == 2
    shutil.rmtree(site / "k1")
    ran = preview(free(), site)
    assert (outcome(ran), ran.check("admission.lengths")["status"]) == (UNDECIDED, "pass")


def test_a_recipe_that_we_do_not_know_admits_nothing_for_sure(site, preview):
    edit(turn_file(site, 6), "training.optimizer.sgd.version", "v9")
    ran = preview(free(), site)
    assert (outcome(ran), in_doubt(ran.report)) == (UNDECIDED, {"protocol"})
    ran = preview(free(kl=-1), site)
    assert (outcome(ran), in_doubt(ran.report)) == (UNDECIDED, {"protocol", "settings"})


@pytest.mark.parametrize(
    ("file", "path", "value"),
    [
        (free() | {"version": "affine-batch-v3"}, "format", "affine-batch-v3"),
        (free(loss_agg="sum"), "training.train_params.knobs.loss_agg", "sum"),
    ],
    ids=["a version", "a word"],
)
def test_what_a_recent_turn_was_trained_with_is_not_refused(site, preview, file, path, value):
    assert outcome(preview(file, site)) == REFUSED
    edit(turn_file(site, 4), path, value)
    ran = preview(file, site)
    assert outcome(ran) == UNDECIDED
    assert any("turn 4 had it" in each["detail"] for each in ran.report["preview"]["violations"])


def test_rewards_that_overflow_the_trainers_floats_are_warned_of(site, preview):
    file = free(group(rewards=[0, 1e50]))
    ran = preview(file, site)
    assert (outcome(ran), ran.check("preview.signal")["status"]) == (ADMITTED, "warn")
    assert "groups[0]" in ran.check("preview.signal")["detail"]
    assert outcome(preview(file, site, "--depth", "full")) == (3, "inconclusive", True)


def test_without_the_head_only_what_needs_it_is_undecided(run_of_every_era, site, preview):
    head = site / "checkpoints" / run_of_every_era.head
    for shard in head.glob("*.safetensors"):
        shard.unlink()
    assert outcome(preview(free(), site, "--depth", "full")) == (3, "inconclusive", True)
    preview(free(), site, "--depth", "full", "--head", head.with_name(run_of_every_era.reference)).assert_refused()


def test_without_a_tokenizer_no_length_is_passed(run_of_every_era, site, preview):
    shutil.rmtree(site / "checkpoints")
    ran = preview(free(), site)
    assert (outcome(ran), in_doubt(ran.report)) == (UNDECIDED, {"lengths"})
    assert outcome(preview(free(), site, "--head", run_of_every_era.folder(run_of_every_era.head))) == ADMITTED


def assert_same_step(ran, training):
    section, sgd = ran.report["preview"], training["optimizer"]["sgd"]
    norm = training["train_params"]["step"].get("raw_update_norm", sgd["raw_update_norm"])
    assert outcome(ran) == ADMITTED
    assert section["step_norm"] == pytest.approx(norm, rel=1e-4)
    assert ran.report["replay"]["preclip_gradient_norm"] == pytest.approx(training["preclip_gradient_norm"], rel=1e-4)
    assert section["changed_weights"] == pytest.approx(sgd["projected_changed_elements"], rel=0.01)
    outside = [row["support_outside_tokens"] for row in training["trajectories"]]
    assert [row["outside_tokens"] for row in section["rows"]] == outside
    return norm


def test_a_published_file_gives_its_turns_step_and_out_saves_it(run_of_every_era, site, preview, tmp_path):
    training = load(turn_file(site, 4))["training"]
    ran = preview(upload(run_of_every_era, 4), site, "--at", 4, "--out", tmp_path / "out")
    assert ran.report["preview"]["published_step_norm"] == assert_same_step(ran, training)
    assert ran.report["replay"]["checkpoint"] == named(folder_hashes(tmp_path / "out"))
    means = [row["k3_kl_mean"] for row in training["trajectories"]]
    assert ran.report["preview"]["k3_mean"] == pytest.approx(sum(means) / len(means), rel=1e-3)


def test_a_file_previewed_before_its_turn_gives_that_turns_step(tmp_path, preview):
    from simulator.publisher import start

    run = start(tmp_path / "run")
    rules = replace(LIVELY, step="direction", support=(1.0, 200, 0.9), miner={"kl": 0.0, "step_mult": 3})
    run.publish(1, run.trainer(rules, seed=1, sizes=(2,)), era="D", free_file=True)
    before = shutil.copytree(run.site, tmp_path / "before")
    rules = replace(rules, miner={"kl": 0.0, "step_mult": 2, "loss_agg": "token_mean"})
    turn = run.publish(2, run.trainer(rules, seed=2, sizes=(3, 2)), era="D", free_file=True)
    assert_same_step(preview(upload(run, 2), before, "--depth", "full"), turn["training"])

    shutil.rmtree(before / "k1/fp32-master")
    ran = preview(upload(run, 2), before, "--depth", "full")
    assert any("master is not on offer" in line for line in ran.report["summary"])
    other = run.site / "k1/fp32-master" / run.head
    preview(upload(run, 2), before, "--depth", "full", "--master", other).assert_refused("not the head's")


def test_a_step_that_changes_nothing_and_a_narrow_support_are_warned_of(site, preview):
    edit(turn_file(site, 6), "training.support_renorm.settings.top_k", 1)
    edit(turn_file(site, 6), "training.train_params", DELETE)
    ran = preview(free(kl=0.0, step_mult=0), site, "--depth", "full")
    assert [ran.check(name)["status"] for name in ("preview.step", "preview.support")] == ["warn", "warn"]
