"""Where a round starts, where it leaves the head, and whose adapter goes in."""

import json
import shutil
from dataclasses import replace

import pytest

from simulator.rounds import histories
from simulator.rounds.params import params_hash
from simulator.wire import named
from tests.helpers import DELETE, edit, load, lora_round_file, other_hex, plus
from tests.round_edits import (
    NULL,
    WON,
    accused_rounds,
    assert_accuses,
    assert_all_pass,
    assert_doubts,
    assert_passes,
    assert_warns,
    chain_file,
    documents,
    edit_all,
    edit_manifest,
    edit_round,
    head_file,
    ledger,
    played,
    saved_params,
    take_down,
)

LINEAGE = "head.lineage"
OTHER_ID = "ab" * 32


@pytest.fixture(scope="module")
def deferred_run(tmp_path_factory):
    return histories.deferred(tmp_path_factory.mktemp("deferred"))


@pytest.fixture(scope="module")
def reverted_run(tmp_path_factory):
    return histories.reverted(tmp_path_factory.mktemp("reverted"))


def copy_of(run, tmp_path):
    return shutil.copytree(run.site, tmp_path / "site")


def manifest_of(site, key):
    """Of a head of round 4's fold."""
    return head_file(site, load(chain_file(site))["steps"][2][key])


def test_deferred_merges_pass(deferred_run):
    assert_all_pass(deferred_run)
    assert "did not move" in documents(deferred_run.site, 1).check(LINEAGE).detail
    assert "moved to" in documents(deferred_run.site, 2).check(LINEAGE).detail


def test_a_revert_between_rounds_passes(reverted_run):
    assert_all_pass(reverted_run)


def test_a_revert_within_a_round_passes(tmp_path):
    run = played(tmp_path, WON, WON)
    before = run.params
    run.change_params(merge_after_confirm=True)
    run.publish(replace(WON, retest="fails"))
    run.publish(NULL)
    assert load(chain_file(run.site))["reverts"][0]["round_id"] == "r000003"
    assert_all_pass(run, params=saved_params(tmp_path, before))


@pytest.mark.parametrize(("lie", "number"), [("other-adapter-folded", 3), ("side-file-edited", 4)])
def test_a_lie_is_caught_in_its_own_round_only(tmp_path, lie, number):
    accused = accused_rounds(histories.plain(tmp_path, lie))
    assert accused.keys() == {0, number}
    assert accused[number] == {LINEAGE}
    assert "ledger.lineage" in accused[0]


@pytest.mark.parametrize(
    ("number", "edits", "expect", "words"),
    [
        (3, {"entries.2.lora_hash": OTHER_ID}, assert_accuses, "lora_hash"),
        (3, {"entries.2.hotkey": "5Other"}, assert_accuses, "with the winner's adapter, batch and hotkey"),
        (3, {"entries.2.batch_sha256": OTHER_ID}, assert_accuses, "with the winner's adapter, batch and hotkey"),
        (4, {"entries.0.hotkey": "5Other"}, assert_accuses, "miner_hotkey"),
        (4, {"recipe_id": OTHER_ID}, assert_accuses, "recipe_id"),
        (4, {"outcome": "null"}, assert_accuses, "neither crowned nor confirmed"),
        (5, {"head_version_id": OTHER_ID}, assert_accuses, "no revert leads there"),
        (4, {"outcome": "abandoned"}, assert_doubts, "neither crowned nor confirmed"),
        (4, {"new_head_version_id": None}, assert_doubts, "no new head holds its winner"),
        (4, {"new_head_version_id": OTHER_ID}, assert_doubts, "nothing shows where"),
        (4, {"entries.0.hotkey": ""}, assert_doubts, "is blank"),
    ],
)
def test_the_round_is_held_to_the_chain(rounds_site, number, edits, expect, words):
    edit_round(rounds_site, number, edits)
    expect(documents(rounds_site, number), LINEAGE, words)


