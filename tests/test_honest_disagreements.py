"""Rule 2: an honest run whose summaries disagree with its records, as the real site's do, is never accused."""

import pytest

import replay
from replay.publishers.affine import real_run
from simulator.histories import FAILED_CLOSED, ODD_FILE, PARALLEL, RUN_TWICE, SAMPLED, UNDECIDED
from simulator.indexes import seat
from simulator.publisher import LIVELY, start
from simulator.wire import write
from tests.helpers import (
    DELETE,
    edit,
    failed,
    ledger_report,
    load,
    other_hex,
    plus,
    round_file,
    times,
    turn_file,
    undecided,
)

GATE = "training.promotion_gate."


def audit(site, epoch, depth="documents"):
    return replay.audit_turn(epoch, site, depth=depth)


def row_of(site, file, epoch):
    """The path of an epoch's last row in an index."""
    key = "entries" if "gate" in file else "turns"
    rows = load(site / file)[key]
    return f"{key}.{max(i for i, row in enumerate(rows) if epoch in (row.get('epoch'), row.get('epoch_index')))}"


def test_every_turn_passes_with_its_weights_and_so_does_the_ledger(cli, late_site):
    ran = cli("turn", f"{SAMPLED}..{ODD_FILE}", "--source", late_site, "--depth", "weights", "--json")
    assert (ran.code, ran.report["counts"]) == (0, {"consistent": 5})
    report = ledger_report(late_site)
    assert report.verdict == "consistent"
    assert "run twice" in report.check("ledger.agreement").detail


@pytest.mark.parametrize(("epoch", "code"), [(RUN_TWICE, 0), (UNDECIDED, 3), (FAILED_CLOSED, 3), (PARALLEL, 0)])
def test_no_gate_is_accused(late_site, epoch, code):
    assert replay.verify_gate(epoch, late_site).exit_code == code


def test_filled_in_thresholds_are_not_stated_but_the_same_ones_of_an_early_epoch_are(late_site):
    entries = load(late_site / "gate.json")["entries"]
    filled_in = next(entry["thresholds"] for entry in entries if entry["epoch"] == PARALLEL)
    assert filled_in["min_tasks"] > entries[-2]["n"]
    edit(late_site / "gate.json", "entries.0.thresholds", filled_in)
    assert f"epoch {SAMPLED}: decision expected red" in ledger_report(late_site).check("ledger.verdicts").detail


def test_unstated_thresholds_do_not_clear_a_green_with_no_gain(late_site):
    edit(late_site / "gate.json", row_of(late_site, "gate.json", PARALLEL) + ".z", -0.5)
    assert undecided(ledger_report(late_site)) == {"ledger.verdicts"}


def test_only_the_live_bar_of_a_manifest_counts(late_site):
    assert load(late_site / "mining.json")["training"]["promotion_gate"]["z_min"] == 0
    edit(late_site / "mining.json", GATE + "heldout.bar_z", 2.0)
    assert failed(audit(late_site, ODD_FILE)) == {"recipe.attested"}
    edit(late_site / "mining.json", GATE + "heldout", DELETE)
    assert audit(late_site, ODD_FILE).verdict == "consistent"


def test_a_value_that_lags_is_a_warning_and_one_announced_for_the_step_is_not(late_site):
    check = audit(late_site, ODD_FILE).check("recipe.attested")
    assert (check.status, check.undecided, "loss_scale" in check.detail) == ("warn", False, True)
    edit(late_site / "mining.json", "training.loss.clip_ratio", 0.3)
    assert failed(audit(late_site, ODD_FILE)) == {"recipe.attested"}


def test_a_second_entry_that_is_not_marked_superseded_accuses(late_site):
    edit(late_site / "gate.json", "entries.1.superseded", False)
    assert "ledger.agreement" in failed(ledger_report(late_site))


def test_the_order_of_the_ledgers_entries_does_not_matter(late_site):
    edit(late_site / "gate.json", "entries", lambda entries: entries[::-1])
    assert audit(late_site, RUN_TWICE).verdict == ledger_report(late_site).verdict == "consistent"


def test_a_rounds_file_may_hold_both_runs_of_an_epoch(late_site):
    first_run = load(late_site / "gate.json")["entries"][1]
    row = {key: first_run[key] for key in ("epoch", "candidate", "decision", "z")}
    edit(round_file(late_site, RUN_TWICE), "turns", lambda turns: [row, *turns])
    assert audit(late_site, RUN_TWICE).verdict == "consistent"


