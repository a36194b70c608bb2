"""Every --help screen, and the examples in it."""

import re
import shlex

import pytest
import typer

from replay.commands.help import split_help
from replay.commands.main import replay_app, run, verify_app

PROGRAMS = {"replay": typer.main.get_command(replay_app), "verify": typer.main.get_command(verify_app)}


def walk(command, path):
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from walk(each, (*path, name))


COMMANDS = dict(walk(PROGRAMS["replay"], ("replay",)))
every_command = pytest.mark.parametrize("path", COMMANDS, ids=" ".join)


def parsed(example):
    """The command that a line would run. It raises if the line would be refused for its flags or arguments."""
    program, *words = shlex.split(example)
    path = ("replay",) if program == "replay" else ("replay", program)
    command = PROGRAMS[program]
    while hasattr(command, "commands"):
        path += (words.pop(0),)
        command = command.commands[path[-1]]
    command.make_context(path[-1], words)
    return path


@every_command
def test_each_command_has_examples_of_itself_that_it_would_accept(path):
    examples = [line for line in split_help(COMMANDS[path].help)[1] if not line.startswith("#")]
    assert examples
    assert {parsed(each)[: len(path)] for each in examples} == {path}


@pytest.mark.parametrize("example", ["replay turn 1 --updates 2", "replay head", "verify ledger a b"])
def test_a_wrong_example_would_be_noticed(example):
    with pytest.raises(Exception, match=r"No such option|Missing|extra argument|out"):
        parsed(example)


@every_command
def test_help_shows_every_flag_and_whole_examples_and_no_python(cli, monkeypatch, path):
    monkeypatch.setenv("COLUMNS", "80")
    ran = cli(*path[1:], "--help")
    lines = ran.out.splitlines()
    assert (ran.code, max(map(len, lines)) <= 80) == (0, True)
    assert not re.search(r"<(bool|str|int|float|[Pp]ath|list)|\[\[|\{[A-Z]|\.\.\.\W?\.\.\.| VALUE\b", ran.out)
    assert all(f"  {example}" in lines for example in split_help(COMMANDS[path].help)[1])
    flags = [name for each in COMMANDS[path].params if not each.hidden for name in each.opts if name.startswith("--")]
    assert all(f"\n  {flag} " in ran.out for flag in flags)


@pytest.mark.parametrize(
    ("words", "usage"),
    [
        ("sql -h", "verify sql PREDICTIONS... --databases DIR [OPTIONS]"),
        ("ledger one two", "verify ledger [FILE] [OPTIONS]"),
        ("", "verify [OPTIONS] COMMAND [ARGS]..."),
    ],
)
def test_usage_says_what_must_be_given(capsys, words, usage):
    run(verify_app, "verify", words.split())
    assert f"Usage: {usage}" in "".join(capsys.readouterr())