@pytest.mark.parametrize(
    ("number", "path", "value", "expect", "words"),
    [
        (3, "loras.0.miner_uid", 130, assert_accuses, "miner_uid"),
        (3, "loras.0.rank", plus(8), assert_accuses, "stacked_version_id"),
        (4, "loras.0.rank", plus(8), assert_accuses, "rank"),
        (4, "loras.0.files.*", OTHER_ID, assert_accuses, "the digest of"),
        (4, "loras", lambda rows: rows * 2, assert_accuses, "has 2 adapters of r000004"),
        (4, "base_hash", OTHER_ID, assert_accuses, "base_hash"),
        (4, "stacked_version_id", OTHER_ID, assert_accuses, "stacked_version_id"),
        (4, "from_version_id", OTHER_ID, assert_accuses, "not from this round's head"),
        (4, "loras.0.files.*", DELETE, assert_doubts, "the digest of"),
        (4, "loras.0.lora_hash", None, assert_doubts, "lora_hash is missing"),
    ],
)
def test_a_step_is_held_to_its_winner_and_its_manifests(rounds_site, number, path, value, expect, words):
    edit(chain_file(rounds_site), f"steps.{number - 2}.{path}", value)
    expect(documents(rounds_site, number), LINEAGE, words)


@pytest.mark.parametrize(
    ("head", "path", "value", "expect", "words"),
    [
        ("version_id", "head.applied_at", plus(1), assert_accuses, "the id of"),
        ("from_version_id", "head.version_id", other_hex, assert_accuses, "head.version_id"),
        ("version_id", "base_files.*", OTHER_ID, assert_accuses, "base_files"),
        ("version_id", "master_files.*", OTHER_ID, assert_accuses, "master_files"),
        ("stacked_version_id", "head.loras.0.batch_sha256", OTHER_ID, assert_accuses, "batch_sha256"),
        ("version_id", "base_files.*", DELETE, assert_doubts, "base_files"),
        ("version_id", "master_files", {}, assert_doubts, "master_files"),
        ("version_id", "head.round_id", "", assert_doubts, "is blank"),
        ("stacked_version_id", "head.loras", [], assert_doubts, "is empty"),
        ("stacked_version_id", "head.loras.0.rank", DELETE, assert_doubts, "rank is missing"),
    ],
)
def test_an_edited_manifest_accuses_and_one_that_lost_a_field_does_not(rounds_site, head, path, value, expect, words):
    edit(manifest_of(rounds_site, head), path, value)
    expect(documents(rounds_site, 4), LINEAGE, words)


@pytest.mark.parametrize(
    ("name", "value", "expect", "words"),
    [
        ("model-00001-of-00002.safetensors", DELETE, assert_accuses, "is left out"),
        ("more.safetensors", OTHER_ID, assert_accuses, "is new"),
        ("generation_config.json", DELETE, assert_doubts, "is left out"),
        ("README.md", OTHER_ID, assert_warns, "is new"),
    ],
)
def test_a_fold_keeps_its_parents_files(rounds_site, name, value, expect, words):
    file = manifest_of(rounds_site, "version_id")
    edit(file, ("base_files", name), value)
    manifest = load(file)
    head = manifest["head"]
    head["base_hash"] = named(manifest["base_files"])
    del head["version_id"]
    head["version_id"] = named(head)
    head_file(rounds_site, head["version_id"]).write_text(json.dumps(manifest))
    edit_all(chain_file(rounds_site), {f"steps.2.{key}": head[key] for key in ("version_id", "base_hash")})
    edit_round(rounds_site, 4, {"new_head_version_id": head["version_id"]})
    expect(documents(rounds_site, 4), LINEAGE, words)


def test_a_stacking_time_that_no_file_gives_is_searched_for(rounds_site):
    edit_manifest(rounds_site, {"heads": []})
    assert_passes(documents(rounds_site, 3))
    edit(chain_file(rounds_site), "steps.1.loras.0.rank", plus(8))
    assert_doubts(documents(rounds_site, 3), LINEAGE, "at any time that we tried")


def test_without_the_chain_the_manifests_tail_serves(rounds_site):
    chain_file(rounds_site).unlink()
    assert_passes(documents(rounds_site, 3))
    assert_passes(ledger(rounds_site))