def test_an_archive_of_both_runs_gives_the_later_one(cli, tmp_path):
    run = start(tmp_path, "llama")
    for seed, green in enumerate((False, True)):
        run.publish(1, run.trainer(LIVELY, seed=seed, sizes=(4,)), green=green)
        cli("archive", "--source", run.site, "--export", tmp_path / "mirror")
    stored = replay.audit_turn(1, run.site, depth="weights", offline=True)
    for report in (stored, audit(tmp_path / "mirror", 1, "weights")):
        assert (report.verdict, report.sections["gate"]["decision"]) == ("consistent", "green")


def test_a_row_of_a_run_that_is_still_pending_does_not_accuse(site):
    edit(site / "k1.json", "turns.4", lambda row: row | seat(77) | {"verdict": "pending", "candidate": None})
    assert failed(audit(site, 5)) == failed(ledger_report(site)) == set()


def test_an_override_may_reach_an_index_and_outlive_its_row(site):
    edit(site / "k1.json", "turns.1", lambda row: row | {"verdict": "green", "regate": {"by": "operator"}})
    edit(site / "k1/turns/index.json", "turns.1.decision", "green")
    assert failed(ledger_report(site)) == failed(audit(site, 2)) == set()
    candidate = load(turn_file(site, 2))["candidate"]["id"]
    for file, rows in (("gate.json", "entries"), ("gate/index.json", "entries"), ("k1.json", "turns")):
        edit(site / file, f"{rows}.5.head", candidate)
    edit(site / "k1.json", "turns", lambda rows: rows[2:])
    assert "ledger.lineage" in undecided(ledger_report(site))


def test_the_commitment_of_an_epochs_first_run_is_not_held_against_its_second(cli, late_site):
    index = (late_site / "gate/index.json").read_bytes()
    first_run = load(late_site / "gate.json")["entries"][1]
    write(late_site / "gate/index.json", {"entries": [{"epoch": RUN_TWICE, "commitment": first_run["commitment"]}]})
    cli("archive", "--source", late_site)
    write(late_site / "gate/index.json", index)
    assert replay.verify_gate(RUN_TWICE, late_site).check("gate.commitment").status == "warn"


@pytest.mark.parametrize(
    ("file", "key", "value", "status"),
    [
        ("gate/index.json", "paired_z", lambda z: round(z, 3), "pass"),
        ("gate/index.json", "paired_z", plus(0.5), "warn"),
        ("k1.json", "n", plus(1), "warn"),
        ("gate/index.json", "decision", "held for review", "warn"),
        ("gate/index.json", "decision", "red", "fail"),
        ("k1.json", "head", other_hex, "fail"),
        ("k1/turns/index.json", "candidate", other_hex, "fail"),
    ],
)
def test_a_summary_accuses_only_on_an_outcome(late_site, file, key, value, status):
    edit(late_site / file, f"{row_of(late_site, file, SAMPLED)}.{key}", value)
    report = replay.verify_gate(SAMPLED, late_site)
    statuses = {report.check(check_id).status for check_id in ("gate.decision", "gate.records")}
    assert statuses - {"pass"} == {status} - {"pass"}
    assert report.exit_code == ledger_report(late_site).exit_code == (status == "fail")


def test_a_z_that_rounds_to_the_bar_still_clears_it(late_site):
    edit(late_site / "gate.json", "entries.0.z", 0.0)
    assert ledger_report(late_site).exit_code == 0
    edit(late_site / "gate.json", "entries.0.z", -0.01)
    assert failed(ledger_report(late_site)) == {"ledger.verdicts"}


def test_the_later_authorization_costs_no_head_and_is_still_read(cli, late_site, late_run):
    ran = cli("archive", "--source", late_site, "--json")
    assert (ran.code, ran.check("archive.authorization")["status"]) == (0, "pass")
    assert ran.check("archive.head")["detail"] == f"head {late_run.head[:12]} is in the store"


def test_a_file_that_the_validator_accepts_is_archived_and_exported(cli, late_site, tmp_path):
    batch = f"k1/turns/{ODD_FILE}/batch.json"
    assert b'"reward": 7, "reward": ' in (late_site / batch).read_bytes()
    assert cli("archive", "--source", late_site, "--export", tmp_path / "mirror").code == 0
    assert (tmp_path / "mirror" / batch).read_bytes() == (late_site / batch).read_bytes()
    assert audit(tmp_path / "mirror", ODD_FILE).verdict == "consistent"


