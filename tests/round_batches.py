"""Small sites for the tests of batches, replies and adapters, and ways to alter them with every hash in order."""

import gzip
import json
from dataclasses import replace

import replay
from simulator.rounds.conduct import Lie
from simulator.rounds.params import changed, params_hash, recipe_id
from simulator.rounds.plans import Plan, entrants
from simulator.rounds.run import Run
from simulator.wire import compact, hashed, write
from tests.helpers import load, lora_round_file

WON = Plan(entrants("wins"), replies=False)
REPLIES = "public/rollouts/gate/r000001"


def one_round(folder, *, lie=None, options=None, **plan):
    """A run of one round with a winner, which has no reply files unless `replies` says so."""
    run = Run(folder, **options or {})
    run.publish(replace(WON, lie=lie, **plan))
    return run


def lie_with(**hooks):
    """A lie in round 1. Each hook takes the arguments of the method that it replaces."""
    return type("Told", (Lie,), {name: staticmethod(hook) for name, hook in hooks.items()})("r000001")


def audit(site, number=1, depth="weights", **options):
    return replay.audit_round(number, site, depth=depth, threads=1, **options)


def check_of(report, check_id):
    return next(check for check in report.checks if check.id == check_id)


def standing(check):
    """pass, fail, warn or skipped; `doubt` for an undecided warning, and `unread` for an undecided skip."""
    return {"warn": "doubt", "skipped": "unread"}[check.status] if check.undecided else check.status


def assert_check(report, check_id, expected, *words):
    check = check_of(report, check_id)
    assert standing(check) == expected, check
    assert all(word in check.detail for word in words), check


def batch_file(site, number=1):
    return lora_round_file(site, number).with_name("batch.json")


def resubmit(run, batch, **params):
    """Make this the batch of round 1's winner, under other params. Only the batch's own checks stay in order."""
    raw = batch if isinstance(batch, bytes) else json.dumps(batch).encode()
    batch_file(run.site).write_bytes(raw)
    record, params = load(lora_round_file(run.site, 1)), changed(run.params, params)
    record |= {"params_hash": params_hash(params), "recipe_id": recipe_id(params)}
    next(entry for entry in record["entries"] if entry["status"] == "winner")["batch_sha256"] = hashed(raw)
    lora_round_file(run.site, 1).write_bytes(compact(record))
    write(run.site / "params" / f"{record['params_hash']}.json", compact(params))


def read_rows(site, name="winner"):
    raw = (site / REPLIES / f"{name}.jsonl.gz").read_bytes()
    return [json.loads(line) for line in gzip.decompress(raw).splitlines()]


def republish_rows(site, rows, name="winner"):
    """Replace one reply file of round 1, and its hashes. A row in bytes is written as it is."""
    lines = [row if isinstance(row, bytes) else json.dumps(row).encode() for row in rows]
    raw = gzip.compress(b"\n".join(lines), compresslevel=1)
    key = f"{REPLIES}/{name}.jsonl.gz"
    (site / key).write_bytes(raw)
    meta = load(site / REPLIES / "meta.json")
    next(file for file in meta["files"] if file["key"] == key).update(sha256=hashed(raw), rows=len(rows))
    meta["sha256"] = hashed(json.dumps({file["key"]: file["sha256"] for file in meta["files"]}, sort_keys=True))
    (site / REPLIES / "meta.json").write_bytes(compact(meta))


def hide_math_verify(monkeypatch):
    from importlib import util

    find = util.find_spec
    monkeypatch.setattr(util, "find_spec", lambda name, *rest: None if name == "math_verify" else find(name, *rest))


def grade_in_process(monkeypatch, result=None):
    """Spare the seconds that a worker takes to start. With a result, every job gets that."""
    from replay.publishers.affine_lora.replies import graders

    monkeypatch.setattr(graders, "run_isolated", lambda jobs, *_: [result or job.work() for job in jobs])
