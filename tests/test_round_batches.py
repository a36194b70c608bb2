"""The winner's batch: its bytes, its shapes, the ten rules of admission, and recitation.

The simulator's tokenizer gives one token for each byte, so a length here is a count of characters.
"""

import copy
import json
import shutil

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from replay.errors import InputError
from replay.isolation import Lost
from replay.progress import Progress
from replay.publishers.affine_lora.batch import tokens
from replay.publishers.affine_lora.batch.file import read_batch
from replay.publishers.affine_lora.weights import Weights
from replay.schema import validate
from replay.trust import CannotRunError
from simulator.rounds.ids import hotkey_of
from simulator.rounds.jobs import prompt_text
from simulator.rounds.params import OUTPUT_CAP, SYSTEM_TEXT
from simulator.rounds.texts import encode
from tests.helpers import DELETE, SAVED_AS, change, failed, fields, load
from tests.round_batches import (
    assert_check,
    audit,
    batch_file,
    grade_in_process,
    hide_math_verify,
    one_round,
    resubmit,
)

HOTKEY = hotkey_of(110)
PROMPT = "Say anything."
PROMPT_TOKENS = len(encode(prompt_text(PROMPT)))
TARGET_TOKENS = 30
"""Of `output()`: 20 of reasoning, 9 of its box, and the end token."""
ROW_TOKENS = PROMPT_TOKENS + TARGET_TOKENS
SPLIT_PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
MARKED = "q\u0301"


def output(answer=1, reasoning=20):
    return "r" * reasoning + f"\\boxed{{{answer}}}"


def group(*outputs, prompt=PROMPT, rewards=None):
    outputs = outputs or (output(1), output(2))
    rewards = rewards or [float(place == 0) for place in range(len(outputs))]
    rollouts = [{"output": text, "reward": reward} for text, reward in zip(outputs, rewards, strict=True)]
    return {"prompt": prompt, "rollouts": rollouts}


def flat(*groups, **train):
    return {"version": "affine-batch-v3", "hotkey": HOTKEY, "train": train, "groups": list(groups or [group()])}


def staged(*stages, **train):
    return {"version": "affine-batch-v4", "hotkey": HOTKEY, "train": train, "stages": list(stages)}


def sft(text=None, prompt=PROMPT, **train):
    return {"train": train, "sft": [{"prompt": prompt, "output": output() if text is None else text}]}


def strictly(answer):
    return f"<think>{'r' * 30}</think>\\boxed{{{answer}}}"


GRPO = {"groups": [group()]}
SILENT = group(rewards=[1.0, 1.0], prompt="Quiet.")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return one_round(tmp_path_factory.mktemp("batches"))


@pytest.fixture
def run(published, tmp_path):
    mine = copy.copy(published)
    mine.site = shutil.copytree(published.site, tmp_path / "site")
    return mine


@pytest.fixture
def submit(run):
    def audited(batch, **params):
        resubmit(run, batch, **params)
        return audit(run.site, depth="documents")

    return audited


@pytest.fixture
def task(run):
    return next(task for task in run.pool.active if task.answer.isdigit())


# Each rule: a batch and its params at the very limit, then a batch and params just past it, and the complaint.
def limit(key, at, past, batch=None, **params):
    return batch or flat(), params | {key: at}, batch or flat(), params | {key: past}


def setting(key, at, past):
    return flat(**{key: at}), {"max_train_token_steps": 0}, flat(**{key: past}), {}


def batches(at, past, **params):
    return at, params, past, params


