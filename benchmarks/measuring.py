"""What the benchmarks share: child processes whose time, peak memory and scratch disk are measured."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    scratch_bytes: int
    output: Any


def _folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += (Path(parent) / name).stat().st_size
    return total


def _high_water(pid: int) -> int:
    """Linux's own record. The figure that `wait4` gives would include this process's memory at the fork."""
    with suppress(OSError, StopIteration):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


def measured(arguments: Sequence[object], folder: Path, environment: Mapping[str, str] | None = None) -> Measured:
    """Run Python with a fresh store. Its last line of output must be JSON."""
    with tempfile.TemporaryDirectory(dir=folder) as store, tempfile.TemporaryFile() as out:
        env = os.environ | {"REPLAY_CACHE": store} | dict(environment or {})
        began, peak, scratch = time.perf_counter(), 0, 0
        child = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, env=env, stdout=out)
        while child.poll() is None:
            peak, scratch = max(peak, _high_water(child.pid)), max(scratch, _folder_bytes(Path(store) / "scratch"))
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        out.seek(0)
        return Measured(seconds, peak, scratch, json.loads(out.read().splitlines()[-1]))
