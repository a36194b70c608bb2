"""Files of the real run."""

import shutil

import pytest

import replay
from benchmarks.synthetic import NINE_B, vision_shapes
from replay.document import Document
from replay.hashing import digest
from replay.models.config import read_architecture
from replay.models.layout import MULTIMODAL_PREFIX, Layout
from replay.publishers.affine import real_run
from replay.publishers.affine.manifest import announced_values
from replay.publishers.affine.turn import free_file
from replay.publishers.affine.turn.recipe import build_recipe, stated_values
from replay.publishers.affine.turn.record import Turn
from replay.schema import validate
from tests.helpers import SHARED, edit, load, needs_shared, other_hex, turn_file

pytestmark = needs_shared
REAL = SHARED / "real"


def test_the_manifest_validates_and_agrees_with_our_table():
    validate("manifest", manifest := load(REAL / "mining-e214.json"), "mining.json")
    announced, table = announced_values(Document("mining.json", manifest)), real_run.values_at(214)
    assert len(both := announced.keys() & table.keys()) > 15
    assert {name: announced[name].value for name in both} == {name: table[name] for name in both}
    assert (manifest["authority"], manifest["run_id"]) == (real_run.AUTHORITY, real_run.RUN_ID)


def test_checkpoint_ids_recompute():
    listings = [load(path) for path in REAL.glob("checkpoint-*.json")]
    assert [digest(each["files"]) for each in listings] == [each["id"] for each in listings]
    assert real_run.REFERENCE_ID in {each["id"] for each in listings}


def test_the_real_heads_tensors_are_the_ones_we_expect():
    model = read_architecture(load(REAL / "head/config.json"), "config.json")
    names = Layout(model, MULTIMODAL_PREFIX).shapes() | vision_shapes()
    assert names.keys() == load(REAL / "head/model.safetensors.index.json")["weight_map"].keys()
    assert model == read_architecture(NINE_B, "the benchmark's")


def test_the_signature_of_turn_600_verifies_until_a_byte_changes(tmp_path):
    (file := turn_file(tmp_path, 600)).parent.mkdir(parents=True)
    shutil.copyfile(REAL / "turn-e600.excerpt.json", file)
    assert free_file.dispatch_envelope(Turn("turn", load(file))) == load(REAL / "dispatch-e600.json")

    def status(check_id="dispatch.signature"):
        report = replay.audit_turn(600, tmp_path, depth="documents", authority=real_run.AUTHORITY, offline=True)
        return report.check(check_id).status

    assert (status(), status("recipe.attested")) == ("pass", "pass")
    edit(file, "dispatch.selected.0.prompt_sha256", other_hex)
    assert status() == "fail"


def test_the_rollouts_of_turn_600_recompute():
    turn = Turn("turn", load(REAL / "turn-e600.excerpt.json"))
    values = stated_values(turn, 600, real=True, overrides={})
    recipe, rows = build_recipe(turn, values), turn["training.trajectories"]
    assert values["overlong_end"].origin == real_run.TABLE
    found = [recipe.overlong.reward(10.0 * (row["outcome"] == "correct"), row["tokens"]) for row in rows]
    assert found == [row["reward"] for row in rows]
    first = [row for row in rows if row["task_id"] == rows[0]["task_id"]]
    assert recipe.weighting.advantages(found[: len(first)]) == pytest.approx([r["advantage"] for r in first], abs=1e-5)
    weight, kl = recipe.weighting.loss_scale / turn["training.trained_rollouts"], recipe.loss.kl
    assert [weight * (kl * r["k3_kl_mean"] - r["advantage"]) for r in rows] == pytest.approx(
        [r["loss"] for r in rows], rel=1e-6
    )


def test_the_round_of_turn_600_recomputes():
    report = replay.verify_gate(REAL / "round-e600.excerpt.json")
    assert {report.check(f"gate.{name}").status for name in ("commitment", "draw", "plan_seed", "decision")} == {"pass"}


def test_the_k1_excerpt(cli):
    ran = cli("verify", "ledger", REAL / "k1.excerpt.json", "--json")
    assert (ran.code, ran.check("ledger.payees")["status"], ran.check("ledger.shares")["status"]) == (0, "pass", "pass")
    for check_id, epoch in (("ledger.scores", "1199"), ("ledger.verdicts", "1211"), ("ledger.turns", "1162")):
        assert ran.check(check_id)["status"] == "warn"
        assert epoch in ran.check(check_id)["detail"]
