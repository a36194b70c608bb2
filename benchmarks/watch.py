"""`replay watch --once` on a long run, served on loopback: the first visit, and visits that find nothing new.

python -m benchmarks.watch [--steps 2000] [--protocol turns|rounds] [--keep DIR]

Times are of the whole command, from the start of Python. `--keep` holds the site for another run.
"""

import argparse
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measuring import Measured, measured
from replay.watch import state as stored
from simulator import histories
from simulator.rounds import histories as round_histories

REPEATS = 5
DAY_SECONDS = 24 * 3600


@contextmanager
def served(site: Path, port: int) -> Iterator[str]:
    """By Python's own file server, in another process. It opens a connection for each request."""
    command = [sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", "--directory", str(site), str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            assert server.stdout and server.stdout.readline(), f"port {port} is taken"
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def touch_manifest(site: Path) -> None:
    """As the live site does each minute."""
    manifest = json.loads((site / "mining.json").read_bytes())
    (site / "mining.json").write_text(json.dumps(manifest | {"generated_at": time.time()}))


def age_records(out: Path) -> None:
    """As if the last visit had been yesterday."""
    state = stored.load(out)
    assert state
    for track in state.tracks.values():
        for record in track.records.values():
            record.compared_at -= DAY_SECONDS
    stored.save(out, state)


def run(folder: Path, protocol: str, steps: int) -> None:
    site, out = folder / "site", folder / "watch"
    for earlier in (out, folder / "cache"):
        shutil.rmtree(earlier, ignore_errors=True)
    if not site.exists():
        (histories if protocol == "turns" else round_histories).long_run(folder, steps)
    with served(site, free_port()) as url:

        def visit() -> Measured:
            arguments = ["cli.py", "watch", "--once", "--json", "--out", out, "--source", url]
            return measured(arguments, folder, {"REPLAY_CACHE": str(folder / "cache")})

        def pages() -> dict[Path, int]:
            return {path: path.stat().st_mtime_ns for path in (out / "steps").iterdir()}

        first = visit()
        before = pages()
        print(f"First visit: {first.seconds:.1f} s; {first.output['scope']}")
        for name, prepare in (("Soon after", lambda: None), ("A day after", lambda: age_records(out))):
            visits = []
            for _ in range(REPEATS):
                prepare()
                touch_manifest(site)
                visits.append(visit())
            assert not any(each.output["watch"]["exit_code"] or each.output["watch"]["audited"] for each in visits)
            seconds = sorted(each.seconds for each in visits)
            share = f"1/{first.seconds / seconds[REPEATS // 2]:.0f} of the first"
            compared = visits[-1].output["watch"]["compared"]
            print(f"{name}: {seconds[0]:.2f} to {seconds[-1]:.2f} s, {share}; {compared:,} records compared")
        rewritten = sum(before.get(path) != time for path, time in pages().items())
        print(f"{rewritten} of {len(before):,} step files were rewritten")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--protocol", choices=("turns", "rounds"), default="turns")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        run((options.keep or Path(name)).resolve(), options.protocol, options.steps)


if __name__ == "__main__":
    main()
