"""The Jinja environment that every page shares. It escapes all text, and shows control characters as escapes."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from replay.rendering.markup import prose, unbroken
from replay.rendering.tables import cell_tone, layout
from replay.wording import count, moment, printable


@cache
def _environment() -> Environment:
    pages = Environment(
        loader=PackageLoader("replay.rendering", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    pages.filters.update(prose=prose, unbroken=unbroken)
    pages.globals.update(count=count, moment=moment, table_layout=layout, cell_tone=cell_tone)
    return pages


def template(name: str) -> Template:
    """The template at this path below `replay/rendering`."""
    return _environment().get_template(name)
