"""The vectors of the rounds' spec, and the publisher's own files."""

import json
import shutil

import pytest

from replay.publishers.affine_lora import ids, pool
from replay.publishers.affine_lora.gate import drawing, draws, scoring
from replay.publishers.affine_lora.gate.confirmation import retest_bar
from replay.publishers.affine_lora.gate.judging import Judging
from replay.publishers.affine_lora.ledger.pay import King, paid_after
from replay.publishers.affine_lora.params import Params, params_hash, read_params_file
from replay.publishers.affine_lora.publisher import RoundsPublisher
from replay.publishers.affine_lora.record import Round
from replay.publishers.source import SiteChoice
from replay.schema import validate
from tests.helpers import SHARED, edit, load, needs_shared, plus
from tests.round_edits import assert_accuses, documents, head_file

pytestmark = needs_shared
REAL = SHARED / "real/v2/rounds"
HISTORY = REAL / "params-history.jsonl"
LIVE_PARAMS = SHARED / "real/v2/training/live-params.json"
SIMULATED = REAL / "simulated"
VECTORS = load(SHARED / "spec/vectors-v2-rounds.json") if SHARED.is_dir() else {}


def each_vector(name):
    cases = VECTORS.get(name, [])
    cases = cases["cases"] if isinstance(cases, dict) else cases
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.get("note"))


def close(value):
    return pytest.approx(value, abs=1e-12)


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_production_params_have_their_stated_hashes():
    stated = [row["params_hash"] for row in lines_of(HISTORY)]
    read = read_params_file(HISTORY)
    assert len(stated) == 6
    assert [ids.digest(params.data) for params in read] == stated
    assert {case["params_hash"] for case in VECTORS["params_hash"]} <= set(stated)


def test_production_params_are_well_formed_and_hold_no_unknown_rule():
    for params in (*read_params_file(HISTORY), *read_params_file(LIVE_PARAMS)):
        assert (params.faults, params.unknown_rules, params.unknown_trainer) == ({}, None, None)


def test_displayed_defaults_are_left_out_of_the_hash():
    case = VECTORS["params_hash"][0]
    params = next(row["params"] for row in lines_of(HISTORY) if row["params_hash"] == case["params_hash"])
    shown = params | {"max_stages": 5, "recipe": params["recipe"] | {"sft_weight": 1.0}}
    assert ids.digest(shown) == case["wrong_if_defaults_are_kept"]
    assert params_hash(shown) == case["params_hash"]


def test_the_recipe_id():
    case = VECTORS["params_hash"][1]
    by_hash = {ids.digest(params.data): params for params in read_params_file(HISTORY)}
    assert by_hash[case["params_hash"]].recipe_id == case["recipe_id"]


@each_vector("round_seed")
def test_round_seed(case):
    assert ids.round_seed(case["round_id"], case["head_version_id"], case["entropy"]) == case["round_seed"]


@each_vector("reply_seed")
def test_reply_seed(case):
    assert ids.reply_seed(case["round_seed"], case["task_id"], case["sample"]) == case["seed"]


def test_training_seeds():
    case = load(SHARED / "spec/vectors-v2-training.json")["seed"]
    job = ids.job_seed(case["round_seed"])
    assert job == case["scope_round"]
    assert ids.job_seed(case["round_seed"], case["batch_sha256"]) == case["scope_batch"]
    assert [ids.stage_seed(job, index) for index in range(5)] == case["stage_seeds_of_scope_round"]


@each_vector("stacked_head")
def test_stacked_head(case):
    assert ids.digest(case["head"]) == case["version_id"]


@each_vector("pass_chance")
def test_pass_chance(case):
    assert drawing.pass_chance(case["ability"], case["difficulty"]) == close(case["p"])


@each_vector("masses")
def test_masses(case):
    ours = drawing.masses(case["difficulty"], case["ability"], case["draw_rule"], case["uniform_frac"])
    assert ours == pytest.approx(case["mass"], abs=1, rel=0)


@each_vector("draw")
def test_draw(case):
    mass = {task: each for task, each in case["mass"].items() if task not in case["excluded"]}
    drawn = drawing.draw(case["round_seed"], mass, case["n_tasks"])
    assert (list(drawn), list(drawn.values())) == (case["task_ids"], case["weights"])


