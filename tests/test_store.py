import json
import multiprocessing
import os
import random
import resource
import signal
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay import bf16
from replay.hashing import sha256
from replay.progress import Progress
from replay.publishers.affine.source import Source
from replay.store import upkeep
from replay.store.store import Store
from tests.helpers import python


def faults():
    return upkeep.faults(Store(), Progress(), repair=False)[1]


def two_heads(store):
    """A head, and the next after a step of the real size."""
    old = bf16.narrow(np.random.default_rng(0).standard_normal(3 * 10**6, np.float32) * np.float32(0.02))
    new = bf16.narrow(bf16.widen(old) + np.random.default_rng(1).choice(np.float32([-4e-7, 4e-7]), len(old)))
    assert np.mean(old != new) > 0.004
    first, second = (store.put_bundle({"model.safetensors": store.put(each.tobytes())}) for each in (old, new))
    store.compact_bundle(second, first)
    return first, second, new.tobytes()


def test_a_second_head_costs_under_five_percent(cli):
    first, second, raw = two_heads(Store())
    costs = {
        each["id"]: each["bytes_on_disk"] for each in json.loads(cli("store", "list", "--json").out)["checkpoints"]
    }
    assert costs[second] < 0.05 * costs[first]
    assert Store().read(sha256(raw)) == raw


def test_pruning_a_base_keeps_what_was_built_on_it(cli):
    first, second, raw = two_heads(store := Store())
    assert cli("store", "prune").code == cli("store", "prune", "--checkpoint", first[:8], "--dry-run").code == 0
    assert store.has_bundle(first)
    assert cli("store", "prune", "--checkpoint", first[:8]).code == 0
    assert (store.bundle_ids(), store.read(sha256(raw)), faults()) == ([second], raw, [])


@given(st.binary(min_size=1, max_size=99), st.integers(0, 10**6))
def test_a_patch_is_exact(tail, place):
    old = bytes(range(256)) * 20 + tail
    new = bytearray(old)
    new[place % len(new)] ^= 0x81
    base, sha = (store := Store()).put(old), store.put(bytes(new))
    store.compact(sha, base)
    assert store.read(sha) == new


@pytest.mark.parametrize("area", ["objects/*/*", "patches/*", "bundles/*"])
def test_damage_is_found_and_repaired(cli, store_root, area):
    two_heads(Store())
    file = next(store_root.glob(area))
    file.write_bytes(file.read_bytes()[:-40])
    assert [cli("store", "verify", *flags).code for flags in ([], ["--repair"], [])] == [1, 0, 0]


def test_our_own_rotten_copy_is_fetched_again_and_accuses_nobody(cli, site, serve, store_root):
    server = serve(site)
    url = server.url
    assert cli("turn", 1, "--depth", "weights", "--source", url).code == 0
    largest = max(store_root.glob("objects/*/*"), key=lambda path: path.stat().st_size)
    original = largest.read_bytes()
    largest.write_bytes(b"rot")
    server.requests.clear()
    assert cli("turn", 1, "--depth", "weights", "--source", url).code == 0
    assert original in [request.content for request in server.requests if not request.is_probe]
    assert Store().read(sha256(original)) == original


def test_a_store_of_a_later_format_is_refused(cli, store_root):
    store_root.mkdir()
    (store_root / "format.json").write_text('{"format": "grpo-replay-store", "version": 2}')
    cli("store", "list").assert_refused("format.json", "upgrade")


def archive_again_and_again(url, visits):
    from replay.archive.audit import Archiver
    from replay.publishers.affine.archiving import AffineArchive

    for _ in range(visits):
        store = Store()
        upkeep.prune(store, store.bundle_ids()[:2] if visits > 1 else (), dry_run=False)
        publisher = AffineArchive(Source(url).open(archiving=True))
        assert Archiver(Progress()).visit(publisher).exit_code == 0


@pytest.fixture
def children():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.test_store", "replay.archive.audit", "replay.publishers.affine.archiving", "replay.sources.http"]
    )

    def start(url, visits):
        child = context.Process(target=in_store, args=(os.environ["REPLAY_CACHE"], url, visits))
        child.start()
        return child

    return start


def in_store(root, url, visits):
    os.environ["REPLAY_CACHE"] = root
    archive_again_and_again(url, visits)


def test_fifty_kills_leave_a_store_that_verifies(cli, site, serve, children):
    url, rng = serve(site).url, random.Random(0)
    for kill in range(50):
        child = children(url, 1000)
        time.sleep(rng.uniform(0.02, 1.5 if kill % 10 == 0 else 0.4))
        assert child.is_alive()
        child.kill()
        child.join()
        assert faults() == []
    assert (
        cli("archive", "--source", url).code
        == cli("turn", 4, "--source", url, "--offline", "--depth", "weights").code
        == 0
    )


def test_two_runs_at_once(site, serve, children):
    url = serve(site).url
    both = [children(url, 1) for _ in range(2)]
    assert [child.join() or child.exitcode for child in both] == [0, 0]
    assert faults() == []


def test_a_full_disk_is_one_line_and_the_next_run_finishes(cli, site, serve):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    url = serve(site).url
    ran = python("cli.py", "archive", "--source", url, preexec_fn=limit)
    assert (ran.returncode, ran.stderr.count("\n"), "free some disk" in ran.stderr, faults()) == (2, 1, True, [])
    assert cli("archive", "--source", url).code == 0


def test_a_patch_outlives_the_repair_of_its_base(cli):
    first, _, raw = two_heads(store := Store())
    base = store.read(sha := store.bundle(first)["model.safetensors"])
    store.whole_path(sha).write_bytes(b"rot")
    cli("store", "verify", "--repair")
    assert "incomplete" in cli("store", "verify").out
    store.put(base)
    assert store.read(sha256(raw)) == raw


def test_pruning_spares_other_files_and_what_a_damaged_index_named(cli, store_root, monkeypatch):
    _, second, raw = two_heads(Store())
    (store_root / "bundles" / f"{second}.json").write_text("{")
    (notes := store_root / "scratch/thesis/notes.txt").parent.mkdir(parents=True)
    notes.touch()
    monkeypatch.setattr(upkeep, "GRACE_SECONDS", -10)
    assert cli("store", "prune").code == 0
    assert (notes.exists(), Store().read(sha256(raw))) == (True, raw)
