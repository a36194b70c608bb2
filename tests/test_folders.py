"""Model folders as people have them, against what transformers loads from the same files."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import replay
from replay.checkpoints import folders
from replay.checkpoints.folders import open_folder, open_master
from replay.checkpoints.writing import rewrite
from replay.errors import HashMismatchError, InputError
from replay.progress import Progress
from replay.publishers.trl import pins
from simulator.models import make_checkpoint
from simulator.wire import folder_hashes, named
from tests.helpers import checkpoint, edit, load
from tests.test_weights import republish

INDEX = "model.safetensors.index.json"
SIDECAR = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        "


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("folders") / "model", "llama")
    assert len(shards(folder)) > 1
    return folder


@pytest.fixture
def folder(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "model")


def shards(folder):
    return sorted(folder.glob("model-0*.safetensors"))


def all_tensors(folder):
    return {name: tensor.clone() for shard in shards(folder) for name, tensor in load_file(shard).items()}


def other_model(file):
    """Adds a file that holds the whole model with other values."""

    def add(folder):
        save_file({name: tensor + 1 for name, tensor in all_tensors(folder).items()}, folder / file, {"format": "pt"})

    return add


def patch(file):
    """The index sends one tensor to a new file, and the old copy stays."""

    def add(folder):
        name = next(name for name in load(folder / INDEX)["weight_map"] if name.endswith("norm.weight"))
        save_file({name: all_tensors(folder)[name] + 1}, folder / file)
        edit(folder / INDEX, ["weight_map", name], file)

    return add


def sidecar(folder):
    (folder / f"._{shards(folder)[0].name}").write_bytes(SIDECAR)


def stale_index(folder):
    other_model("model.safetensors")(folder)
    for shard in shards(folder):
        shard.unlink()


def named_by_config(folder):
    other_model("chosen.safetensors")(folder)
    edit(folder / "config.json", "transformers_weights", "chosen.safetensors")


def master_beside_one_file(folder):
    other_model("fp32-master.safetensors")(folder)
    stale_index(folder)
    (folder / INDEX).unlink()


@pytest.mark.parametrize(
    ("alter", "warning"),
    [
        (other_model("consolidated.safetensors"), "consolidated.safetensors"),
        (other_model("model.safetensors"), "model.safetensors comes first"),
        (other_model("adapter_model.safetensors"), "adapter_model.safetensors"),
        (patch("patch.safetensors"), "is read from patch.safetensors"),
        (patch("a-patch.safetensors"), "the index names that one"),
        (sidecar, "._model-"),
        (stale_index, f"{INDEX} is ignored"),
        (named_by_config, "model-00001"),
        (master_beside_one_file, "fp32-master.safetensors"),
    ],
)
def test_a_folder_holds_what_transformers_loads_from_it(folder, alter, warning):
    alter(folder)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()
    opened = open_folder(folder, Progress())
    assert opened.tensors.keys() == expected.keys()
    assert all((tensor.whole() == expected[name].numpy()).all() for name, tensor in opened.tensors.items())
    assert warning in "; ".join(opened.oddities)
    assert pins.open_checkpoint(str(folder), Progress(), offline=True).tensors == opened.tensors
    assert rewrite(opened, lambda tensor: [tensor.bits()]) == opened.files


def test_an_adapter_is_read_on_top_of_its_model(folder):
    save_file({"q_proj.lora_A.weight": torch.ones(2, 2)}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    assert open_folder(folder, Progress()).tensors.keys() == {*all_tensors(folder), "q_proj.lora_A.weight"}


@pytest.mark.parametrize("index", [None, '{"weight_map": {"x": "gone.safetensors"}}', "{"])
def test_shards_without_a_usable_index_are_still_read(folder, index):
    other_model("fp32-master.safetensors")(folder)
    (folder / INDEX).unlink()
    if index:
        (folder / INDEX).write_text(index)
    assert {tensor.path for tensor in open_folder(folder, Progress()).tensors.values()} == set(shards(folder))


def without_index(folder):
    (folder / INDEX).unlink()
    return folder


@pytest.mark.parametrize(
    ("alter", "words"),
    [
        (lambda folder: shards(folder)[0].unlink(), "names model-00001.*which it lacks"),
        (lambda folder: shards(without_index(folder))[0].unlink(), "of the . shards"),
        (lambda folder: (without_index(folder) / "pytorch_model.bin").touch(), "pytorch_model.bin"),
        (lambda folder: edit(folder / "config.json", "transformers_weights", "../x.safetensors"), "transformers_we"),
        (lambda folder: shards(folder)[0].write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
    ],
)
def test_a_folder_that_lacks_part_of_its_model_is_refused(folder, alter, words):
    alter(folder)
    with pytest.raises(InputError, match=words):
        assert open_folder(folder, Progress()).tensors


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize(
    ("own", "strays"),
    [
        ([], ["README.md", "LICENSE", ".gitattributes", ".DS_Store", "trainer_state.json", "optimizer.pt"]),
        ([], ["special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja"]),
        (["preprocessor_config.json"], ["README.md", "LICENSE", "args.json", "._config.json", "master.safetensors"]),
        (["README.md", "modeling.py"], ["LICENSE", "notes.txt", ".gitattributes"]),
        (["README.md", ".gitattributes", "extra.safetensors", "training_args.bin"], []),
        ([], ["model.safetensors", "adapter_config.json", "adapter_model.safetensors"]),
    ],
)
def test_an_id_is_found_among_strays(folder, own, strays, is_listed):
    for name in own:
        (folder / name).write_text(name)
    files = folder_hashes(folder)
    for name in strays:
        (folder / name).write_text(name)
    opened = open_folder(folder, Progress(), named(files), files if is_listed else None)
    assert (opened.files, set(opened.strays)) == (files, set(strays))


def test_stray_weights_are_not_hashed(folder, monkeypatch):
    wanted = named(folder_hashes(folder))
    other_model("fp32-master.safetensors")(folder)
    hashed = []
    file_sha256 = folders.file_sha256
    monkeypatch.setattr(folders, "file_sha256", lambda path: hashed.append(path.name) or file_sha256(path))
    assert sorted(open_folder(folder, Progress(), wanted).files) == sorted(hashed)


def to_crlf(folder):
    (folder / "config.json").write_bytes((folder / "config.json").read_bytes().replace(b"\n", b"\r\n"))


def cut(length):
    return lambda folder: shards(folder)[0].write_bytes(shards(folder)[0].read_bytes()[:length])


@pytest.mark.parametrize(
    ("alter", "words"),
    [(to_crlf, "config.json: .*CRLF"), *((cut(length), "model-00001.*cut short") for length in (0, 20, -9))],
)
def test_damage_is_named_with_its_cause(folder, alter, words):
    files = folder_hashes(folder)
    alter(folder)
    for listed in (files, None):
        with pytest.raises(InputError, match=words):
            open_folder(folder, Progress(), named(files), listed)
    with pytest.raises(HashMismatchError, match=words):
        folders.open_published(folder, files, Progress())


def test_a_master_is_found_beside_its_model(folder):
    other_model("fp32-master-00001-of-00001.safetensors")(folder)
    other_model("listed.safetensors")(folder)
    (folder / "._fp32-master-00001-of-00001.safetensors").write_bytes(SIDECAR)
    assert list(open_master(folder, Progress()).files) == ["fp32-master-00001-of-00001.safetensors"]
    assert list(open_master(folder, Progress(), ["listed.safetensors"]).files) == ["listed.safetensors"]


def test_a_turn_takes_untidy_folders(cli, site, tmp_path):
    head = shutil.copytree(checkpoint(site, 4), tmp_path / "head")
    shutil.copy(
        site / "k1/fp32-master" / checkpoint(site, 4).name / "master.safetensors", head / "my-master.safetensors"
    )
    sidecar(head)
    # More than any guess leaves out, so the published list is needed.
    for name in ("chat_template.jinja", "tokenizer_config.json", "vocab.json", "adapter_config.json"):
        (head / name).write_text("{}")
    words = ("turn", 4, "--source", site, "--depth", "weights", "--head", head, "--master", head)
    assert cli(*words, "--json").check("weights.bounds")["status"] == "pass"
    (head / "generation_config.json").write_text("{}")
    cli(*words).assert_refused("checkpoint id expected", "generation_config.json has another SHA-256")


def planted_in_one_file(folder):
    """Honest shards under their index, and beside them the file that transformers prefers."""
    other_model("model.safetensors")(folder)


def planted_under_the_index(folder):
    """A tensor in a later shard than the one that the index names for it."""
    first, *_, last = shards(folder)
    name = next(name for name in load_file(first) if "visual" not in name)
    tensors = {key: tensor.clone() for key, tensor in load_file(last).items()}
    save_file(tensors | {name: load_file(first)[name] + 1}, last)


def planted_for_another_loader(folder):
    """The index names a planted copy, but transformers loads the honest one."""
    patch("a-patch.safetensors")(folder)


@pytest.mark.parametrize(
    ("alter", "check_id", "status", "undecided"),
    [
        (planted_in_one_file, "weights.bounds", "fail", False),
        (planted_under_the_index, "weights.bounds", "fail", False),
        (planted_for_another_loader, "weights.files", "fail", False),
        (other_model("consolidated.safetensors"), "weights.files", "warn", True),
        (other_model("._hidden.safetensors"), "weights.files", "warn", True),
        (sidecar, "weights.files", "warn", False),
    ],
)
def test_a_candidate_carries_no_weights_in_silence(site, alter, check_id, status, undecided):
    republish(site, 1, alter)
    found = replay.audit_turn(1, site, depth="weights").check(check_id)
    assert (found.status, found.undecided) == (status, undecided), found.detail