@each_vector("anchors")
def test_anchors(case):
    seed = case["round_seed"]
    rule = (case["anchor_n"], case["anchor_hi_share"], case["anchor_hi_p"])
    anchors = drawing.choose_anchors(seed, case["eligible"], *rule)
    assert anchors == case["anchor_ids"]
    places = drawing.anchor_positions(seed, len(anchors), len(anchors) + len(case["gate_task_ids"]))
    assert [case["task_ids"][place] for place in places] == anchors


@each_vector("kl_sample")
def test_kl_sample(case):
    ours = drawing.kl_positions(case["round_seed"], case["lora_hash"], case["outcomes"], case["kl_rollouts"])
    assert ours == case["positions"]


@each_vector("estimate")
def test_estimate(case):
    ours = scoring.estimate(case["weights"], case["entry"], case["head"], range(len(case["weights"])))
    stated = [case[key] for key in ("delta", "se", "z", "pass_rate", "null_pass_rate")]
    assert [ours.delta, ours.se, ours.z, ours.new_rate, ours.old_rate] == close(stated)


@each_vector("winner")
def test_winner(case):
    tasks = [f"task:{place}" for place in range(len(case["head"][0]))]
    anchors = [tasks[place] for place in case.get("anchor_positions", ())]
    kls = case.get("kl_tok", [None] * len(case["entries"]))
    record = {
        "n_tasks": len(tasks) - len(anchors),
        "draw": {"task_ids": tasks, "weights": [1.0] * len(tasks), "anchor_ids": anchors},
        "null_outcomes": {"box": case["head"]},
        "entries": [{"queue_pos": place, "status": "lost", "kl_tok": kl} for place, kl in enumerate(kls)],
        "entry_outcomes": [{"queue_pos": place, "outcomes": [each]} for place, each in enumerate(case["entries"])],
    }
    params = Params.read("params", VECTORS["winner"]["base_params"] | case["params"])
    judging = Judging(Round("round.json", record), params)
    assert judging.unread == []
    assert (judging.entries.index(judging.winner) if judging.winner else None) == case["winner"]


@each_vector("field_z")
def test_field_z(case):
    field = [[each] for each in case["entries"]]
    ours = scoring.field_zs(case["weights"], case["head"], field, range(len(case["weights"])))
    assert ours == close(case["field_z"])


@each_vector("early_drop")
def test_early_drop(case):
    looks = case["looks"]
    shares = zip(looks[:-1], [0.0, *looks], strict=False)
    lines = [scoring.drop_line(share, earlier, case["drop_alpha"], case["z_bar"]) for share, earlier in shares]
    assert lines == close(case["dropped_at_or_below_z"])


@each_vector("confirmation")
def test_confirmation(case):
    tasks = len(case["new"][0])
    ours = scoring.estimate([1.0] * tasks, case["new"], case["old"], range(tasks))
    bar = retest_bar(Params.read("params", {"crown_gate": "argmax_symmetric", "z_bar": case["z_bar"]}))
    assert [ours.delta, ours.z] == close([case["delta"], case["z"]])
    assert scoring.is_confirmed(ours, case["crown_z"], bar) == case["confirmed"]


@each_vector("payout")
def test_payout(case):
    kings = [King(**row) for row in case["kings_oldest_first"]]
    imported = [king for king in reversed(kings) if not king.number]
    wins = [king for king in kings if king.number]
    start = case["null_prune_from_round"]
    pruning = [ids.parse_round(each) for each in case["null_rounds"] if start and each >= start]
    for key, nulls in (("kings", []), ("paid_kings", pruning)):
        assert [king.uid for king in paid_after(imported, wins, nulls, case["kings_window"])] == case[key]


