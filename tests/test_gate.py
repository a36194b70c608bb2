import pytest

import replay
from replay.publishers.affine.source import Source
from tests.helpers import DELETE, edit, failed, load, other_hex, plus, round_file, times, turn_file

GREEN = "green_turn."


def reveal_file(site, epoch):
    return site / f"gate/reveal/{epoch}.json"


def one_more_right(cells):
    cell = next(cell for cell in cells.values() if cell["w"])
    cell.update(c=cell["c"] + 1, w=cell["w"] - 1)
    return cells


@pytest.mark.parametrize(
    ("epoch", "era", "colour"), [(1, "A", "green"), (2, "B", "red"), (3, "C", "green"), (4, "D", "green")]
)
def test_each_era_is_confirmed_and_explained(site, epoch, era, colour):
    report = replay.verify_gate(epoch, site)
    assert (report.verdict, report.sections["gate"]["era"], report.sections["gate"]["decision"]) == (
        "consistent",
        era,
        colour,
    )
    assert f"about {'50' if era < 'C' else '16'}% of the time" in " ".join(report.summary)
    assert "publisher's claim" in report.scope
    assert ("private draw probabilities" in report.scope) == (era == "D")


@pytest.mark.parametrize(
    ("file", "epoch", "path", "value", "check_id"),
    [
        (reveal_file, 1, "sample_seed", other_hex, "gate.commitment"),
        (turn_file, 1, "decision.commitment", other_hex, "gate.commitment"),
        (reveal_file, 1, "pool", plus(300), "gate.draw"),
        (reveal_file, 1, "plan_seed", other_hex, "gate.plan_seed"),
        (reveal_file, 2, "standing_id", other_hex, "gate.plan_seed"),
        (reveal_file, 1, "head_per_task.*.tok", plus(1), "gate.cells"),
        (reveal_file, 1, "batch_tasks", [], "gate.batch"),
        (reveal_file, 1, "candidate_per_task", one_more_right, "gate.decision"),
        (reveal_file, 2, "revealed_after", "DECISION.json (green, today)", "gate.decision"),
        (reveal_file, 1, "decision_params.cap_max", 0.9, "gate.records"),
        (round_file, 3, "indices.0", plus(500), "gate.draw"),
        (round_file, 3, "baseline.blocks.2.plan_seed", other_hex, "gate.plan_seed"),
        (round_file, 3, "baseline.blocks.0.per_task.*.n", plus(1), "gate.cells"),
        (round_file, 3, "baseline.kept", lambda kept: kept[1:], "gate.baseline"),
        (reveal_file, 3, "candidate_per_task", one_more_right, "gate.baseline"),
        (round_file, 3, "turns.0.evaluated.sigma_run", 0.0, "gate.decision"),
        (round_file, 4, "secret", other_hex, "gate.commitment"),
        (round_file, 4, "drawn_ids", lambda ids: ids[1:], "gate.commitment"),
        (round_file, 4, "block_hash", other_hex, "gate.draw"),
        (round_file, 4, "settings.cap", 0.01, "gate.draw"),
        (round_file, 4, GREEN + "plan_seed", other_hex, "gate.plan_seed"),
        (round_file, 4, GREEN + "head_per_task.*.c", plus(1), "gate.cells"),
        (round_file, 4, GREEN + "evaluated.c_cap_rate", times(0.5), "gate.coverage"),
        (round_file, 4, GREEN + "evaluated.per_env.dapo.gain", times(2), "gate.decision"),
        (round_file, 4, "bar_z", 0.0, "gate.records"),
        (turn_file, 5, "decision.evaluated.z", 3.0, "gate.decision"),
    ],
)
def test_each_check_fails_on_its_lie(site, file, epoch, path, value, check_id):
    edit(file(site, epoch), path, value)
    assert check_id in failed(replay.verify_gate(epoch, site))


def test_the_reveals_own_checks_are_not_trusted(site):
    edit(reveal_file(site, 1), "checks.commitment_matches", False)
    assert replay.verify_gate(1, site).verdict == "consistent"


