import codecs
import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
    return next(site.glob(f"gate/heldout/r*{epoch:06d}Z-*.json"))


def checkpoint(site, epoch, role="input_checkpoint"):
    return site / "checkpoints" / load(turn_file(site, epoch))["training"][role]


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
