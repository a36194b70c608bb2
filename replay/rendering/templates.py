"""The Jinja environment that every page shares. It escapes all text, and shows control characters as escapes."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from replay.wording import printable


@cache
def _environment() -> Environment:
    return Environment(
        loader=PackageLoader("replay.rendering", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )


def template(name: str) -> Template:
    """The template at this path below `replay/rendering`."""
    return _environment().get_template(name)
