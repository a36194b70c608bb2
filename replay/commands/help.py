"""The --help screens. typer's own show Python's types, and wrap an example so that it cannot be copied.

A command's docstring is its help, and ends with an "Example:" or "Examples:" paragraph of one command a line. Only
what click documents of commands and parameters is used here. Its classes are typed `Any`, since typer has lately
taken a private copy of them.
"""

import inspect
import re
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.text import Text
from typer.core import TyperArgument, TyperCommand, TyperGroup

from replay.rendering.columns import INDENT, show_hanging, show_paragraph

_EXAMPLES = re.compile(r"^Examples?:\n", re.MULTILINE)


def split_help(text: str | None) -> tuple[list[str], list[str]]:
    """Its paragraphs, and the lines of its examples."""
    prose, *examples = _EXAMPLES.split(inspect.cleandoc(text or ""), maxsplit=1)
    paragraphs = [" ".join(paragraph.split()) for paragraph in prose.strip().split("\n\n")]
    return paragraphs, [line.strip() for block in examples for line in block.splitlines() if line.strip()]


def _name(parameter: Any) -> str:
    if isinstance(parameter, TyperArgument):
        return parameter.metavar or str(parameter.name).upper()
    names = ", ".join(sorted(parameter.opts, key=len))
    return names if parameter.is_flag else f"{names} {parameter.metavar or 'VALUE'}"


def _usage(parameters: Sequence[Any]) -> list[str]:
    """The arguments, then the options that must be given."""
    pieces = []
    for each in parameters:
        if isinstance(each, TyperArgument):
            name = _name(each) if each.required else f"[{_name(each)}]"
            pieces.append(name if each.nargs == 1 else f"{name}...")
    required = [_name(each) for each in parameters if each.required and not isinstance(each, TyperArgument)]
    return [*pieces, *required, "[OPTIONS]"]


def _panels(parameters: Sequence[Any]) -> dict[str, list[tuple[str, str]]]:
    panels: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
    for each in parameters:
        if not each.hidden:
            title = "Arguments" if isinstance(each, TyperArgument) else getattr(each, "rich_help_panel", None)
            panels.setdefault(title or "Options", []).append((_name(each), each.help or ""))
    return panels


def _show(command: Any, ctx: Any, commands: Sequence[tuple[str, str]] = ()) -> None:
    console = Console()
    paragraphs, examples = split_help(command.help)
    show_paragraph(console, Text(" ".join(["Usage:", ctx.command_path, *command.collect_usage_pieces(ctx)]), "bold"))
    for paragraph in paragraphs:
        console.print()
        show_paragraph(console, Text(paragraph))
    for title, items in ({"Commands": commands} | _panels(command.get_params(ctx))).items():
        if items:
            console.print(Text(f"\n{title}:", "bold"))
            show_hanging(console, [(Text(name, "cyan"), Text(text)) for name, text in items], indent=INDENT)
    if examples:
        console.print(Text("\nExample:" if len(examples) == 1 else "\nExamples:", "bold"))
    for line in examples:
        console.print(Text(" " * INDENT + line, "dim" if line.startswith("#") else ""), soft_wrap=True)


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return _usage(self.params)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _show(self, ctx)


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _show(self, ctx, [(name, split_help(command.help)[0][0]) for name, command in self.commands.items()])