def test_a_withheld_or_deleted_reveal_is_explained_as_inconclusive(site):
    reveal_file(site, 2).unlink()
    for epoch in (2, 5):
        report = replay.verify_gate(epoch, site)
        assert report.verdict == "inconclusive"
        assert "RED: z = -" in report.summary[0]
    assert replay.audit_turn(2, site, depth="documents").verdict == "consistent"
    reveal_file(site, 1).unlink()
    assert replay.audit_turn(1, site, depth="documents").verdict == "inconclusive"


def test_missing_cells_that_could_flip_the_decision_are_a_warning(site, tmp_path):
    (file := tmp_path / "reveal.json").write_bytes(reveal_file(site, 1).read_bytes())
    edit(file, "checks", DELETE)
    edit(file, "candidate_per_task", lambda cells: dict(list(cells.items())[:50]))
    assert "enough to flip" in replay.verify_gate(file).check("gate.coverage").detail
    edit(file, "candidate_per_task", lambda cells: cells | {"9999": next(iter(cells.values()))})
    assert replay.verify_gate(file).check("gate.coverage").undecided


def test_a_run_noise_term_that_decides_is_flagged(site):
    edit(round_file(site, 3), "sigma_run", {"floor": 0.5})
    assert replay.verify_gate(3, site).check("gate.sigma").undecided


@pytest.mark.parametrize(("file", "epoch"), [(reveal_file, 1), (round_file, 4)])
def test_a_file_alone_needs_no_source(site, tmp_path, file, epoch):
    (copy := tmp_path / "saved.json").write_bytes(file(site, epoch).read_bytes())
    assert Source().beside(copy) is None
    assert replay.verify_gate(copy).verdict == "consistent"


def test_an_era_c_file_alone_lacks_something_and_accuses_nobody(site, tmp_path):
    for file in (reveal_file, round_file):
        (copy := tmp_path / "saved.json").write_bytes(file(site, 3).read_bytes())
        report = replay.verify_gate(copy)
        assert (report.verdict, report.check("gate.draw").status) == ("inconclusive", "pass")


def test_the_auditors_block_hash(site):
    stated = load(round_file(site, 4))["block_hash"]
    assert replay.verify_gate(4, site, block_hash=stated.upper()).check("gate.block_hash").status == "pass"
    assert failed(replay.verify_gate(4, site, block_hash=other_hex(stated))) == {"gate.block_hash"}
    assert replay.verify_gate(4, site, require=["gate.block_hash"]).verdict == "inconclusive"


def test_a_round_is_found_without_the_gate_index(site):
    (site / "gate/index.json").unlink()
    assert replay.verify_gate(4, site).check("gate.draw").status == "pass"


def test_from_epoch_296_a_native_batch_stays_in_the_sample(site, monkeypatch):
    edit(round_file(site, 3), "turns.0.batch_tasks", None)
    edit(reveal_file(site, 3), "batch_tasks", [])
    edit(reveal_file(site, 3), "evaluated_tasks", DELETE)
    assert replay.verify_gate(3, site).check("gate.batch").undecided
    monkeypatch.setattr("replay.publishers.affine.real_run.BATCH_KEPT_FROM_EPOCH", 3)
    assert replay.verify_gate(3, site).check("gate.batch").status == "pass"


def test_tasks_dropped_from_block_0_are_a_warning(site):
    file = round_file(site, 3)
    dropped = list(load(file)["baseline"]["blocks"]["0"]["per_task"])[60:]
    for block in range(4):
        edit(file, f"baseline.blocks.{block}.per_task", lambda cells: {k: cells[k] for k in cells if k not in dropped})
    for path in ("baseline.kept", "baseline.merged_per_task"):
        edit(file, path, DELETE)
    edit(turn_file(site, 3), "decision.sample_size", DELETE)
    reveal_file(site, 3).unlink()
    assert "enough to flip" in replay.verify_gate(3, site).check("gate.baseline").detail


def test_era_d_cells_that_oppose_the_green_are_a_doubt(site):
    def all_wrong(cells):
        return {task: cell | {"c": 0, "w": cell["w"] + cell["c"]} for task, cell in cells.items()}

    edit(round_file(site, 4), GREEN + "candidate_per_task", all_wrong)
    assert "far from a GREEN" in replay.verify_gate(4, site).check("gate.coverage").detail