def test_without_chain_or_tail_a_fold_needs_its_stacked_manifest(rounds_site):
    chain_file(rounds_site).unlink()
    edit_manifest(rounds_site, {"head_chain": DELETE})
    assert_passes(documents(rounds_site, 4))
    assert_doubts(documents(rounds_site, 3), LINEAGE, "was folded from")


def test_a_revert_that_is_not_listed_is_a_doubt(reverted_run, tmp_path):
    site = copy_of(reverted_run, tmp_path)
    edit(chain_file(site), "reverts", DELETE)
    assert_doubts(documents(site, 6), LINEAGE, "no revert to it is listed")
    chain_file(site).unlink()
    assert_doubts(documents(site, 6), LINEAGE, "no revert can be seen")


def test_a_reverted_fold_with_no_stacked_manifest_only_warns(reverted_run, tmp_path):
    site = copy_of(reverted_run, tmp_path)
    head_file(site, load(chain_file(site))["reverts"][0]["reverted_version_ids"][0]).unlink()
    assert_warns(documents(site, 4), LINEAGE, "was reverted")


def test_the_round_before_must_say_where_it_ended(rounds_site):
    edit(lora_round_file(rounds_site, 4), "new_head_version_id", DELETE)
    assert_doubts(documents(rounds_site, 5), LINEAGE, "new_head_version_id is missing")
    edit(lora_round_file(rounds_site, 4), "new_head_version_id", None)
    assert_doubts(documents(rounds_site, 5), LINEAGE, "which its file does not name")


def test_the_oldest_round_left_rests_on_its_heads_manifest(rounds_run, rounds_site):
    take_down(rounds_site, 5)
    assert_passes(documents(rounds_site, 6))
    head_file(rounds_site, rounds_run.rounds[5]["head_version_id"]).unlink()
    assert_doubts(documents(rounds_site, 6), LINEAGE, "nothing shows where this round's head came from")


def test_the_first_round_starts_on_genesis(tmp_path):
    run = played(tmp_path, NULL, WON)
    edit_round(run.site, 1, {"head_version_id": run.rounds[1]["new_head_version_id"]})
    assert_doubts(documents(run.site, 1), LINEAGE, "is not genesis")


def test_a_winner_folded_at_once_under_merge_after_confirm_is_accused(rounds_run, rounds_site, tmp_path):
    params = rounds_run.params | {"merge_after_confirm": True}
    edit_round(rounds_site, 3, {"params_hash": params_hash(params)})
    assert_accuses(documents(rounds_site, 3, params=saved_params(tmp_path, params)), LINEAGE, "at once")


def test_adapters_that_pile_up_make_a_fault_a_doubt(rounds_run, rounds_site, tmp_path):
    params = rounds_run.params | {"fold_every_k": 2}
    edit_round(rounds_site, 3, {"params_hash": params_hash(params)})
    edit(chain_file(rounds_site), "steps.1.from_version_id", OTHER_ID)
    assert_doubts(documents(rounds_site, 3, params=saved_params(tmp_path, params)), LINEAGE, "pile up")


def test_a_deferred_winner_enters_only_if_confirmed(deferred_run, tmp_path):
    site = copy_of(deferred_run, tmp_path)
    edit_round(site, 2, {"confirmation.confirmed": False})
    assert_accuses(documents(site, 2), LINEAGE, "neither crowned nor confirmed")
    edit_round(site, 2, {"confirmation": DELETE})
    assert_doubts(documents(site, 2), LINEAGE, "neither crowned nor confirmed")
    edit_round(site, 5, {"new_head_version_id": None})
    assert_doubts(documents(site, 5), LINEAGE, "its new head does not hold it")


def test_a_deferred_fold_of_another_adapter_is_its_winners_rounds_fault(deferred_run, tmp_path):
    site = copy_of(deferred_run, tmp_path)
    edit(chain_file(site), "steps.0.loras.0.miner_uid", 110)
    assert_accuses(documents(site, 1), LINEAGE, "miner_uid")
