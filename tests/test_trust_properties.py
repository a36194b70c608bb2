"""The rules of trust as properties, over seeded choices of a file, a field and what becomes of it."""

import json
import shutil
from contextlib import contextmanager

from hypothesis import given, settings
from hypothesis import strategies as st

import replay
from replay.trust import ACCUSING, WARNING, Basis, Finding, Verdict, conclude, verdict_of
from simulator.histories import FAILED_CLOSED, ODD_FILE, PARALLEL, RUN_TWICE, SAMPLED
from tests.helpers import DELETE, change, edit, fields, ledger_report, load, other_hex, plus, turn_file

EPOCHS = st.sampled_from([SAMPLED, RUN_TWICE, FAILED_CLOSED, PARALLEL, ODD_FILE])
PLACES = st.integers(0, 10**6)
SUMMARIES = ("mining.json", "k1.json", "gate.json", "gate/index.json", "k1/turns/index.json", "gate/heldout/index.json")
MISHAPS = st.sampled_from(["deleted", "null", "wrong type"])


def files_of(site, epoch):
    records = [turn_file(site, epoch), site / f"gate/reveal/{epoch}.json", *site.glob(f"gate/heldout/r*{epoch:06d}Z-*")]
    return [file for file in (*records, *(site / name for name in SUMMARIES)) if file.exists()]


@contextmanager
def spoiled(files, place, mishap, spare=()):
    """One named field of one of the files is lost or malformed. Yields which."""
    chosen = [(file, path, value) for file in files for path, value in fields(load(file)) if isinstance(path[-1], str)]
    chosen = [each for each in chosen if not any(path[: len(each[1])] == each[1] for path in spare)]
    # The stride spreads Hypothesis's small numbers over all the files.
    file, path, value = chosen[place * 7919 % len(chosen)]
    original = file.read_bytes()
    data = json.loads(original)
    wrong_type = [[]] if isinstance(value, str) else "many"
    change(data, path, {"deleted": DELETE, "null": None, "wrong type": wrong_type}[mishap])
    file.write_text(json.dumps(data))
    try:
        yield file.name, path
    finally:
        file.write_bytes(original)


def verdict(audit, *arguments, **options):
    try:
        return audit(*arguments, **options).verdict
    except replay.ReplayError:
        return None


def documents(site, epoch, **options):
    return verdict(replay.audit_turn, epoch, site, depth="documents", **options)


@settings(max_examples=150)
@given(EPOCHS, PLACES, MISHAPS)
def test_no_lost_or_malformed_field_accuses_a_turn(late_site, epoch, place, mishap):
    with spoiled(files_of(late_site, epoch), place, mishap) as (name, path):
        found = documents(late_site, epoch)
    assert found != Verdict.MISMATCH, (name, path)
    assert found is not None or name == "turn.json", (name, path)


@settings(max_examples=100)
@given(PLACES, MISHAPS)
def test_no_lost_or_malformed_field_accuses_the_ledger(late_site, place, mishap):
    with spoiled([late_site / name for name in SUMMARIES], place, mishap) as where:
        assert verdict(ledger_report, late_site) in (Verdict.CONSISTENT, Verdict.INCONCLUSIVE), where


@settings(max_examples=100)
@given(EPOCHS, PLACES, MISHAPS)
def test_no_lost_or_malformed_field_erases_a_fault_that_it_cannot_affect(late_site, epoch, place, mishap):
    file = turn_file(late_site, epoch)
    honest = file.read_bytes()
    edit(file, "training.objective_loss", plus(1))
    proof = [
        ("schema",),
        ("epoch",),
        ("training", "objective_loss"),
        *(("training", "trajectories", row, "loss") for row in (0, 1)),
    ]
    try:
        with spoiled(files_of(late_site, epoch), place, mishap, spare=proof) as where:
            assert documents(late_site, epoch) == Verdict.MISMATCH, where
    finally:
        file.write_bytes(honest)


@settings(max_examples=60)
@given(PLACES, MISHAPS)
def test_no_lost_or_malformed_field_passes_pay_to_another_miner(late_site, place, mishap):
    honest = (late_site / "k1.json").read_bytes()
    edit(late_site / "k1.json", "payees.0.uid", plus(50))
    try:
        with spoiled([late_site / name for name in SUMMARIES], place, mishap) as where:
            assert verdict(ledger_report, late_site) in (Verdict.MISMATCH, Verdict.INCONCLUSIVE), where
    finally:
        (late_site / "k1.json").write_bytes(honest)


LIES = [
    (f"k1/turns/{SAMPLED}/turn.json", "training.objective_loss", plus(1)),
    (f"gate/reveal/{SAMPLED}.json", "sample_seed", other_hex),
    (f"gate/reveal/{SAMPLED}.json", "pool", "many"),
    ("k1.json", "turns.0.uid", plus(50)),
    ("gate.json", "entries.0.z", plus(0.5)),
]


@settings(max_examples=4)
@given(st.sampled_from(LIES), st.sampled_from(SUMMARIES[1:5]), st.integers(0, 3))
def test_a_site_its_store_and_its_export_agree(
    cli, serve, late_run, tmp_path_factory, monkeypatch, lie, index, dropped
):
    folder = tmp_path_factory.mktemp("evidence")
    site = shutil.copytree(late_run.site, folder / "site", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setenv("REPLAY_CACHE", str(folder / "store"))
    url = serve(site).url
    edit(site / lie[0], *lie[1:])
    cli("archive", "--source", url)
    edit(site / index, "entries" if "gate" in index else "turns", lambda rows: rows[dropped:])
    cli("archive", "--source", url, "--export", folder / "export")

    def verdicts(source, **options):
        return (
            documents(source, SAMPLED, **options),
            verdict(replay.verify_gate, SAMPLED, source, **options),
            verdict(ledger_report, source, **options),
        )

    on_site = verdicts(url)
    assert verdicts(url, offline=True) == on_site
    for number, source in enumerate((folder / "export", serve(folder / "export").url)):
        monkeypatch.setenv("REPLAY_CACHE", str(folder / f"store {number}"))
        assert verdicts(source) == on_site


FINDINGS = st.lists(st.sampled_from(Basis), max_size=3)


@given(st.lists(st.tuples(FINDINGS, st.booleans()), max_size=4))
def test_only_a_contradiction_accuses_and_only_a_main_check_passes(results):
    checks = [
        conclude("check", [Finding(basis, "found") for basis in bases], "proved", advice=advice)
        for bases, advice in results
    ]
    bases = {basis for each, _ in results for basis in each}
    found = verdict_of(checks)
    assert (found is Verdict.MISMATCH) == bool(bases & set(ACCUSING)) == (found.exit_code == 1)
    has_main_check = any(not advice for _, advice in results)
    assert (found is Verdict.CONSISTENT) == (bases <= set(WARNING) and has_main_check)
