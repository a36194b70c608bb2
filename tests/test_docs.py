"""The manual, held against the product: its commands, its sample output, its links and its code."""

import re
import runpy
import shlex
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass
from string import Template
from types import ModuleType

import pytest

from tests.helpers import ROOT
from tests.test_help import COMMANDS, parsed

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^\$ |^\s*|run: |--no-python |bin/)((?:replay|verify) .*)")
"""In a shell, a sample session, a workflow, under torchrun or in a systemd unit."""
UNSET_VARIABLE = re.compile(r"\$\{\w+:\+[^}]*\}")
SHELL_OPERATORS = ("|", "||", "&&", ";", ">", ">>")
SHIPPED = ("fixtures", "examples")
GAP = "..."
"""Stands for what a sample leaves out."""
FITTED = re.compile(r"\S+ ± \S+ \(z = \S+\)")
"""A fit's figures vary with the auditor's seed."""


@dataclass(frozen=True)
class Example:
    words: tuple[str, ...]
    exit_code: int
    """0, unless its comment begins with `exit N:`."""

    @property
    def arguments(self):
        return self.words[1:] if self.words[0] == "replay" else self.words

    @property
    def runs_in_a_clone(self):
        """It reads only what is shipped, and ends by itself."""
        is_endless = "--watch" in self.words or (self.words[1] == "watch" and "--once" not in self.words)
        return not is_endless and any(word.startswith((*SHIPPED, "my-fixtures")) for word in self.words)


def blocks(page, *languages):
    return [body for language, body in BLOCK.findall(PAGES[page]) if language in languages]


def prose(page):
    return BLOCK.sub("", PAGES[page])


def examples_in(block):
    variables = {}
    for line in block.replace("\\\n", " ").splitlines():
        if assignment := re.match(r"([A-Z]+)=(\S+)", line):
            variables[assignment[1]] = Template(assignment[2]).safe_substitute(variables)
        elif command := COMMAND.search(line):
            text = Template(UNSET_VARIABLE.sub("", command[1])).safe_substitute(variables)
            words = shlex.split(text, comments=True)
            end = next((place for place, word in enumerate(words) if word in SHELL_OPERATORS), len(words))
            code = re.search(r"# exit (\d):", line)
            yield Example(tuple(words[:end]), int(code[1]) if code else 0)


def examples(page, *languages):
    return [example for block in blocks(page, *languages) for example in examples_in(block)]


def anchors(text):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)$", BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A working folder with what a clone ships. No command can fall back on the live site."""
    (folder := tmp_path / "clone").mkdir()
    for name in SHIPPED:
        (folder / name).symlink_to(ROOT / name)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("REPLAY_SOURCE", str(tmp_path / "no source"))
    return folder


@pytest.mark.parametrize("page", PAGES)
def test_every_command_line_would_be_accepted(page, clone):
    for example in examples(page, "sh", "console", "yaml", "ini"):
        parsed(shlex.join(example.words))


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_flags_in_the_text_exist(page):
    for mention in re.findall(r"`((?:replay|verify) [a-z][^`]*)`", prose(page)):
        words = mention.split()
        path = ("replay",)
        rest = words[1:] if words[0] == "replay" else words
        while rest and rest[0] != GAP and hasattr(COMMANDS[path], "commands"):
            path += (rest.pop(0),)
            assert path in COMMANDS, mention
        flags = {flag for parameter in COMMANDS[path].params for flag in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", mention)) <= flags | {"--help"}, mention


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = (ROOT / page).parent / name if name else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target.read_text()), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[[^]]+\]\((docs/\w[\w-]*\.md)\) \|", PAGES["README.md"], re.MULTILINE)
    assert sorted(listed) == sorted(PAGES.keys() - {"README.md"})


@pytest.mark.parametrize("page", [page for page in PAGES if any(each.runs_in_a_clone for each in examples(page, "sh"))])
def test_commands_on_shipped_files_run(page, clone, cli):
    for example in examples(page, "sh"):
        if example.runs_in_a_clone:
            ran = cli(*example.arguments)
            assert ran.code == example.exit_code, f"{shlex.join(example.words)}\n{ran.out}{ran.err}"


@pytest.mark.parametrize("page", ["README.md", "docs/sql.md"])
def test_sample_output_is_what_is_printed(page, clone, cli):
    """Lines may be wrapped at any width."""
    (session,) = blocks(page, "console")
    for sample in session.split("$ ")[1:]:
        command, _, shown = sample.partition("\n")
        (example,) = examples_in(command)
        printed = " ".join(cli(*example.arguments).out.split())
        parts = FITTED.sub(GAP, shown).split(GAP)
        assert re.fullmatch(".*".join(re.escape(" ".join(part.split())) for part in parts), printed), printed


def test_the_python_example_of_the_api_runs(clone, capsys):
    (script,) = blocks("docs/reports.md", "python")
    exec(script, {})
    assert capsys.readouterr().out.startswith("consistent 0 ")


def test_the_example_database_is_what_its_script_makes():
    folder = ROOT / "examples/sql"
    with closing(sqlite3.connect(":memory:")) as made, closing(sqlite3.connect(folder / "orchard.sqlite")) as shipped:
        made.executescript((folder / "orchard.sql").read_text())
        assert list(made.iterdump()) == list(shipped.iterdump())


def test_the_code_that_extends_the_audit_does_what_its_page_says(clone, capsys, monkeypatch):
    import torch
    from transformers import LlamaForCausalLM

    page = "docs/extending.md"
    for line in "".join(blocks(page, "sh")).splitlines():
        monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True)[1:])
        runpy.run_path(sys.argv[0], run_name="__main__")
    capsys.readouterr()
    script = ModuleType("extending")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    exec("\n".join(blocks(page, "python")), vars(script))
    assert [capsys.readouterr().out] == blocks(page, "text")

    model = LlamaForCausalLM.from_pretrained("honest/before")
    for row in script.rows:
        tokens = torch.from_numpy(row.tokens.tokens)
        logits = model(tokens[None, :-1]).logits[0, row.tokens.prompt_length - 1 :]
        minus_logp = torch.nn.functional.cross_entropy(logits, tokens[row.tokens.prompt_length :])
        (row.advantage * minus_logp / len(script.rows)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9).step()
    for name, weights in model.state_dict().items():
        assert script.new_weights[name] == pytest.approx(weights.numpy().ravel(), abs=1e-6), name


def test_the_page_on_extending_names_every_method_of_a_protocol():
    from replay.publishers.protocol import SiteProtocol

    methods = [name for name in vars(SiteProtocol) if not name.startswith("_")]
    assert [name for name in methods if f"`{name}`" not in PAGES["docs/extending.md"]] == []
