import codecs
import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from replay.progress import Progress
from replay.publishers.affine.ledger.audit import audit_ledger
from replay.publishers.affine.source import Source
from simulator.wire import folder_hashes, named

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference data in ../shared is absent")
DELETE = object()

SAVED_AS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n") + "\n\n").encode(),
}


def load(path):
    return json.loads(Path(path).read_bytes())


def change(data, path, value):
    """Set, delete or (with a function) transform the field at a dotted path. `*` is an object's first key."""
    parts = path.split(".") if isinstance(path, str) else path
    for depth, part in enumerate(parts, 1):
        key = int(part) if isinstance(data, list) else next(iter(data)) if part == "*" else part
        if depth < len(parts):
            data = data[key]
        elif value is DELETE:
            del data[key]
        else:
            data[key] = value(data[key]) if callable(value) else value


def edit(file, path, value):
    change(data := load(file), path, value)
    file.write_text(json.dumps(data))


def plus(amount):
    return lambda value: value + amount


def times(factor):
    return lambda value: value * factor


def other_hex(text):
    return text[:-1] + ("1" if text[-1] == "0" else "0")


def turn_file(site, epoch):
    return site / f"k1/turns/{epoch}/turn.json"


def round_file(site, epoch):
    """Of the epoch's last run."""
    named = [row["heldout_round"] for row in load(site / "gate/index.json")["entries"] if row["epoch"] == epoch]
    return site / f"gate/heldout/{named[-1]}.json"


def lora_round_file(site, number):
    return site / f"public/rounds/r{number:06d}/round.json"


def checkpoint(site, epoch, role="input_checkpoint"):
    return site / "checkpoints" / load(turn_file(site, epoch))["training"][role]


def republish(site, epoch, alter):
    """Alter a turn's candidate, and put every hash back in order."""
    old = checkpoint(site, epoch, "output_checkpoint")
    alter(draft := shutil.copytree(old, site / "draft"))
    files = folder_hashes(draft)
    draft.rename(old.with_name(named(files)))
    for file in (
        *site.glob("*.json"),
        *site.glob("gate/**/*.json"),
        *site.glob("k1/turns/index.json"),
        turn_file(site, epoch),
    ):
        file.write_text(file.read_text().replace(old.name, named(files)))
    edit(turn_file(site, epoch), "candidate.files_sha256", files)


def fields(data, path=()):
    """Every field, but only the first two entries of a long list or table."""
    members = list(data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ())
    for key, value in members[:2] if isinstance(data, list) or len(members) > 40 else members:
        yield (*path, key), value
        yield from fields(value, (*path, key))


def ledger_report(source, **options):
    return audit_ledger(Source(source, **options), None, Progress())


def failed(report):
    return {check.id for check in report.checks if check.status == "fail"}


def undecided(report):
    return {check.id for check in report.checks if check.undecided}


def step_checks(report):
    """Every check of every step in a folder's report, as (step, check)."""
    return [(step["step"]["number"], check) for step in report.sections["steps"] for check in step["checks"]]


def troubles(report):
    return [(step, check) for step, check in step_checks(report) if check["status"] == "fail" or check["undecided"]]


def writable_copy(source, target):
    for path in source.rglob("*"):
        if path.is_file():
            (target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / path.relative_to(source))
    return target


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, **{"cwd": ROOT, "capture_output": True, "text": True, "timeout": 300} | options)


def torchrun(*arguments):
    """Two ranks on loopback. The system picks the port, so that no other test's connection can hold it."""
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    return python("-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, *arguments)
