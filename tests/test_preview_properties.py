"""Mutated batches, previewed and put to the simulators' validators. `PREVIEW_CASES=5000` tries more of them."""

import json
import os
import random
import shutil
from collections import Counter

from simulator import admission as turn_validator
from simulator.publisher import LIVELY
from simulator.rounds import admission as round_validator
from simulator.rounds.params import OUTPUT_CAP, SYSTEM_TEXT
from tests.helpers import DELETE, change, edit, load, turn_file
from tests.previews import announce, broken, in_doubt
from tests.previews import preview as preview
from tests.round_batches import batch_file, hide_math_verify

CASES = int(os.environ.get("PREVIEW_CASES", 120))
FINAL = {"file", "shape", "settings", "trim", "text"}
"""The validators stop at these, where a preview goes on."""
JUNK = (DELETE, None, True, 0, 1, 0.5, -3, 2.0, float("nan"), "", " ", "text", [], [1], {}, {"extra": 1})
ROUND_SETTINGS = {
    "steps": (0, 1, 3, 64, 65, 2.0),
    "group_size": (1, 2, 3),
    "sft_weight": (0, 0.5, 1.01),
    "rank": (7, 8, 64),
    "lora_lr": (1e-6, 1e-2, 0.1),
    "global_norm_cap": (None, 0.005, 0.01),
    "target_modules": (["in_proj_z"], ["up_proj"], ["up_proj", "up_proj"], []),
    "kl": (0,),
}
ROUND_PARAMS = {
    "max_prompts": (1, 2, 3),
    "max_rollouts": (1, 3, 5),
    "max_stages": (1, 2),
    "max_batch_bytes": (800, 1200),
    "max_context_tokens": (290, 330),
    "max_output_tokens": (50, 70),
    "min_reasoning_tokens": (0, 35, 45),
    "max_answer_only_frac": (0.25, 0.5),
    "reasoning_token_share": (0.7, 0.8),
    "max_answer_repeat_count": (0, 1, 2),
    "min_signal_rollouts": (0, 4, 6),
    "max_train_token_steps": (0, 1500, 2500),
    "min_pool_prompt_frac": (0.75, 1.0),
    "reward_tolerance": (0.5,),
    "min_step_norm": (0.02, 0.5),
    "recipe": ({"train_max_output_tokens": 50}, {"train_max_context_tokens": 250}),
}
TURN_SETTINGS = {"kl": (0, 0.01, -1, 2), "step_mult": (2, 4, 9, True), "adv_center": ("none", "median"), "rank": (8,)}


def paths(data, path=()):
    members = data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ()
    for key, value in members:
        yield (*path, key)
        yield from paths(value, (*path, key))


def mutated(batch, rng, cap, settings):
    """A few edits that keep the file's shape, and now and then one that need not."""
    batch = json.loads(json.dumps(batch))
    edits = {
        "output": (
            *(lambda text, extra=extra: text.rjust(cap + extra, "r") for extra in (-1, 0, 1)),
            *(lambda text, mark=mark: mark + text for mark in ("<|endoftext|>", "\udc00", "<|im_", "é", "\\boxed")),
            *(lambda text, other=other: other for other in ("", "r" * 30 + "\\boxed{5}", "\\boxed{5}", "r" * 30)),
        ),
        "prompt": (lambda text: f"{SYSTEM_TEXT}\n\n{text}", lambda text: text + "?", lambda _: "The same."),
        "reward": (lambda reward: 1 - reward, lambda reward: reward + 0.25, lambda _: 0),
        "rollouts": (lambda rollouts: rollouts[:1], lambda rollouts: rollouts * 2),
        "hotkey": (lambda text: text, lambda text: text + "x"),
    }
    for _ in range(rng.randint(0, 2)):
        path = rng.choice([path for path in paths(batch) if path[-1] in edits])
        change(batch, path, rng.choice(edits[path[-1]]))
    if rng.random() < 0.3:
        key = rng.choice(sorted(settings))
        rng.choice([batch, *batch.get("stages", [])]).setdefault("train", {})[key] = rng.choice(settings[key])
    if rng.random() < 0.2:
        change(batch, rng.choice(list(paths(batch))), rng.choice(JUNK))
    return json.dumps(batch).encode()


def compare(report, theirs, tally):
    """A preview may be undecided. It may never say the opposite of the validator, or name a rule that holds."""
    admitted, ours = report["preview"]["admitted"], broken(report)
    if admitted is not None:
        assert admitted == (not theirs)
    if theirs & FINAL:
        assert theirs & (ours | in_doubt(report))
    else:
        assert ours <= theirs <= ours | in_doubt(report)
    tally.update([admitted, *(ours & theirs)])


def assert_thorough(tally, rules):
    print(dict(tally))
    cases = tally[True] + tally[False] + tally[None]
    assert min(tally[True], tally[False]) > cases / 5
    assert tally[None] < cases / 6
    assert len(tally.keys() - {True, False, None}) >= rules


def test_a_rounds_preview_agrees_with_its_validator(rounds_run, preview, tmp_path, monkeypatch):
    hide_math_verify(monkeypatch)
    site = shutil.copytree(rounds_run.site, tmp_path / "site")
    edit(site / "mining.json", "history", [])
    batches = [load(batch_file(site, number)) for number in (1, 3, 4)]
    tally = Counter()
    for seed in range(CASES):
        rng = random.Random(seed)
        batch = rng.choice(batches)
        keys = rng.sample(sorted(ROUND_PARAMS), rng.randint(0, 2))
        params = announce(rounds_run, site, **{key: rng.choice(ROUND_PARAMS[key]) for key in keys})
        raw = mutated(batch, rng, OUTPUT_CAP, ROUND_SETTINGS)
        report = preview(raw, site, "--hotkey", batch["hotkey"]).report
        theirs = round_validator.admit(raw, batch["hotkey"], params, rounds_run.pool)
        compare(report, theirs.broken, tally)
        if theirs.rollouts and report["preview"]["cost"] is not None:
            ours = [report["preview"][key] for key in ("rollouts", "cost", "no_signal")]
            assert ours == [theirs.rollouts, theirs.cost, theirs.silent], seed
    assert_thorough(tally, rules=10)


def test_a_turns_preview_agrees_with_its_validator(run_of_every_era, site, preview):
    batch = load(site / "k1/turns/6/batch.json")
    tally = Counter()
    edit(turn_file(site, 6), "turn.rollouts", 3)
    for seed in range(CASES // 2):
        rng = random.Random(seed)
        most = rng.choice((3, 8, 12, 20, 20, 20))
        edit(site / "mining.json", "training.k1.caps.max_rollouts", most)
        raw = mutated(batch, rng, LIVELY.cap, TURN_SETTINGS)
        report = preview(raw, site, "--hotkey", batch["hotkey"]).report
        theirs = turn_validator.admit(raw, batch["hotkey"], run_of_every_era.tokenizer, LIVELY.cap, most)
        compare(report, theirs.broken, tally)
        if theirs.kept and report["preview"]["admitted"]:
            assert report["preview"]["prompts"] == len(theirs.kept), seed
    assert_thorough(tally, rules=4)
