"""FINER-SQL's gold cache and bundle."""

import gzip
import json
import os
import pickle
import shutil
from collections import OrderedDict
from pathlib import PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay.errors import InputError, SourceError
from replay.sources.hub import HubRepository
from replay.sql.bundle_files import ARCHIVES, CACHE, DEV, PROMPTS, TRAIN
from replay.sql.cache_file import read_cache
from simulator.sql import GOLDS, gold_cache, make_bundle, make_database, pack, prompt_table, questions, unpack_bundle

CELLS = st.none() | st.integers(-(10**30), 10**30) | st.floats(allow_nan=False) | st.text(max_size=5)
CACHES = st.dictionaries(
    st.tuples(*[st.text(max_size=3)] * 3), st.lists(st.dictionaries(st.text(max_size=3), CELLS), max_size=3), min_size=1
)


@pytest.fixture
def audit(cli, tmp_path):
    honest = gold_cache(make_database(tmp_path / "databases"), GOLDS)

    def run(extra, *flags):
        entries = {("bird", "pets", sql): rows for sql, rows in extra.items()}
        (file := tmp_path / "cache.pkl.gz").write_bytes(gzip.compress(pickle.dumps(honest | entries)))
        return cli(
            "verify", "gold-cache", file, "--databases", tmp_path / "databases", "--json", "--workers", 1, *flags
        )

    return run


@given(CACHES, st.integers(0, 5))
def test_plain_data_reads_as_pickle_would(cache, protocol):
    assert read_cache(pickle.dumps(cache, protocol), "cache").rows == cache


