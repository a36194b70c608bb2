"""A watch that is killed, or whose disk fills, at any of its writes, goes on where it stopped."""

import errno
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from replay.watch import desk
from simulator import histories
from tests.helpers import ROOT, edit, load, plus, turn_file
from tests.watching import ATOM, Watch

EVENTS = ["deletion", "edit", "mismatch"]


class Killed(BaseException):
    pass


@pytest.fixture(scope="session")
def three_turns(tmp_path_factory):
    return histories.long_run(tmp_path_factory.mktemp("three"), 3).site


@pytest.fixture
def site(three_turns, tmp_path):
    return shutil.copytree(three_turns, tmp_path / "site")


@pytest.fixture
def watch(cli, site, tmp_path):
    """It has made one visit. Since then, turn 1 was deleted and turn 2 falsified."""
    watch = Watch(cli, tmp_path, site, "--depth", "documents")
    watch.expect(0)
    turn_file(site, 1).unlink()
    edit(turn_file(site, 2), "training.objective_loss", plus(0.5))
    return watch


@contextmanager
def failing_from(monkeypatch, first, error, folder):
    """Every file in the folder is put in place by a rename. From the `first` of these on, each fails."""
    renames = []
    rename = Path.replace

    def replace(path, target):
        if target.is_relative_to(folder):
            renames.append(target)
            if len(renames) > first:
                raise error
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        yield renames


@pytest.mark.parametrize("error", [Killed(), OSError(errno.ENOSPC, "No space left on device")], ids=["kill", "full"])
def test_no_write_is_a_bad_moment(watch, cli, tmp_path, store_root, monkeypatch, error):
    monkeypatch.setattr(desk, "SAVE_SECONDS", 0)
    sent = []
    monkeypatch.setattr(
        desk, "announce", lambda command, state, finding: sent.append((finding.kind, state.guid(finding)))
    )
    kept = {folder: shutil.copytree(folder, tmp_path / f"kept {folder.name}") for folder in (watch.out, store_root)}
    first = 0
    while True:
        for folder, copy in kept.items():
            shutil.rmtree(folder)
            shutil.copytree(copy, folder)
        sent.clear()
        with failing_from(monkeypatch, first, error, tmp_path) as renames:
            ran = cli(*watch.arguments("--once"))
        if len(renames) <= first:
            break
        assert ran.code in (1, 2), renames[first]
        if isinstance(error, OSError):
            assert "free some disk" in ran.out + ran.err
            assert "a fault in" not in ran.out + ran.err
        visited = watch.visit()
        assert (visited.code, visited.counts) == (1, {"turns": {"passed": 2, "mismatch": 1}}), renames[first]
        # One may have been sent just before the write that would have noted it. It is then sent again, under its id.
        assert sorted(kind for kind, _ in set(sent)) == EVENTS, renames[first]
        assert len(sent) <= len(EVENTS) + 1
        assert {entry.findtext(f"{ATOM}id") for entry in watch.feed()} == {guid for _, guid in sent}
        # The archive's many writes are all alike.
        first += 1 if renames[first].is_relative_to(watch.out) else 7
    assert first > 20


def test_an_edit_found_by_a_visit_that_was_cut_short_still_counts_once(cli, site, tmp_path, monkeypatch):
    watch = Watch(cli, tmp_path, site, "--depth", "documents")
    watch.expect(0)
    turn_file(site, 1).unlink()

    def kill(*_):
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr("replay.watch.track.audit_step", kill)
        cli(*watch.arguments("--once"))
    assert len(watch.received()) == 1
    watch.expect(3)
    watch.expect(0)


def test_a_store_that_fills_is_announced_and_the_work_is_done_later(watch, cli, store_root, monkeypatch):
    with failing_from(monkeypatch, 0, OSError(errno.ENOSPC, "No space left on device"), store_root):
        (finding,) = watch.expect(2, "stopped").announced
        watch.acknowledge()
        watch.expect(2)
    assert "free some disk" in finding["details"][0]
    watch.expect(1, *EVENTS)


def test_a_real_kill_leaves_no_lock_and_no_litter(watch, tmp_path):
    started = tmp_path / "started"
    arguments = watch.arguments("--once", "--on-finding", f"touch '{started}'; sleep 2")
    with subprocess.Popen([sys.executable, "cli.py", *arguments], cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        while not started.exists() and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    litter = watch.out / "steps/.0123456789abcdef.tmp"
    litter.write_text("half a page")
    watch.expect(1, *EVENTS)
    assert not litter.exists()
    assert load(watch.out / "report.json")["verdict"] == "mismatch"