FLAT_BYTES = len(json.dumps(flat()))
RULES = {
    "1 bytes": (*limit("max_batch_bytes", FLAT_BYTES, FLAT_BYTES - 1), "bytes, over"),
    "1 hotkey": (*batches(flat(), flat() | {"hotkey": hotkey_of(1)}), "hotkey expected"),
    "1 stages": (*batches(staged(*[GRPO] * 5), staged(*[GRPO] * 6)), "6 stages"),
    "1 shape": (*batches(flat(), flat(group(rewards=[True, 0]))), "reward is not a number"),
    "1 distinct": (*batches(staged(GRPO, GRPO), flat(group(), group())), "repeats that of groups[0]"),
    "1 high": (*setting("lora_lr", 1e-2, 1.0001e-2), "train.lora_lr"),
    "1 low": (*setting("rank", 8, 7), "from 8 to 64"),
    "1 whole": (*setting("steps", 64, 2.0), "a whole number"),
    "1 boolean": (*setting("sft_weight", 1, True), "train.sft_weight"),
    "1 cap": (*setting("global_norm_cap", None, 0.001), "train.global_norm_cap"),
    "1 unbounded": (*batches(flat(), flat(max_grad_norm=1.0)), "may not be set"),
    "1 in a stage": (*batches(staged(sft(steps=2)), staged(sft(rank=8))), "stages[0].train.rank may not"),
    "1 module": (*setting("target_modules", ["out_proj"], ["lm_head"]), "some of q_proj"),
    "1 module twice": (*setting("target_modules", ["up_proj"], ["up_proj"] * 2), "twice"),
    "1 z alone": (*setting("target_modules", ["in_proj_z", "in_proj_qkv"], ["in_proj_z"]), "without in_proj_qkv"),
    "2": (*limit("max_rollouts", 2, 1), "nothing is left"),
    "3 output": (
        *batches(flat(group("<|im_end|" + output(), output())), flat(group("<|im_end|>" + output(), output()))),
        "rollouts[0].output holds <|im_end|>",
    ),
    "3 prompt": (*batches(flat(group(prompt="<|im_start")), flat(group(prompt="<|im_start|>"))), "prompt holds"),
    "3 sft": (*batches(staged(sft()), staged(sft("<|endoftext|>" + output()))), "sft[0].output holds"),
    "3 surrogate": (*batches(flat(group(prompt="\U0001f600")), flat(group(prompt="\ud83d"))), "lone surrogate"),
    "4 output": (*limit("max_output_tokens", 29, 28), "29 tokens, over the cap of 28"),
    "4 context": (*limit("max_context_tokens", ROW_TOKENS, ROW_TOKENS - 1), "with its prompt"),
    "4 at the cap": (*limit("max_context_tokens", ROW_TOKENS - 1, ROW_TOKENS - 2, max_output_tokens=29), "with its"),
    "5 length": (*limit("min_reasoning_tokens", 20, 21), "2 of 2 rollouts have under 21"),
    "5 bare": (*limit("max_answer_only_frac", 0.5, 0.49, flat(group(output(1, 15), output(2, 40)))), "1 of 2"),
    "5 share": (
        *batches(
            flat(group(output(1, 9), output(2, 9))), flat(group(output(1, 9), output(22, 9))), min_reasoning_tokens=1
        ),
        "only 18 of its 37",
    ),
    "5 first box": (
        *batches(flat(group("r" * 16, output())), flat(group("\\boxed" + output(1, 60), output()))),
        "1 of 2",
    ),
    "6 count": (*limit("max_answer_repeat_count", 2, 1, flat(group(output("1 2"), output("12")))), "occurs 2 times"),
    "6 share": (
        *limit("max_answer_repeat_frac", 0.5, 0.49, flat(group(*map(output, "1123"))), max_answer_repeat_count=1),
        "occurs 2",
    ),
    "7 empty": (*batches(staged(sft("r")), staged(sft("")), min_reasoning_tokens=0), "is empty"),
    "7 cap": (*limit("max_output_tokens", 30, 29, staged(sft())), "cannot be ended"),
    "7 room": (
        *limit("recipe", {"train_max_output_tokens": 30}, {"train_max_output_tokens": 29}, staged(sft())),
        "cannot be ended",
    ),
    "8 file": (*limit("min_signal_rollouts", 2, 3, flat(group(), SILENT)), "2 of its rows carry a signal"),
    "8 stage": (*batches(staged(GRPO, sft(sft_weight=1e-9)), staged(GRPO, sft(sft_weight=0))), "stages[1] has no row"),
    "8 runs": (
        *batches(*(flat(group(*map(output, "123"), rewards=[1, 1, 0]), group_size=size) for size in (3, 2))),
        "0 of its rows",
    ),
    "8 norm": (*limit("min_step_norm", 0.5, 0.51, flat(global_norm_cap=0.5)), "under min_step_norm"),
    "9": (
        *limit("max_train_token_steps", 6 * ROW_TOKENS, 6 * ROW_TOKENS - 1, flat(group(), SILENT, steps=3)),
        "over the budget",
    ),
    "9 staged": (
        *limit("max_train_token_steps", 8 * ROW_TOKENS, 8 * ROW_TOKENS - 1, staged(GRPO, sft(), steps=2)),
        "over the budget",
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_admits_a_batch_at_its_limit_and_refuses_the_next(submit, rule):
    at, params_at, past, params_past, complaint = RULES[rule]
    assert_check(submit(at, **params_at), "batch.admission", "pass")
    report = submit(past, **params_past)
    assert_check(report, "batch.admission", "fail", complaint)
    assert_check(report, "batch.hash", "pass")


def test_only_what_is_kept_is_judged_but_every_shape_and_range_is(submit):
    """Trimming stops at the first group that is too large, although a later row would fit."""
    large = group("<|im_end|>", "b", "c", prompt="Too many.")
    batch = staged({"groups": [group(), large]}, sft("<|im_end|>"))
    for params in ({"max_rollouts": 4}, {"max_prompts": 1}):
        assert_check(submit(batch, **params), "batch.admission", "pass", "2 rollouts are admitted, 4 more being")
    assert_check(submit(batch, max_rollouts=5), "batch.admission", "fail", "groups[1].rollouts[0]")
    assert_check(submit(staged(GRPO, sft(steps=0)), max_prompts=1), "batch.admission", "fail", "stages[1].train.steps")


@pytest.mark.parametrize(
    ("batch", "params", "expected", "words"),
    [
        (flat() | {"note": "hello"}, {}, "doubt", "note is not a key"),
        (flat() | {"train": None}, {}, "doubt", "train is null"),
        (staged(GRPO | {"sft": None}), {}, "doubt", "stages[0].sft is null"),
        (flat() | {"version": "affine-batch-v5"}, {}, "unread", "does not know"),
        (flat(group(rewards=[1e300, 0])), {}, "unread", "too large"),
        (b'{"version": ', {}, "unread", "not valid JSON"),
        (flat(), {"recipe": {"kl": 0.1}}, "unread", "recipe.kl"),
        (flat(), {"max_context_tokens": None}, "unread", "max_context_tokens is missing"),
        (flat(rank=7), {"recipe": {"code_digest": "f" * 64}}, "doubt", "ffffffff"),
        (flat(rank=7), {"max_new_thing": 1}, "doubt", "max_new_thing"),
    ],
)
def test_what_we_do_not_know_never_accuses(submit, batch, params, expected, words):
    assert_check(submit(batch, **params), "batch.admission", expected, words)


def test_a_missing_param_does_not_hide_another_rules_fault(submit):
    report = submit(flat(), max_context_tokens=None, min_step_norm="none", max_train_token_steps=1)
    assert_check(report, "batch.admission", "fail", "over the budget")


@pytest.mark.parametrize(("code", "expected"), [("e4ae285f", "pass"), ("22b2d191", "doubt"), ("cac896e4", "fail")])
def test_a_cost_that_turns_on_the_system_turn_accuses_only_the_trainer_that_was_read(submit, code, expected):
    report = submit(flat(), recipe={"code_digest": code * 8}, max_train_token_steps=2 * ROW_TOKENS - 1)
    assert_check(report, "batch.admission", expected)


def test_an_early_trainer_is_accused_only_of_what_fails_with_and_without_a_system_turn(submit):
    early = {"code_digest": "e4ae285f" * 8}
    assert_check(submit(flat(), recipe=early, max_train_token_steps=1), "batch.admission", "fail", "over the budget")


def tokenizer_with_marks():
    """A letter and its mark merge only if the split pattern leaves them in one piece."""
    vocabulary = ["?", "q", "\u0301", MARKED, "\u0915", "\u093c", "\u0915\u093c"]
    merges = [("q", "\u0301"), ("\u0915", "\u093c")]
    tokenizer = Tokenizer(models.BPE({text: place for place, text in enumerate(vocabulary)}, merges, unk_token="?"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated")
    return tokenizer.to_str().encode()


@pytest.mark.parametrize(("text", "lengths"), [(MARKED, [1, 2]), ("\u0958", [1, 2]), ("q\u00e9", [2])])
def test_marks_count_as_letters_first_and_then_as_the_file_says(text, lengths):
    readings = tokens.readings(tokenizer_with_marks(), ["p"], [text], Progress(), [True])
    assert [read().outputs for read in readings] == [[length] for length in lengths]


def test_counts_do_not_depend_on_the_chunks(monkeypatch):
    monkeypatch.setattr(tokens, "CHUNK_CHARACTERS", 4)
    counter = tokens.Encoder(tokenizer_with_marks(), Progress())
    assert counter.lengths(["q" * length for length in (3, 0, 5, 1, 4)]) == [3, 0, 5, 1, 4]


@pytest.fixture
def marks(monkeypatch):
    monkeypatch.setattr(Weights, "needed_side_file", lambda *_: tokenizer_with_marks())


@pytest.mark.parametrize(("least", "expected"), [(20, "pass"), (40, "doubt"), (41, "fail")])
def test_both_split_patterns_are_tried_before_an_accusation(submit, marks, least, expected):
    batch = flat(group(MARKED * 20, MARKED * 30))
    assert_check(submit(batch, min_reasoning_tokens=least), "batch.admission", expected)


def test_a_reward_that_turns_on_the_split_pattern_only_doubts(submit, marks, task):
    """Under the file's own pattern the right answer is at the cap, where its grade is 0."""
    text = strictly(task.answer).replace("r" * 30, MARKED * 30)
    report = submit(flat(group(text, prompt=task.problem, rewards=[0])), max_output_tokens=len(text))
    assert_check(report, "batch.rewards", "doubt", "own split pattern")


def test_a_tokenizer_that_cannot_be_had_or_loaded_leaves_admission_undecided(run, submit, monkeypatch):
    for file in (run.site / "signed").iterdir():
        file.write_bytes(b"{}")
    assert_check(submit(flat()), "batch.admission", "unread", "SHA-256")
    monkeypatch.setattr(Weights, "needed_side_file", lambda *_: b"{}")
    assert_check(submit(flat()), "batch.admission", "unread", "cannot be loaded")


def test_a_known_tasks_reward_is_its_grade_within_the_tolerance(submit, task):
    def rewarded(*rewards, prompt=task.problem):
        return flat(group(strictly(task.answer), strictly(-1), "r" * 30, prompt=prompt, rewards=rewards))

    assert_check(submit(rewarded(1, 0, 0)), "batch.rewards", "pass", "3 outputs for 1 known task")
    assert_check(submit(rewarded(0.75, 0.25, 0), reward_tolerance=0.25), "batch.rewards", "pass")
    assert_check(submit(rewarded(0.75, 0, 0), reward_tolerance=0.24), "batch.rewards", "fail", "has reward 0.75")
    assert_check(submit(rewarded(0, 0, 0)), "batch.rewards", "fail", "rollouts[0]")
    assert_check(submit(rewarded(1, 0, 1)), "batch.rewards", "fail", "boxes nothing")
    with_system_text = rewarded(1, 1, 0, prompt=f"{SYSTEM_TEXT}\n\n{task.problem}")
    assert_check(submit(with_system_text), "batch.rewards", "fail", "boxes -1")
    assert_check(submit(rewarded(-7, 9, 3, prompt=task.problem + " ")), "batch.rewards", "skipped", "any reward")


def test_a_right_answer_at_the_cap_earns_nothing(submit, task):
    for length, expected in ((OUTPUT_CAP - 1, "pass"), (OUTPUT_CAP, "fail")):
        text = output(task.answer, 0).rjust(length, "r")
        assert_check(submit(flat(group(text, prompt=task.problem))), "batch.rewards", expected)


def test_an_answer_that_only_the_lenient_grader_passes_may_have_either_reward(submit, task):
    loose = group(*[output(task.answer) + " it is"] * 2, prompt=task.problem, rewards=[1, 0])
    assert_check(submit(flat(loose)), "batch.rewards", "pass", "2 outputs")


def test_an_sft_row_needs_a_known_task_and_its_answer(submit, task):
    assert_check(submit(staged(sft(output(task.answer), task.problem))), "batch.rewards", "pass")
    assert_check(submit(staged(sft(output(-1), task.problem))), "batch.rewards", "fail", "sft[0]")
    assert_check(submit(staged(sft())), "batch.rewards", "doubt", "no task that we have")


def test_too_few_known_prompts_only_doubt(run, submit):
    """In doubles, 0.28 of 25 is a little over 7."""
    prompts = [task.problem for task in run.pool.active[:7]] + [f"Mine, number {number}." for number in range(18)]
    batch = flat(*(group("r" * 20, prompt=prompt, rewards=[0]) for prompt in prompts))
    assert_check(submit(batch, min_pool_prompt_frac=0.28), "batch.rewards", "pass")
    assert_check(submit(batch, min_pool_prompt_frac=0.29), "batch.rewards", "doubt", "only 7")


def test_a_task_that_is_retired_or_is_only_the_users_word_never_accuses(run, submit, tmp_path):
    retired = next(task for task in run.pool.retired if task.answer.isdigit())
    assert_check(submit(flat(group(output(-1), prompt=retired.problem))), "batch.rewards", "doubt", "another answer")
    (run.site / "public/pool/reserve/MANIFEST.jsonl").unlink()
    assert_check(submit(flat(group(output(-1)))), "batch.recitation", "skipped", "--tasks")
    (tasks := tmp_path / "tasks.json").write_text(
        json.dumps([{"id": run.pool.active[0].id, "problem": PROMPT, "answer": "5"}])
    )
    assert_check(audit(run.site, depth="documents", tasks=tasks), "batch.rewards", "doubt", "boxes -1")


def test_a_reward_that_our_grader_cannot_settle(submit, task, monkeypatch):
    batch = flat(group(output(task.answer), output(r"\sqrt{2}"), prompt=task.problem, rewards=[1, 1]))
    grade_in_process(monkeypatch)
    assert_check(submit(batch), "batch.rewards", "fail", "rollouts[1]")
    rewritable = flat(group(output("x<1"), prompt=task.problem))
    assert_check(submit(rewritable), "batch.rewards", "doubt", "only in outline")
    grade_in_process(monkeypatch, Lost(timed_out=True))
    assert_check(submit(batch), "batch.rewards", "unread", "1 of 2 rewards", "ran out of time")
    hide_math_verify(monkeypatch)
    assert_check(submit(batch), "batch.rewards", "warn", "1 of 2 rewards", "pip install")


def test_recitation_is_of_other_prompts_tasks_and_only_doubts(run, tmp_path):
    problem = "one two three four five six seven eight nine"
    (run.site / "public/pool/reserve/MANIFEST.jsonl").unlink()
    (tasks := tmp_path / "tasks.json").write_text(
        json.dumps([{"id": run.pool.active[0].id, "problem": problem, "answer": "10"}])
    )
    recital = f"{problem.upper()}, 10 a b c"
    for prompt, most, expected, words in (
        (PROMPT, 0.25, "pass", "25.0% of it"),
        (PROMPT, 0.24, "doubt", "25.0% of"),
        (f"Repeat: {problem} 10", 0.01, "pass", "0.0% of it"),
        (PROMPT, None, "skipped", "no rule"),
    ):
        resubmit(run, flat(group(recital, prompt=prompt)), recite_max_share=most)
        assert_check(audit(run.site, depth="documents", tasks=tasks), "batch.recitation", expected, words)


@pytest.mark.parametrize(
    "save",
    [*SAVED_AS.values(), lambda text: json.dumps(json.loads(text), indent=4).encode()],
    ids=[*SAVED_AS, "pretty"],
)
def test_a_batch_that_was_saved_again_is_still_the_batch(run, save, tmp_path):
    file = batch_file(run.site)
    file.write_bytes(save(file.read_text() + "\n"))
    report = audit(run.site, depth="documents")
    assert_check(report, "batch.hash", "warn", "saved again")
    assert report.verdict == "consistent"
    assert_check(audit(run.site, depth="documents", batch=file.rename(tmp_path / "mine")), "batch.hash", "pass")


def test_a_batch_from_windows_survives_a_change_of_line_ends(run):
    resubmit(run, json.dumps(flat(), indent=3).replace("\n", "\r\n").encode())
    batch_file(run.site).write_text(json.dumps(flat(), indent=3))
    assert_check(audit(run.site, depth="documents"), "batch.hash", "warn", "saved again")


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: raw[:-20],
        lambda raw: b"",
        lambda raw: b"<html>Sign in</html>",
        lambda raw: raw.replace(b'"hotkey"', b'"hot"'),
        lambda raw: raw.replace(b'"reward": 1.0', b'"reward": null'),
        lambda raw: json.dumps(json.loads(raw), indent=2).replace("1.0", "1").encode(),
    ],
    ids=["cut short", "empty", "a page", "a key lost", "a null", "numbers respelled"],
)
def test_a_damaged_copy_of_a_batch_never_accuses(run, damage):
    file = batch_file(run.site)
    file.write_bytes(damage(file.read_bytes()))
    report = audit(run.site)
    assert_check(report, "batch.hash", "unread", "SHA-256 expected")
    assert report.verdict == "inconclusive"


def test_a_changed_batch_fails_its_hash_and_nothing_else(run, serve):
    file = batch_file(run.site)
    file.write_bytes(file.read_bytes().replace(b"0.25", b"0.35"))
    assert [failed(audit(source)) for source in (run.site, serve(run.site).url)] == [{"batch.hash"}] * 2


def test_an_absent_batch_can_be_given(cli, run, tmp_path):
    mine = batch_file(run.site).rename(tmp_path / "mine.json")
    command = ["round", 1, "--depth", "weights", "--source", run.site, "--json"]
    ran = cli(*command)
    assert (ran.code, "--batch" in ran.check("batch.hash")["detail"], ran.check("fold.weights")["status"]) == (
        3,
        True,
        "pass",
    )
    ran = cli(*command, "--batch", mine)
    assert (ran.code, str(mine) in ran.report["inputs"]) == (0, True)
    mine.write_text(json.dumps(load(mine) | {"hotkey": "mine"}))
    cli(*command, "--batch", mine).assert_refused("mine.json", "SHA-256 expected")


def accepts(read):
    try:
        read()
    except (InputError, CannotRunError):
        return False
    return True


def variants(batch):
    yield batch
    yield from (batch | {"version": f"affine-batch-v{number}"} for number in range(6))
    yield from (batch | {key: value} for key, value in (GRPO | staged(GRPO)).items())
    for path, value in fields(batch):
        extended = [value | {"extra": 1}] if isinstance(value, dict) else []
        for other in (DELETE, None, True, 3, 1e300, "text", " \n", [], [1], {}, *extended):
            change(variant := json.loads(json.dumps(batch)), path, other)
            yield variant


@pytest.mark.parametrize("batch", [flat(rank=8), staged(GRPO, sft(steps=2))], ids=["flat", "staged"])
def test_the_reader_and_the_schema_accept_the_same_shapes(batch):
    verdicts = set()
    for variant in (*variants(batch), [], None):
        is_read = accepts(lambda variant=variant: read_batch(variant, "batch"))
        assert is_read == accepts(lambda variant=variant: validate("lora-batch", variant, "batch")), variant
        verdicts.add(is_read)
    assert verdicts == {True, False}
