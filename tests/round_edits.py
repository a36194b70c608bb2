"""Edits to a site of rounds, and the audits that should notice them."""

import io
import json
import shutil
from contextlib import contextmanager
from dataclasses import replace

from rich.console import Console

import replay
from replay.progress import Progress
from replay.publishers.affine_lora.protocol import Rounds
from replay.publishers.protocol import Request
from replay.publishers.source import SiteChoice
from replay.rendering.page import render_page
from replay.rendering.terminal import show
from replay.schema import validate
from replay.trust import Verdict
from simulator.rounds.plans import Plan, entrants
from simulator.rounds.run import Run
from simulator.wire import named
from tests.helpers import DELETE, change, edit, failed, load, lora_round_file, other_hex, undecided

LOSSES = ("deleted", "null", "blank", "wrong type")
CHANGES = ("huge", "negative", "other")
WON = Plan(entrants("wins", "weak"))
NULL = Plan(entrants("weak"))


def documents(site, number, **options):
    return replay.audit_round(number, site, depth="documents", **options)


def gate(site, number, **options):
    return replay.verify_gate(f"r{number:06d}", site, **options)


def ledger(site, params=None):
    return Rounds().audit_ledger(SiteChoice(site), None, Request(params=params), Progress())


def chain_file(site):
    return site / "public/head_chain.json"


def head_file(site, version_id):
    return site / f"public/heads/{version_id}.json"


def snapshot_file(site, number):
    return site / f"public/irt/{load(lora_round_file(site, number))['irt_snapshot_id']}.json"


def rotation_file(site, number):
    return site / f"public/pool/rotation/r{number:06d}.json"


def edit_all(file, edits):
    for path, value in edits.items():
        edit(file, path, value)


def edit_manifest(site, edits):
    """In both copies, with the digest put back in order."""
    data = load(site / "mining.json")
    for path, value in edits.items():
        change(data, path, value)
    sealed = {key: value for key, value in data.items() if key not in ("snapshot_digest", "contract")}
    for file in (site / "mining.json", site / "public/mining.json"):
        file.write_text(json.dumps(data | {"snapshot_digest": named(sealed)}))


def edit_round(site, number, edits):
    """In the round's file, and in the manifest's row, as far as that repeats it."""
    file = lora_round_file(site, number)
    edit_all(file, edits)
    record = load(file)

    def repeated(row):
        if row["round_id"] != record["round_id"]:
            return row
        return {key: record[key] for key in row if key in record}

    edit_manifest(site, {"history": lambda rows: [repeated(row) for row in rows]})


def assert_passes(report):
    assert report.verdict is Verdict.CONSISTENT, [each for each in report.checks if each.status != "pass"]


def assert_accuses(report, check_id, words=""):
    assert check_id in failed(report), report.check(check_id)
    assert words in report.check(check_id).detail


def assert_doubts(report, check_id, words=""):
    assert not failed(report), [each for each in report.checks if each.status == "fail"]
    assert check_id in undecided(report), report.check(check_id)
    assert words in report.check(check_id).detail


def assert_warns(report, check_id, words=""):
    assert_passes(report)
    assert report.check(check_id).status == "warn"
    assert words in report.check(check_id).detail


def _other(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 1
    if isinstance(value, str):
        return value.replace("P", "F", 1) if set(value) <= set("PFCE-") and value else other_hex(value or "xx")
    if isinstance(value, list):
        return value[1:] + value[:1] if len(value) > 1 else value * 2
    return {"other": None} if isinstance(value, dict) else 1


def after(mishap, value):
    """What a mishap leaves of a value. A number's blank is an empty text, since 0 is a figure like any other."""
    return {
        "deleted": DELETE,
        "null": None,
        "blank": type(value)() if isinstance(value, list | dict) else "",
        "wrong type": [[]] if isinstance(value, str) else "many",
        "huge": 2**62 if type(value) is int else 1e99,
        "negative": -1,
        "other": _other(value),
    }[mishap]


@contextmanager
def spoiled(file, path, value):
    original = file.read_bytes()
    edit(file, path, value)
    try:
        yield
    finally:
        file.write_bytes(original)


def report_or_refusal(audit, *arguments):
    """None if the audit refuses its input, as it may."""
    try:
        return audit(*arguments)
    except replay.ReplayError as error:
        if "a fault in grpo-replay" in str(error):
            raise
        return None


def assert_renders(report):
    validate("report", json.loads(json.dumps(report.to_dict(), allow_nan=False)), "the report")
    printed = io.StringIO()
    show(Console(file=printed, width=200), report)
    assert report.verdict.upper() in printed.getvalue()
    assert "</html>" in render_page(report)


def accused_rounds(run, **options):
    """The checks that fail, by round. The ledger is round 0."""
    reports = [ledger(run.site, **options), *(documents(run.site, n + 1, **options) for n in range(len(run.rounds)))]
    return {number: failed(report) for number, report in enumerate(reports) if failed(report)}


def assert_all_pass(run, **options):
    assert_passes(ledger(run.site, **options))
    for number in range(1, len(run.rounds) + 1):
        assert_passes(documents(run.site, number, **options))


def saved_params(folder, *params):
    file = folder / "params.json"
    file.write_text(json.dumps(params))
    return file


def played(folder, *plans, **params):
    run = Run(folder, params=params)
    for plan in plans:
        run.publish(replace(plan, replies=False))
    return run


def without_weights(run, folder):
    """A copy of the site that serves the judging and the ledger, and is quick to make."""
    return shutil.copytree(run.site, folder / "rounds site", ignore=shutil.ignore_patterns("signed", "rollouts"))


def take_down(site, last):
    """Rounds 1 to `last` leave the site, its index and the manifest's history."""
    for number in range(1, last + 1):
        shutil.rmtree(lora_round_file(site, number).parent)
    edit_manifest(site, {"history": lambda rows: rows[last:]})
    edit(site / "public/pull_index.json", "files", lambda paths: [path for path in paths if (site / path).exists()])
