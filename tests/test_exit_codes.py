"""Exit 1 means a mismatch and nothing else, and the API raises ReplayError wherever a command exits with 2."""

import errno
import os
import sys
from types import SimpleNamespace

import pytest
import typer

import replay
from replay.commands import shared
from replay.commands.main import replay_app, run
from replay.rendering.progress import TerminalProgress
from replay.report import Report
from replay.trust import Check


def run_command(body):
    app = typer.Typer(pretty_exceptions_enable=False)
    app.command()(lambda: body())
    return run(app, "replay", [])


def report_of(status):
    return Report("a turn", "a test", (Check("a.b", status, "said", undecided=status == "skipped"),))


@pytest.fixture
def unread_pipe():
    files = []

    def opened():
        reader, writer = os.pipe()
        os.close(reader)
        files.append(os.fdopen(writer, "w"))
        return files[-1]

    yield opened
    for file in files:
        file.close()


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(("status", "code"), [("pass", 0), ("fail", 1), ("skipped", 3)])
def test_a_closed_pipe_changes_neither_the_code_nor_the_page(monkeypatch, tmp_path, unread_pipe, as_json, status, code):
    def audit():
        TerminalProgress().note("working")
        shared.Output(as_json, tmp_path / "page.html").emit(report_of(status))

    monkeypatch.setattr(sys, "stdout", unread_pipe())
    monkeypatch.setattr(sys, "stderr", unread_pipe())
    assert (run_command(audit), (tmp_path / "page.html").exists()) == (code, True)


@pytest.mark.parametrize(("words", "code"), [("--help", 0), ("--version", 0), ("--wrong", 2), ("turn", 2)])
def test_help_and_errors_into_a_closed_pipe(monkeypatch, unread_pipe, words, code):
    monkeypatch.setattr(sys, "stdout", unread_pipe())
    monkeypatch.setattr(sys, "stderr", unread_pipe())
    assert run(replay_app, "replay", [words]) == code


def test_a_report_lost_to_a_full_disk_is_no_report(monkeypatch, tmp_path, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with (tmp_path / "out").open("w") as file:
        monkeypatch.setattr(sys, "stdout", SimpleNamespace(write=full, flush=file.flush, fileno=file.fileno))
        assert run_command(lambda: shared.Output(as_json=True).emit(report_of("pass"))) == 2
    assert "stdout: No space left" in capsys.readouterr().err


@pytest.mark.parametrize(
    "error", [typer.Abort(), EOFError(), BrokenPipeError(errno.EPIPE, "a worker's"), SystemExit(1), SystemExit("why")]
)
def test_nothing_but_a_verdict_exits_with_1(capsys, error):
    def fail():
        raise error

    assert run_command(fail) == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: ")


def test_a_page_that_cannot_be_written_is_named(tmp_path, capsys):
    output = shared.Output(html=tmp_path / "late" / "page.html")
    (tmp_path / "late").touch()
    assert run_command(lambda: output.emit(report_of("fail"))) == 2
    assert "page.html: cannot be written" in capsys.readouterr().err


def test_a_demo_that_goes_wrong_is_no_mismatch(cli, monkeypatch):
    monkeypatch.setattr("replay.audit.fixtures.audit_fixture", lambda *_: (report_of("pass"), None))
    ran = cli("demo", "--json")
    ran.assert_refused("the demo's verdicts")
    assert ran.err.startswith("Loading PyTorch")


@pytest.mark.parametrize("error", [PermissionError(errno.EACCES, "denied"), MemoryError(), KeyError("/a?Signature=x")])
@pytest.mark.parametrize("name", [name for name in replay.__all__ if name.islower() and not name.startswith("_")])
def test_every_public_function_raises_only_replay_errors(monkeypatch, tmp_path, name, error):
    class Failing:
        def __fspath__(self):
            raise error

    monkeypatch.setitem(sys.modules, "replay.publishers.trl.recorder", SimpleNamespace(attach=None))
    with pytest.raises(replay.ReplayError) as raised:
        getattr(replay, name)(Failing(), Failing())
    assert raised.value.__cause__ is error
    assert "Signature" not in str(raised.value)
