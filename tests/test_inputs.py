"""Files as people save them, and as a cheat might change them."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import replay
from replay import jsontext
from replay.checkpoints.folders import open_folder
from replay.errors import InputError
from replay.models.model import Model
from replay.progress import Progress
from simulator.batches import Reply, Task
from simulator.models import make_checkpoint
from simulator.publisher import LIVELY, start
from tests.helpers import DELETE, SAVED_AS, change, edit, fields, load, other_hex, round_file, turn_file


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_a_reveal_saved_in_any_ordinary_way_reads_the_same(site, tmp_path, saved_as):
    (file := tmp_path / "my reveal.json").write_bytes(
        SAVED_AS[saved_as](json.dumps(load(site / "gate/reveal/1.json"), indent=1))
    )
    report = replay.verify_gate(file)
    assert (report.verdict, report.sections["gate"]) == ("consistent", replay.verify_gate(1, site).sections["gate"])


@pytest.mark.parametrize("epoch", ["1", "e1", "E001", "simulated-run-e000001"])
def test_an_epoch_in_any_spelling(cli, site, epoch):
    assert cli("verify", "gate-reveal", epoch, "--source", f"{site}/", "--json").report["epoch"] == 1


def test_latest_and_the_environments_source(cli, site, monkeypatch):
    monkeypatch.setenv("REPLAY_SOURCE", str(site))
    assert cli("turn", "latest", "--depth", "documents", "--json").report["epoch"] == 6
    cli("turn", 99).assert_refused("turns from 1 to 6")
    cli("turn", "soon").assert_refused("not an epoch")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("<!DOCTYPE html><title>502</title>", "an HTML page"),
        ('{"epoch": 1, "epoch": 2}', "duplicate key 'epoch'"),
        ('{"training": {"objective_loss": NaN}}', "training.objective_loss is NaN"),
        ('{"a": 1e999}', "a is Infinity"),
        ('{"epoch": 1', "not valid JSON at line 1"),
        ("[" * 100_000, "nested deeper"),
        ("", "empty"),
        ('{"schema": "sn120-k1-transparency-v1", "epoch": "one"}', 'epoch is "one"'),
    ],
)
def test_a_malformed_turn_is_one_line(cli, site, content, words):
    turn_file(site, 1).write_text(content)
    cli("turn", 1, "--source", site).assert_refused("turn.json", words)


def test_an_oversized_file_is_refused_unread(cli, site):
    with turn_file(site, 1).open("wb") as file:
        file.truncate(jsontext.MAX_DOCUMENT_BYTES + 1)
    cli("turn", 1, "--source", site).assert_refused("larger than the limit")


def test_a_token_outside_the_vocabulary_is_named(cli, tmp_path):
    run = start(tmp_path, "llama")
    trainer = run.trainer(LIVELY, sizes=(2,))
    assert trainer.honest
    task = trainer.tasks[0]
    trainer.tasks = [
        Task(0, "", task.prompt, [Reply("", [5000, *r.tokens[1:]], r.outcome, r.score, False) for r in task.replies])
    ]
    run.publish(1, trainer)
    cli("turn", 1, "--source", run.site).assert_refused("/docs/0-", "output[0] is token id 5000")


@pytest.mark.parametrize(
    ("alter", "words"),
    [
        (lambda tensors, _: tensors.pop("model.norm.weight"), "missing tensor model.norm.weight"),
        (lambda tensors, _: tensors.update({"model.extra": torch.zeros(1).bfloat16()}), "extra tensor model.extra"),
        (lambda tensors, _: tensors.update({"model.norm.weight": torch.zeros(3).bfloat16()}), r"has shape \[3\]"),
        (lambda tensors, _: tensors.update({"model.norm.weight": torch.zeros(64).int()}), "is I32"),
        (lambda _, config: edit(config, "model_type", "mamba"), "config.json: model_type is 'mamba'"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named(tmp_path, alter, words):
    folder, tensors = make_checkpoint(tmp_path / "model", "llama"), {}
    for shard in folder.glob("*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(shard).items()}
        shard.unlink()
    alter(tensors, folder / "config.json")
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=words):
        Model.of(open_folder(folder, Progress()))


def reveal_file(site, epoch):
    return site / f"gate/reveal/{epoch}.json"


FILES = [
    (turn_file, 1),
    (turn_file, 4),
    (turn_file, 5),
    (reveal_file, 1),
    (reveal_file, 3),
    (round_file, 3),
    (round_file, 4),
]
ODD_VALUES = [
    DELETE,
    None,
    True,
    0,
    -1,
    1,
    2**62,
    10**400,
    1e-320,
    1e99,
    -0.5,
    "",
    "\ud800[/x]",
    "ab" * 32,
    [],
    [[]],
    {},
    {"a": 1},
]


def outcome(site, file, epoch, path, value, depth):
    original = file.read_bytes()
    change(data := json.loads(original), path, value)
    file.write_text(json.dumps(data))
    try:
        return json.loads(json.dumps(replay.audit_turn(epoch, site, depth=depth).to_dict(), allow_nan=False))["verdict"]
    except replay.ReplayError:
        return "refused"
    finally:
        file.write_bytes(original)


@settings(max_examples=400)
@given(st.sampled_from(FILES), st.integers(0, 10**4), st.sampled_from(ODD_VALUES))
def test_no_mutation_gives_a_traceback(site, target, place, value):
    file = target[0](site, target[1])
    paths = [path for path, _ in fields(load(file))]
    verdict = outcome(site, file, target[1], paths[place % len(paths)], value, "weights")
    assert verdict in ("consistent", "mismatch", "inconclusive", "refused")


FEEDS_NO_CHECK = {
    *(
        "learning_rate",
        "loss_agg_mode",
        "decided_at",
        "received_at",
        "url",
        "published",
        "seeded",
        "commitment_matches",
    ),
    *("uid", "hotkey", "reg_block", "queue_rule", "queue_position", "run_id", "max_rows", "slot"),
}
NEEDS_THE_MODEL = {"actor_logprob_mean", "preclip_gradient_norm", "raw_update_norm", "derail_index"}


@pytest.mark.parametrize("file", [turn_file, reveal_file])
def test_changing_a_value_that_feeds_a_check_never_passes(tmp_path, file):
    run = start(tmp_path, "llama")
    run.publish(1, run.trainer(LIVELY, sizes=(4, 4)))
    shutil.rmtree(tmp_path / "head")
    survivors = []
    for path, value in fields(load(file(run.site, 1))):
        if isinstance(value, str | int | float) and path[-1] not in FEEDS_NO_CHECK | NEEDS_THE_MODEL:
            new = (
                "0" + value[1:]
                if path[-1] == "revealed_after"
                else other_hex(value)
                if isinstance(value, str)
                else not value
                if isinstance(value, bool)
                else 2 * value + 1
            )
            if outcome(run.site, file(run.site, 1), 1, path, new, "weights") == "consistent":
                survivors.append(path)
    assert not survivors, survivors
