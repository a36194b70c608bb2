"""Records as people have them: cut short, moved, saved again, or written by another program."""

import json
import shutil
from functools import cache
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import replay
from replay.hashing import file_sha256
from simulator import grpo
from simulator.grpo import LORA, GrpoRun
from tests.helpers import DELETE, ROOT, SAVED_AS, change, edit, failed, load, python, undecided
from tests.test_inputs import fields

SHIPPED = ROOT / "fixtures/trl"
FILES = sorted(path.name for path in (SHIPPED / "2").iterdir())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SHIPPED, tmp_path / "record")


def rewrite(step, name, alter):
    """As another program would have written it, with its hash in order."""
    tensors = {key: value.clone() for key, value in load_file(step / name).items()}
    alter(tensors)
    save_file(tensors, step / name)
    edit(
        step / "step.json", ["files", name], {"sha256": file_sha256(step / name), "bytes": (step / name).stat().st_size}
    )


def test_continuity_is_no_pass_if_the_step_before_trained_other_tensors(folder):
    def rename(tensors):
        for key in list(tensors):
            tensors[f"other.{key}"] = tensors.pop(key)

    for name in ("weights-before", "weights-after", "moments-after"):
        rewrite(folder / "1", f"{name}.safetensors", rename)
    report = replay.audit_step(folder / "2", depth="weights")
    for check in map(report.check, ("continuity.weights", "continuity.moments")):
        assert (check.status, check.detail) == ("skipped", "step 1 trained none of this step's tensors")
    assert report.verdict == "consistent"


def test_the_shipped_record_passes_with_neither_trl_nor_transformers(tmp_path):
    trainers = "{'trl', 'peft', 'transformers'} & set(sys.modules)"
    script = f"import replay, sys; print(replay.audit_step(sys.argv[1]).verdict, {trainers})"
    assert python("-c", script, SHIPPED).stdout == "consistent set()\n"
    script = (
        "import replay, sys; print(replay.audit_step(sys.argv[1], depth='weights').verdict, 'torch' in sys.modules)"
    )
    assert python("-c", script, SHIPPED).stdout == "consistent False\n"


def test_the_report_page_and_junit(cli, folder, tmp_path):
    rewrite(folder / "2", "gradient.safetensors", lambda tensors: tensors["model.norm.weight"].neg_())
    ran = cli("step", folder, "--json", "--junit", tmp_path / "junit.xml", "--html", tmp_path / "page.html")
    assert (ran.code, ran.report["counts"]) == (1, {"consistent": 1, "mismatch": 1})
    assert "The first wrong stage is gradient" in (tmp_path / "page.html").read_text()
    cases = ElementTree.parse(tmp_path / "junit.xml").findall(".//failure/..")
    assert [(case.get("classname"), case.get("name")) for case in cases] == [
        ("step 2", "gradient"),
        ("step 2", "optimizer"),
    ]
    root = ElementTree.parse(tmp_path / "junit.xml").getroot()
    for whole in (root, *root):
        parts = [float(each.get("time")) for each in whole]
        assert float(whole.get("time")) == pytest.approx(sum(parts), abs=0.01)
    assert "model.norm.weight" in cli("step", folder / "2/step.json").out