@given(st.binary(max_size=40))
def test_noise_is_refused_in_one_line(raw):
    with pytest.raises(InputError):
        read_cache(b"\x80\x04" + raw, "cache")


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_that_names_any_global_is_refused_unrun(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for value in (MakesAFolder(), OrderedDict()):
        with pytest.raises(InputError, match="names a global"):
            read_cache(pickle.dumps({("a", "b", "c"): value}, protocol), "cache")
    assert not (tmp_path / "ran").exists()


def test_a_large_cache_reads_as_pickle_would_and_a_cut_one_is_refused():
    rows = [{"n": 70_000 * i - 9, f"name {i % 300}": "é" * i, "x": i / 3, "b": i > 5} for i in range(400)]
    cache = {("bird", "pets", "a"): rows, ("bird", "pets", "b"): [dict(row) for row in rows]}
    raw = pickle.dumps(cache)
    assert read_cache(raw, "cache").rows == cache
    for length in (*range(60), len(raw) // 2, len(raw) - 1):
        with pytest.raises(InputError, match="not a whole pickle"):
            read_cache(raw[:length], "cache")


@pytest.mark.parametrize(
    ("code", "entries"),
    [
        (
            0,
            {
                "SELECT 1": ({"timeout": True, "error": "slow"}, None),
                "-- How many?\nSELECT 5 AS n": ([{"n": 5}], None),
                "SELECT date('now')": ([{"day": "2020-01-01"}], "unstable"),
                "SELECT name FROM pet ORDER BY age DESC LIMIT 1": ([{"name": "Cy"}], "unstable"),
            },
        ),
        (1, {GOLDS[1]: ([{"COUNT(*)": 4}], "stale"), "SELECT 2": ("a malformed entry", None)}),
        (1, {"SELECT nothing FROM nowhere": ([], "failed as empty")}),
        (1, {"SELECT name FROM pet ORDER BY age DESC LIMIT 1": ([{"name": "Nobody"}], "stale")}),
        (3, {"SELECT later(1) WHERE 0": ([], "unsupported as empty"), "SELECT later(2)": ([{"a": 2}], "unsupported")}),
        (3, {"SELECT 2": ([{"a": [2]}], None)}),
    ],
)
def test_cached_rows_are_held_against_their_golds(audit, code, entries):
    ran = audit({sql: rows for sql, (rows, _) in entries.items()})
    states = {fault["sql"]: fault["state"] for fault in ran.report["cache"]["faults"]}
    assert (ran.code, states) == (code, {sql: state for sql, (_, state) in entries.items() if state})


def test_another_or_a_damaged_database_neither_accuses_nor_hides(cli, tmp_path):
    make_database(tmp_path)
    make_database(tmp_path, "zoo").write_bytes(b"version https://git-lfs")
    file = tmp_path / "cache.pkl"
    stale = {("bird", "pets", GOLDS[1]): [{"n": 4}], ("bird", "zoo", GOLDS[1]): [{"n": 5}]}
    for cache, code in ((stale, 1), (stale | {("bird", "pets", "SELECT a FROM owner"): [{"a": 1}]}, 3)):
        file.write_bytes(pickle.dumps(cache))
        assert cli("verify", "gold-cache", file, "--databases", tmp_path).code == code


def test_a_cache_of_timeouts_passes_nothing(cli, tmp_path):
    make_database(tmp_path)
    file = tmp_path / "cache.pkl"
    file.write_bytes(pickle.dumps({("bird", "pets", GOLDS[0]): {"timeout": True}}))
    ran = cli("verify", "gold-cache", file, "--databases", tmp_path, "--json")
    assert (ran.code, {check["status"] for check in ran.report["checks"]}) == (3, {"skipped"})


def test_a_sample_says_what_it_left_out(audit):
    report = audit({}, "--sample", 1).report
    assert (report["cache"]["checked"], report["not_checked"]) == (1, ["3 golds outside the sample"])


@pytest.mark.parametrize(
    ("faults", "failures"),
    [
        ((), set()),
        (("corrupt",), {"members"}),
        (("database", "gold", "dev", "path"), {"databases", "golds", "dev", "members"}),
    ],
)
def test_planted_faults_are_all_found(cli, tmp_path, faults, failures):
    ran = cli("verify", "bundle", make_bundle(tmp_path / "bundle", frozenset(faults)), "--json")
    assert {
        check["id"].removeprefix("bundle.") for check in ran.report["checks"] if check["status"] == "fail"
    } == failures
    assert (ran.code, list(tmp_path.rglob("escaped.txt"))) == (int(bool(faults)), [])


def test_the_manifest_and_a_cut_archive(cli, tmp_path, monkeypatch):
    bundle, manifest = make_bundle(tmp_path / "bundle"), tmp_path / "sums.json"
    monkeypatch.setattr(HubRepository, "fetch", lambda self, names: bundle)
    assert cli("verify", "bundle", "hf://owner/name", "--write-manifest", manifest).code == 0
    assert cli("verify", "bundle", bundle, "--manifest", manifest).code == 0
    file = bundle / "bird_train.tar.gz"
    file.write_bytes(file.read_bytes()[:-6])
    assert [cli("verify", "bundle", bundle, *flags).code for flags in ([], ["--manifest", manifest])] == [3, 3]
    pack(file, {"train_databases/pets/pets.sqlite": b"SQLite format 3\0 of another day"})
    assert [cli("verify", "bundle", bundle, *flags).code for flags in ([], ["--manifest", manifest])] == [0, 1]


def test_a_failed_download_gives_both_reasons(cli, monkeypatch):
    def fetch(self, names):
        raise SourceError({"dataset": "the disk is full", "model": "no such model"}[self.kind])

    monkeypatch.setattr(HubRepository, "fetch", fetch)
    cli("verify", "bundle", "hf://owner/name").assert_refused("the disk is full", "no such model")


CACHED = prompt_table(GOLDS)
UNCACHED = prompt_table(["SELECT 7"])
DATABASE = {"d/pets/pets.sqlite": b"SQLite format 3\0"}
DEV_JSON = json.dumps(questions(GOLDS[:2])).encode()


@pytest.mark.parametrize(
    ("archive", "members", "code"),
    [
        (PROMPTS, {"p/train/0.arrow": CACHED, "p/test/0.arrow": prompt_table(["SELECT 7"], "zoo")}, 0),
        (PROMPTS, {"p/train/0.arrow": UNCACHED, "p/test/0.arrow": CACHED}, 1),
        (PROMPTS, {"p/a/0.arrow": CACHED, "p/b/0.arrow": UNCACHED}, 3),
        (PROMPTS, {"p/0.arrow": CACHED, "p/1.arrow": prompt_table(GOLDS, None)}, 3),
        (PROMPTS, {"p/0.arrow": CACHED, "p/1.arrow": prompt_table([None])}, 3),
        (PROMPTS, {"p/0.arrow": b"not a table", "p/1.arrow": CACHED}, 3),
        (PROMPTS, {"p/0.arrow": b"not a table", "p/1.arrow": UNCACHED}, 1),
        (TRAIN, DATABASE | {"latest": PurePosixPath("d")}, 0),
        (TRAIN, DATABASE | {"d/out": PurePosixPath("../../x")}, 1),
        (DEV, {"dev.json": DEV_JSON}, 1),
        (DEV, {"dev.json": DEV_JSON, "dev_databases.zip": b"PK"}, 3),
        (DEV, DATABASE | {"dev.json": DEV_JSON, "dev_gold.sql": f"damaged\n{GOLDS[1]};\tpets".encode()}, 3),
        (DEV, DATABASE | {"dev.json": DEV_JSON, "dev_gold.sql": b"damaged\nSELECT 7\tpets"}, 1),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else None,
)
def test_a_surprise_neither_accuses_nor_hides_a_fault(cli, tmp_path, archive, members, code):
    pack(make_bundle(tmp_path / "bundle") / archive, members)
    assert cli("verify", "bundle", tmp_path / "bundle").code == code


def test_a_cache_is_checked_on_every_folder_of_databases(cli, tmp_path):
    cache = gold_cache(make_database(tmp_path / "dev"), GOLDS) | {("bird", "zoo", GOLDS[1]): [{"n": 4}]}
    make_database(tmp_path / "train", "zoo")
    (file := tmp_path / "cache.pkl").write_bytes(pickle.dumps(cache))
    flags = ("--databases", tmp_path / "train", "--databases", tmp_path / "dev", "--json")
    ran = cli("verify", "gold-cache", file, *flags)
    assert (ran.code, ran.report["cache"]["states"]) == (1, {"fresh": 4, "stale": 1})

    make_database(tmp_path / "dev", "zoo").write_bytes(b"SQLite format 3\0 of another day")
    ran = cli("verify", "gold-cache", file, *flags)
    assert (ran.code, "both are database 'zoo'" in ran.check("cache.rows")["detail"]) == (3, True)


def unpacked(tmp_path, *faults):
    return unpack_bundle(make_bundle(tmp_path / "bundle", frozenset(faults)), tmp_path / "tree")


def results(ran):
    """The checks that failed, and those that stand in the way of a pass."""
    checks = {check["id"].removeprefix("bundle."): check for check in ran.report["checks"]}
    failures = {name for name, check in checks.items() if check["status"] == "fail"}
    return failures, {name for name, check in checks.items() if check["undecided"]}


@pytest.mark.parametrize(
    ("faults", "code", "failures", "doubts"),
    [
        ((), 0, set(), set()),
        (("gold", "dev"), 1, {"golds", "dev"}, set()),
        (("database", "corrupt"), 3, set(), {"databases", "members"}),
    ],
)
def test_an_unpacked_tree_is_checked_and_its_lost_files_accuse_nobody(cli, tmp_path, faults, code, failures, doubts):
    ran = cli("verify", "bundle", unpacked(tmp_path, *faults), "--json")
    assert (ran.code, *results(ran)) == (code, failures, doubts)
    assert [part["unpacked"] for part in ran.report["bundle"].values()] == [True] * 4


@pytest.mark.parametrize("name", ["dev_gold.sql", "dev.json", "gt_rows_cache.pkl", "*.arrow"])
@pytest.mark.parametrize("lost_bytes", [2, 45, 60])
def test_a_file_that_was_cut_in_unpacking_neither_accuses_nor_passes(cli, tmp_path, name, lost_bytes):
    tree = unpacked(tmp_path)
    file = next(tree.rglob(name))
    file.write_bytes(file.read_bytes()[:-lost_bytes])
    assert cli("verify", "bundle", tree).code == 3


def test_a_tree_may_hold_links_and_archives_but_not_two_copies_of_a_part(cli, tmp_path):
    tree = unpacked(tmp_path)
    (tree / "bird/train").rename(tmp_path / "other disk")
    (tree / "bird/train").symlink_to(tmp_path / "other disk")
    (tree / "data/loop").symlink_to(tree)
    shutil.copy(tmp_path / "bundle" / DEV, tree)
    ran = cli("verify", "bundle", tree, "--json")
    assert (ran.code, list(ran.report["inputs"]), ran.check("bundle.databases")["status"]) == (0, [DEV], "pass")
    shutil.copy(tree / "data/gt_rows_cache.pkl", tree / "bird")
    cli("verify", "bundle", tree).assert_refused("could each be gt_rows_cache.pkl.gz")


def test_checksums_need_the_archives(cli, tmp_path):
    tree, manifest = unpacked(tmp_path), tmp_path / "sums.json"
    cli("verify", "bundle", tree, "--write-manifest", manifest).assert_refused("no manifest was written")
    cli("verify", "bundle", tmp_path / "bundle", "--write-manifest", manifest)
    ran = cli("verify", "bundle", tree, "--manifest", manifest, "--json")
    assert (ran.code, "only there unpacked" in ran.check("bundle.checksums")["detail"]) == (3, True)


@pytest.mark.parametrize(
    ("kept", "faults", "code", "failures", "doubts"),
    [
        ([DEV], (), 0, set(), set()),
        ([DEV], ("dev",), 1, {"dev"}, set()),
        ([PROMPTS, CACHE], (), 0, set(), set()),
        ([PROMPTS, CACHE], ("gold",), 1, {"golds"}, set()),
        ([PROMPTS, TRAIN], ("database",), 3, set(), {"databases"}),
        ([TRAIN, CACHE], (), 3, set(), {"parts"}),
        ([PROMPTS], (), 3, set(), {"parts"}),
    ],
)
def test_a_selective_download_is_judged_on_what_it_holds(cli, tmp_path, kept, faults, code, failures, doubts):
    bundle = make_bundle(tmp_path / "bundle", frozenset(faults))
    for name in set(ARCHIVES) - set(kept):
        (bundle / name).unlink()
    ran = cli("verify", "bundle", bundle, "--json")
    assert (ran.code, *results(ran)) == (code, failures, doubts)
    assert ran.report["subject"].endswith(f"({len(kept)} of its 4 parts)")


def test_neither_a_damaged_part_nor_one_that_the_publisher_lacks_is_excused(cli, tmp_path, monkeypatch):
    bundle = make_bundle(tmp_path / "bundle")
    monkeypatch.setattr(HubRepository, "fetch", lambda self, names: bundle)
    (bundle / PROMPTS).unlink()
    assert [cli("verify", "bundle", place).code for place in (bundle, "hf://owner/name")] == [0, 3]
    (bundle / CACHE).write_bytes(b"cut")
    assert results(cli("verify", "bundle", bundle, "--json")) == (set(), {"golds", "parts"})