def test_the_live_reserve_is_read_by_its_manifest(tmp_path):
    shard = next(REAL.glob("0015-*.jsonl"))
    shards = tmp_path / "site/public/pool/reserve/shards"
    shards.mkdir(parents=True)
    shutil.copyfile(shard, shards / shard.name)
    shutil.copyfile(REAL / "reserve-manifest.excerpt.jsonl", shards.parent / "MANIFEST.jsonl")
    publisher = RoundsPublisher(SiteChoice(tmp_path / "site").site())
    [body] = lines_of(shard)
    assert len(pool.reserve_shards(publisher)) == 2
    found = pool.Pool(publisher).matching(f"{pool.SYSTEM_TEXT}\n\n{body['problem']}")
    assert found == [pool.Task(body["id"], body["problem"], body["answer"])]
    assert not publisher.unreadable

    (shards / shard.name).write_bytes(shard.read_bytes().replace(b'"answer":"', b'"answer":"1'))
    assert pool.Pool(publisher).by_id == {}
    assert "does not have the hash" in str(publisher.unreadable)


def test_the_live_rotation_fits_its_schema_and_its_rates_follow_from_one_ability():
    rotation = load(REAL / "rotation-r000069.excerpt.json")
    validate("lora-rotation", rotation, "rotation")
    ability = VECTORS["pass_chance"][0]["ability"]
    rates = [drawing.pass_chance(ability, row["irt_row"][0]) for row in rotation["retired"]]
    assert rates == close([row["p_or_rate"] for row in rotation["retired"]])


@pytest.fixture
def simulated_site(tmp_path):
    """The files of the publisher's own tests, where a site would have them."""
    site = tmp_path / "site"
    snapshot = load(SIMULATED / "irt-snapshot.json")
    places = {
        "round.json": site / "public/rounds/r000001/round.json",
        "irt-snapshot.json": site / f"public/irt/{snapshot['snapshot_id']}.json",
    }
    places |= {file.name: head_file(site, load(file)["head"]["version_id"]) for file in SIMULATED.glob("head-*")}
    for name, place in places.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(SIMULATED / name, place)
    return site


def test_the_publishers_heads_and_snapshot_have_their_ids(simulated_site):
    publisher = RoundsPublisher(SiteChoice(simulated_site).site())
    heads = sorted(simulated_site.glob("public/heads/*"))
    assert len(heads) == 2
    for file in heads:
        manifest = publisher.side_file("lora-head", f"/public/heads/{file.name}")
        assert manifest.faults == {}
        assert ids.digest(ids.without(manifest["head"], "version_id")) == file.stem
        assert ids.digest(manifest["base_files"]) == manifest["head.base_hash"]
    [file] = simulated_site.glob("public/irt/*")
    assert draws.snapshot_id(publisher.side_file("lora-snapshot", f"/public/irt/{file.name}")) == file.stem


def test_the_publishers_uniform_draw_is_the_pools_first_in_order():
    record = load(SIMULATED / "round.json")
    ordered = drawing.in_draw_order(record["round_seed"], [f"sim:{number}" for number in range(400)])
    assert ordered[: record["n_tasks"]] == record["draw"]["task_ids"]


@pytest.mark.parametrize("flags", [(), ("--params", HISTORY), ("--params", LIVE_PARAMS)])
def test_the_publishers_round_is_rescored_and_its_bars_are_unknown(cli, simulated_site, flags):
    ran = cli("verify", "gate-reveal", SIMULATED / "round.json", "--source", simulated_site, "--json", *flags)
    assert ran.code == 3
    assert ran.check("gate.scores")["status"] == "pass"
    assert "the bars are unknown" in ran.check("gate.decision")["detail"]
    assert ran.report["gate"]["z"] == close(VECTORS["estimate"][0]["z"])


def test_the_publishers_round_is_judged_under_production_params(cli, simulated_site):
    file = simulated_site / "public/rounds/r000001/round.json"
    params = read_params_file(HISTORY)[0]
    edit(file, "params_hash", ids.digest(params.data))
    edit(file, "recipe_id", params.recipe_id)
    ran = cli("verify", "gate-reveal", file, "--source", simulated_site, "--params", HISTORY, "--json")
    assert ran.check("recipe.attested")["status"] == "pass"
    assert "64 tasks were scored, and 100 must be" in ran.check("gate.decision")["detail"]
    assert ran.code == 1


def test_an_edit_to_the_publishers_round_is_caught(simulated_site):
    edit(simulated_site / "public/rounds/r000001/round.json", "entries.0.se", plus(1e-6))
    assert_accuses(documents(simulated_site, 1), "gate.scores", "entries[0].se")
