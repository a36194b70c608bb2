"""The rules of trust as properties of rounds, over seeded choices of a file, a field and what becomes of it."""

from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.trust import Verdict
from simulator.rounds import histories
from tests.helpers import fields, load, lora_round_file
from tests.round_edits import (
    CHANGES,
    LOSSES,
    after,
    assert_renders,
    chain_file,
    documents,
    head_file,
    ledger,
    report_or_refusal,
    rotation_file,
    snapshot_file,
    spoiled,
)

PLACES = st.integers(0, 10**6)
ROUNDS = st.integers(1, 6)
PAY_LISTS = (("kings",), ("paid_kings",))
"""A king who is left out of these is wronged, so the loss of a whole row rightly accuses."""


@contextmanager
def one_field_spoiled(file, place, mishap):
    """Yields which."""
    chosen = [(path, value) for path, value in fields(load(file)) if path[:-1] not in PAY_LISTS]
    # The stride spreads Hypothesis's small numbers over the whole file.
    path, value = chosen[place * 7919 % len(chosen)]
    with spoiled(file, path, after(mishap, value)):
        yield file.name, path


def reports(site, number):
    """Of the round and of the ledger, but for one that refuses its input."""
    return list(filter(None, [report_or_refusal(documents, site, number), report_or_refusal(ledger, site)]))


def side_files(site):
    """Those that round 4 rests on."""
    step = load(chain_file(site))["steps"][2]
    heads = [head_file(site, step[key]) for key in ("from_version_id", "stacked_version_id", "version_id")]
    earlier = lora_round_file(site, 3)
    return [site / "mining.json", chain_file(site), snapshot_file(site, 4), rotation_file(site, 4), earlier, *heads]


@settings(max_examples=30)
@given(ROUNDS, PLACES, st.sampled_from(LOSSES + CHANGES))
def test_any_change_to_a_round_gives_a_report_that_renders(rounds_site, number, place, mishap):
    with one_field_spoiled(lora_round_file(rounds_site, number), place, mishap) as where:
        found = reports(rounds_site, number)
    assert len(found) == 2 or where[1] == ("round_id",), where
    for report in found:
        assert_renders(report)


@settings(max_examples=50)
@given(ROUNDS, PLACES, st.sampled_from(LOSSES))
def test_no_lost_field_of_a_round_accuses(rounds_site, number, place, mishap):
    with one_field_spoiled(lora_round_file(rounds_site, number), place, mishap) as where:
        assert Verdict.MISMATCH not in [report.verdict for report in reports(rounds_site, number)], where


@settings(max_examples=50)
@given(st.integers(0, 7), PLACES, st.sampled_from(LOSSES))
def test_no_lost_field_of_a_side_file_accuses_or_stops_an_audit(rounds_site, file, place, mishap):
    with one_field_spoiled(side_files(rounds_site)[file], place, mishap) as where:
        assert Verdict.MISMATCH not in (documents(rounds_site, 4).verdict, ledger(rounds_site).verdict), where


@pytest.fixture(scope="module")
def lying_sites(tmp_path_factory):
    """Each with the round that holds its lie, or None for the ledger."""
    lies = {"wrong-winner": 3, "false-confirmation": 4, "other-adapter-folded": 3, "wrong-payout": None}
    return [(histories.plain(tmp_path_factory.mktemp(lie), lie).site, number) for lie, number in lies.items()]


@settings(max_examples=60)
@given(st.integers(0, 3), PLACES, st.sampled_from(LOSSES))
def test_no_lost_field_passes_a_lie(lying_sites, which, place, mishap):
    site, number = lying_sites[which]
    file = lora_round_file(site, number) if number else site / "mining.json"
    with one_field_spoiled(file, place, mishap) as where:
        report = report_or_refusal(documents, site, number) if number else ledger(site)
    assert report is None or report.verdict in (Verdict.MISMATCH, Verdict.INCONCLUSIVE), where
