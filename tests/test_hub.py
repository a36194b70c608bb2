"""Hub addresses and the Hub's cache. The client's two calls that would go out are replaced."""

import errno
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from replay.audit import disk
from replay.checkpoints import sources
from replay.errors import InputError, SourceError
from replay.progress import Progress
from replay.sources.hub import HubRepository
from replay.store.store import Store

COMMIT = "c" * 40


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def write_model(folder):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "address",
    [
        "a/b",
        "models/a/b/",
        "datasets/a/b@v1",
        "a/b/checkpoint-200",
        "a/b@main/runs/checkpoint-200",
        "a/b@refs%2Fpr%2F1",
        "a/b@refs/pr/1/final",
        "a/b@feature%2Fx",
        "a/b/at@home",
    ],
)
def test_an_address_means_what_it_means_to_the_hubs_client(address):
    ours = HubRepository.parse(f"hf://{address}")
    theirs = huggingface_hub.parse_hf_uri(f"hf://{address}")
    assert (ours.kind, ours.name, ours.revision) == (theirs.type, theirs.id, theirs.revision)
    assert (ours.subfolder, huggingface_hub.parse_hf_uri(str(ours))) == (theirs.path_in_repo, theirs)


@pytest.mark.parametrize("address", ["", "gpt2", "datasets/a", "a@main/b", "a/b/../c"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InputError, match="write hf://owner/name"):
        HubRepository.parse(f"hf://{address}")


def test_the_hubs_own_offline_switch_uses_its_cache(cli, cache, tmp_path):
    folder = write_model(cache / "models--a--b/snapshots" / COMMIT / "final")
    (cache / "models--a--b/refs").mkdir()
    (cache / "models--a--b/refs/main").write_text(COMMIT)
    assert cli("diff", "hf://a/b@main/final", folder, "--source", tmp_path, "--json").report["verdict"] == "exact"
    cli("diff", "hf://a/other", folder, "--source", tmp_path).assert_refused("not in the Hub cache")


def test_only_the_model_is_downloaded_and_into_the_hubs_cache(cli, cache, tmp_path, monkeypatch):
    remote = write_model(tmp_path / "remote")
    (remote / "README.md").write_text("a card")
    (remote / "consolidated.safetensors").write_bytes(bytes(10**4))
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()

    def download(*_, allow_patterns, **__):
        for name in allow_patterns:
            shutil.copy(remote / name, snapshot)
        return snapshot

    files = [SimpleNamespace(rfilename=path.name, size=path.stat().st_size) for path in remote.iterdir()]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(
        huggingface_hub.HfApi, "repo_info", lambda *_, **__: SimpleNamespace(siblings=files, sha=COMMIT)
    )
    source = sources.from_hub(HubRepository("a/b"))
    assert source.open(ExitStack(), Progress()).strays == ("README.md", "consolidated.safetensors")
    assert (source.download_folder, source.download_bytes) == (cache, sum(file.size for file in files) - 10**4)
    ran = cli("diff", "hf://a/b", remote, "--source", tmp_path, "--json")
    assert ran.report["summary"] == ["Tensors equal, but some files were not compared (consolidated.safetensors)."]
    assert ran.report["verdict"] == "consistent"


@pytest.mark.parametrize(
    ("free_for_hub", "is_one_disk", "remedy"), [(79, False, "HF_HOME"), (80, False, None), (100, True, "REPLAY_CACHE")]
)
def test_a_hub_download_counts_against_the_hubs_disk(cache, monkeypatch, free_for_hub, is_one_disk, remedy):
    monkeypatch.setattr(disk, "free_disk", lambda path: free_for_hub if path == cache else 100)
    monkeypatch.setattr(disk, "_share_a_disk", lambda first, second: is_one_disk or first == second)
    shortfall = disk.disk_shortfall(disk.Disk(download=80, scratch=50, elsewhere={cache: 80}), Store(), None)
    assert remedy in shortfall if remedy else shortfall is None


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OSError(errno.ENOSPC, "full"), "could not be written to .*HF_HOME"),
        (RuntimeError(f"IO Error: no space (os error {errno.ENOSPC})"), "could not be written to .*HF_HOME"),
        (OSError("404"), "check the name"),
    ],
)
def test_a_full_disk_is_not_blamed_on_the_name(monkeypatch, error, words):
    def download(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(SourceError, match=words):
        HubRepository("a/b").fetch(["config.json"])