@pytest.mark.parametrize(
    ("path", "value", "verdict"),
    [
        ("training.k1.caps.max_rollouts", 11, "inconclusive"),
        ("training.k1.caps.rollouts_per_task", [1, 3], "inconclusive"),
        ("max_batches", 2, "inconclusive"),
        ("max_output_tokens", 10, "inconclusive"),
        ("training.k1.caps.min_tasks", 4, "consistent"),
        ("training.k1.caps.rollouts_per_task", [5, 64], "consistent"),
        ("deadline", 1.5, "consistent"),
        ("training.head.optimizer_step", 7, "consistent"),
    ],
)
def test_a_turn_is_held_to_its_manifests_caps_deadline_and_step(site, path, value, verdict):
    for key, stated in (("training.epoch_index", 1), ("training.head", {"optimizer_step": 0})):
        edit(site / "mining.json", key, stated)
    assert audit(site, 1).check("turn.limits").status == "pass"
    edit(site / "mining.json", path, value)
    check = audit(site, 1).check("turn.limits")
    assert (check.status, path in check.detail, check.undecided) == ("warn", True, verdict == "inconclusive")


def test_a_step_of_another_kind_than_announced_is_a_warning(site):
    edit(site / "mining.json", "training.optimizer.implementation", "fresh-adam-one-step-from-zero-state-v833b")
    assert "sgd.version" in audit(site, 6).check("turn.limits").detail


# The real run's dated exceptions.


def as_real_run(site, monkeypatch):
    edit(site / "mining.json", "run_id", real_run.RUN_ID)
    monkeypatch.setattr(real_run, "values_at", lambda epoch: {})


def test_the_kl_term_may_be_dropped_only_after_the_day_that_it_was(site, monkeypatch):
    as_real_run(site, monkeypatch)
    edit(turn_file(site, 4), "training.train_params.kl_applied", 0.0)
    assert "recipe.attested" in failed(audit(site, 4))
    edit(turn_file(site, 4), "decision.decided_at", real_run.KL_REMOVED_AT)
    assert audit(site, 4).check("recipe.attested").status == "pass"


def test_a_relaxed_bar_is_held_neither_to_the_manifest_nor_to_the_round(site, monkeypatch):
    edit(turn_file(site, 6), "decision.z_min", 0.5)
    assert failed(audit(site, 6)) == {"recipe.attested", "gate.records"}
    monkeypatch.setattr(real_run, "RELAXED_BAR_EPOCHS", range(6, 7))
    assert audit(site, 6).verdict == "consistent"


def test_scaled_shares_are_a_doubt_only_on_their_days(site, monkeypatch):
    as_real_run(site, monkeypatch)
    edit(site / "k1.json", "score_sha256", other_hex)
    assert failed(ledger_report(site)) == {"ledger.shares"}
    edit(site / "k1.json", "generated_at", real_run.SCALED_SHARES[0])
    assert (failed(report := ledger_report(site)), undecided(report)) == (set(), {"ledger.shares"})


def test_an_output_of_the_earlier_caps_length_counts_as_capped(site, monkeypatch):
    turn = turn_file(site, 4)
    assert any(row["stop"] == "max_tokens" for row in load(turn)["training"]["trajectories"])

    def tokens(**overrides):
        report = replay.audit_turn(4, site, depth="documents", overrides={"overlong_end": 99} | overrides)
        return report.check("documents.tokens").status

    assert (tokens(), tokens(also_capped=64)) == ("warn", "pass")
    as_real_run(site, monkeypatch)
    monkeypatch.setattr(real_run, "EARLIER_CAP", 64)
    assert tokens() == "pass"


def test_a_source_without_its_ledger_cannot_pass(site):
    (site / "gate.json").unlink()
    assert "ledger.files" in undecided(ledger_report(site))


@pytest.mark.parametrize(("path", "value"), [("reward", DELETE), ("reward", times(1.01)), ("advantage", DELETE)])
def test_one_odd_figure_does_not_shield_a_turn_whose_window_is_assumed(site, path, value):
    rows = load(turn_file(site, 1))["training"]["trajectories"]
    longest = max(range(len(rows)), key=lambda row: rows[row]["tokens"])
    edit(turn_file(site, 1), f"training.trajectories.{longest}.{path}", value)
    step = describe(site, overlong_start=48)
    assert (step.assumption, step.objective_assumption) == (None, None)


def describe(site, **overrides):
    from replay.audit.options import Options
    from replay.publishers.affine.source import Source
    from replay.publishers.affine.turn.step import describe_turn

    return describe_turn(Source(site).open(), 1, Options(overrides=overrides)).own_findings()


def test_a_wrong_window_softens_only_what_it_can_move(site):
    assert "overlong_start" in describe(site, overlong_start=20).objective_assumption
    edit(turn_file(site, 1), "training.trajectories.2.actor_logprob_mean", plus(0.2))
    report = replay.audit_turn(1, site, overrides={"overlong_start": 20}, sample=12)
    assert failed(report) == {"replay.logprobs"}
    assert "rollouts.rewards" in undecided(report)