@pytest.mark.parametrize("name", FILES)
def test_a_missing_or_cut_file_is_one_line(cli, folder, tmp_path, name):
    raw = (folder / "2" / name).read_bytes()
    (folder / "2" / name).write_bytes(raw[: len(raw) // 2])
    cli("step", folder / "2").assert_refused(name, "copy the whole step again")
    cli("step", SHIPPED, "--against", folder).assert_refused(name)
    (folder / "2" / name).unlink()
    cli("step", folder, "--junit", tmp_path / "junit.xml").assert_refused(name, "missing", "1 consistent")
    assert name in ElementTree.parse(tmp_path / "junit.xml").find(".//error").get("message")


@pytest.mark.parametrize("name", [name for name in FILES if name != "step.json"])
def test_a_rotten_file_never_accuses(cli, folder, name):
    raw = (folder / "2" / name).read_bytes()
    (folder / "2" / name).write_bytes(raw[:-1] + bytes([raw[-1] ^ 0x40]))
    cli("step", folder / "2").assert_refused(name, "SHA-256")


def test_a_damaged_file_neither_erases_a_fault_nor_buys_a_pass(cli, folder):
    rewrite(folder / "1", "batch.safetensors", lambda tensors: tensors["0.advantages"].neg_())
    path = folder / "1/weights-after.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"\1\1\1\1")
    assert "advantages.values" in failed(replay.audit_step(folder / "1"))
    assert undecided(replay.audit_step(folder / "2")) == {"continuity.weights", "continuity.moments"}
    (folder / "2/step.json").unlink()
    assert cli("step", folder).code == 1


def test_a_step_of_another_run_is_not_held_against_its_neighbour(folder):
    rewrite(folder / "1", "weights-after.safetensors", lambda tensors: tensors["model.norm.weight"].neg_())
    assert failed(replay.audit_step(folder / "2")) == {"continuity.weights"}
    edit(folder / "1/step.json", "run", "another")
    assert replay.audit_step(folder / "2").verdict == "consistent"


def test_paths_that_hold_no_record(cli, folder, tmp_path):
    cli("step", tmp_path / "absent").assert_refused("no such folder")
    cli("step", ROOT / "schemas").assert_refused("holds no recorded step")
    cli("step", folder, "--junit", tmp_path).assert_refused("--junit")
    edit(folder / "1/step.json", "version", 2)
    cli("step", folder / "1").assert_refused("version is 2", "upgrade")
    edit(folder / "1/step.json", "version", "1")
    cli("step", folder / "1").assert_refused('version is "1", not a number')


@pytest.mark.parametrize("form", SAVED_AS)
def test_an_index_saved_again_gives_the_same_checks(folder, form):
    (folder / "2/step.json").write_bytes(SAVED_AS[form]((SHIPPED / "2/step.json").read_text()))
    saved, clean = (replay.audit_step(each / "2", depth="weights") for each in (folder, SHIPPED))
    assert saved.checks == clean.checks


def test_a_base_model_that_moved(cli, record, tmp_path):
    model = grpo.make_model(tmp_path / "model")
    folder = record(GrpoRun({"max_steps": 1}, LORA), model=model)
    moved = shutil.move(model, tmp_path / "moved")
    cli("step", folder).assert_refused("base model cannot be found", "--base")
    cli("step", folder, "--base", grpo.make_model(tmp_path / "other", seed=1)).assert_refused("other values", "--base")
    assert [cli("step", folder, *flags).code for flags in (["--base", moved], ["--depth", "weights"])] == [0, 0]


@pytest.mark.parametrize(
    ("name", "alter", "words"),
    [
        ("batch", lambda tensors: tensors.pop("1.loss"), "1.loss is missing"),
        ("batch", lambda tensors: tensors.update({"0.advantages": tensors["0.advantages"][:1]}), "has shape [1]"),
        ("batch", lambda tensors: tensors["0.completion_ids"].fill_(9999), "outside the vocabulary"),
        ("weights-after", lambda tensors: tensors.popitem(), "every tensor that trains"),
        ("gradient", lambda tensors: tensors.update(stray=tensors.pop("model.norm.weight")), "stray"),
        ("moments-before", lambda tensors: tensors.pop("model.norm.weight.step"), "both moments and one step"),
    ],
)
def test_a_record_that_breaks_the_format_is_named(cli, folder, name, alter, words):
    rewrite(folder / "2", f"{name}.safetensors", alter)
    edit(folder / "2/step.json", "generations.0.completion_sha256", DELETE)
    cli("step", folder / "2").assert_refused(f"{name}.safetensors", words)


def test_the_least_that_another_trainer_must_write(folder):
    index = load(folder / "2/step.json")
    schema = load(ROOT / "schemas/step.schema.json")
    least = {key: index[key] for key in schema["required"]}
    least["settings"] = {key: index["settings"][key] for key in schema["properties"]["settings"]["required"]}
    least["runtime"] = {"mixed_precision": "bf16"}
    least["optimizer"] = {key: index["optimizer"][key] for key in ("class", "groups")}
    (folder / "2/step.json").write_text(json.dumps(least))
    optional = ("per_token_logps", "per_token_logps_grad", "num_items_in_batch")
    rewrite(
        folder / "2", "batch.safetensors", lambda tensors: [tensors.pop(f"{n}.{key}") for n in "01" for key in optional]
    )
    assert replay.audit_step(folder / "2").verdict == "consistent"


@cache
def index_paths():
    """Every field of a step.json, but for the settings that the schema does not name."""
    index = load(SHIPPED / "2/step.json")
    schema = json.dumps(load(ROOT / "schemas/step.schema.json"))
    used = [("settings", key) for key in index["settings"] if key in schema]
    return [path for path, _ in fields(index | {"settings": {}})] + used


@settings(max_examples=150)
@given(st.data())
def test_no_value_in_an_index_gives_a_traceback(cli, folder, data):
    index = load(SHIPPED / "2/step.json")
    value = data.draw(st.sampled_from([DELETE, None, 0, -1, 1e99, 2**40, "", "x", [], [[]], {}, {"a": 1}, True]))
    change(index, list(data.draw(st.sampled_from(index_paths()))), value)
    (folder / "2/step.json").write_text(json.dumps(index))
    ran = cli("step", folder / "2", "--json", "--depth", data.draw(st.sampled_from(["weights", "weights", "full"])))
    assert "a fault in grpo-replay" not in ran.err
    assert ran.code == 2 or ran.report["verdict"]
