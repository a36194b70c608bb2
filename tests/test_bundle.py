"""FINER-SQL's gold cache and bundle."""

import gzip
import os
import pickle
from collections import OrderedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay.errors import InputError
from replay.sources.hub import HubRepository
from replay.sql.cache_file import read_cache
from simulator.sql import GOLDS, gold_cache, make_bundle, make_database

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
        return cli("verify", "gold-cache", file, "--databases", tmp_path / "databases", "--json", *flags)

    return run


@given(CACHES, st.integers(0, 5))
def test_plain_data_reads_as_pickle_would(cache, protocol):
    assert read_cache(pickle.dumps(cache, protocol), "cache") == cache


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


@pytest.mark.parametrize(
    ("extra", "code", "state"),
    [
        ({"SELECT 1": {"timeout": True, "error": "slow"}}, 0, None),
        ({GOLDS[1]: [{"COUNT(*)": 4}]}, 1, "stale"),
        ({"SELECT nothing FROM nowhere": []}, 1, "failed as empty"),
        ({"SELECT date('now')": [{"day": "2020-01-01"}]}, 0, "unstable"),
        ({"SELECT name FROM pet ORDER BY age DESC LIMIT 1": [{"name": "Cy"}]}, 0, "unstable"),
        ({"SELECT name FROM pet ORDER BY age DESC LIMIT 1": [{"name": "Nobody"}]}, 1, "stale"),
    ],
)
def test_cached_rows_are_held_against_their_golds(audit, extra, code, state):
    ran = audit(extra)
    assert (ran.code, [fault["state"] for fault in ran.report["cache"]["faults"]]) == (code, [state] if state else [])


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
    assert [cli("verify", "bundle", bundle, *flags).code for flags in ([], ["--manifest", manifest])] == [3, 1]
