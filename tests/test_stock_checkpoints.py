"""Checkpoints as their makers publish them, against what transformers makes of the same files."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import replay
from replay.checkpoints.folders import open_folder
from replay.engine.settings import Settings
from replay.hashing import digest, file_sha256
from replay.models.model import Model
from replay.progress import Progress
from simulator.models import VOCABULARY, make_checkpoint
from simulator.publisher import LIVELY, start
from tests.helpers import checkpoint, edit, failed, load, turn_file
from tests.test_models import SMALL_TILES, assert_matches, oracle, ours, random_row

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


def resaved(folder, alter):
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(shard).items()}
        shard.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    save_file(alter(tensors), folder / "model.safetensors", {"format": "pt"})
    return folder


def off_grid(tensor, dtype):
    """Values that bf16 cannot hold."""
    return (tensor.float() * (1 + 0.003 * torch.randn(tensor.shape))).to(dtype)


def in_type(dtype, only=""):
    return lambda tensors: {n: off_grid(t, dtype) if only in n else t for n, t in tensors.items()}


def with_draft_head(tensors):
    return tensors | {"mtp.fc.weight": torch.ones(4, 4).bfloat16()}


def stored_twice(tensors):
    return tensors | {OUTPUT: tensors[EMBEDDING].clone()}


def assert_loads_as_transformers(folder, row):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    names = Model.of(open_folder(folder, Progress())).tensors
    assert len(names) == len(list(model.parameters()))
    expected = oracle(model, {name: model.get_parameter(name) for name in names}, row)
    found = ours(folder, row, Settings(forced_tiling=SMALL_TILES))
    assert_matches(found, expected)
    return found[1]


@pytest.mark.parametrize(
    ("family", "tied", "alter"),
    [
        ("llama", False, in_type(torch.float32)),
        ("qwen2", True, in_type(torch.float16)),
        ("qwen3_5_text", False, lambda tensors: with_draft_head(in_type(torch.float32, "A_log")(tensors))),
        ("qwen3", True, stored_twice),
        ("qwen3", True, lambda tensors: tensors | {OUTPUT: tensors[EMBEDDING].flip(0)}),
        ("qwen3", True, lambda tensors: {OUTPUT if name == EMBEDDING else name: t for name, t in tensors.items()}),
    ],
    ids=["F32", "F16", "mixed types and mtp", "tied, stored twice", "tied, but two matrices", "tied, as the output"],
)
def test_stock_files_give_the_gradient_that_transformers_gives(tmp_path, family, tied, alter):
    folder = make_checkpoint(tmp_path / "model", family, tied=tied, initializer_range=0.1)
    assert_loads_as_transformers(resaved(folder, alter), random_row(70))


@pytest.mark.parametrize(("tied", "pad"), [(False, 5), (True, 5), (False, -1)])
def test_the_pad_row_gets_no_gradient_from_the_lookup(tmp_path, tied, pad):
    folder = make_checkpoint(tmp_path / "model", "llama", tied=tied)
    edit(folder / "config.json", "pad_token_id", pad)
    row = random_row(70)
    row.tokens[::7] = pad % VOCABULARY
    gradient = assert_loads_as_transformers(folder, row)[EMBEDDING].reshape(VOCABULARY, -1)
    assert np.any(gradient[pad]) == tied


def republish(site, role, alter):
    """Turn 1 with its head or candidate saved another way, under the id that this gives it."""
    folder = resaved(checkpoint(site, 1, role), alter)
    files = {path.name: file_sha256(path) for path in folder.iterdir()}
    new_id = digest(files)
    if role == "output_checkpoint":
        edit(turn_file(site, 1), "candidate.files_sha256", files)
    turn_file(site, 1).write_text(turn_file(site, 1).read_text().replace(folder.name, new_id))
    return str(folder)


def planted_in_the_copy(tensors):
    tensors = stored_twice(tensors)
    tensors[OUTPUT][3, 3] += 1
    return with_draft_head(tensors)


def stock(tensors):
    return with_draft_head(stored_twice(tensors))


@pytest.mark.parametrize(
    ("of_head", "of_candidate", "weights_check", "status"),
    [
        (stock, stock, "weights.frozen", "pass"),
        (stock, dict, "weights.tensors", "warn"),
        (stock, planted_in_the_copy, "weights.frozen", "fail"),
    ],
)
def test_a_turn_on_a_stock_head(tmp_path, of_head, of_candidate, weights_check, status):
    run = start(tmp_path, "qwen3", tied=True)
    run.publish(1, run.trainer(LIVELY))
    head = republish(run.site, "input_checkpoint", of_head)
    candidate = republish(run.site, "output_checkpoint", of_candidate)
    report = replay.audit_turn(1, run.site, head=head, candidate=candidate, out=tmp_path / "out")
    # The miners' documents still name the old head, so only the checks of weights mean anything here.
    assert report.check(weights_check).status == status
    assert {each for each in failed(report) if each.startswith("weights.")} <= {weights_check}
    assert report.check("weights.agreement").status == "pass"
    replayed = load_file(tmp_path / "out/model.safetensors")
    assert torch.equal(replayed[OUTPUT], replayed[EMBEDDING])
    assert load(tmp_path / "out/config.json")["tie_word_embeddings"]


def test_a_head_with_fp32_tensors_is_stepped_in_their_own_type(tmp_path):
    run = start(tmp_path, "qwen3")
    run.publish(1, run.trainer(LIVELY))
    head = republish(run.site, "input_checkpoint", lambda t: t | {"model.norm.weight": t["model.norm.weight"].float()})
    candidate = republish(run.site, "output_checkpoint", dict)
    report = replay.audit_turn(1, run.site, head=head, candidate=candidate, out=tmp_path / "out")
    assert (report.check("weights.tensors").status, report.check("weights.tensors").undecided) == ("warn", True)
    old, new = (load_file(f"{each}/model.safetensors")["model.norm.weight"] for each in (head, tmp_path / "out"))
    assert new.dtype == torch.float32
    assert 0 < (new - old).abs().max() <= 1.1 * LIVELY.lr
