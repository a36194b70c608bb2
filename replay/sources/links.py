"""Published links are untrusted: which ones we follow, and how we name them without their secrets."""

from urllib.parse import unquote, urlsplit

from replay.errors import InputError
from replay.store.files import plain_name
from replay.wording import brief, redact


def is_url(text: str) -> bool:
    """Whether it is an http or https URL with a host."""
    try:
        parts = urlsplit(text)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.netloc)


def without_query(link: str) -> str:
    """A link with no query, fragment or password."""
    return redact(link.partition("?")[0].partition("#")[0])


def public_name(link: str) -> str:
    """A link as a message may show it."""
    return brief(without_query(link), 300)


def site_parts(link: str) -> list[str]:
    """The folders and file name of a site-relative link, none of which can climb out of the site."""
    path = without_query(link)
    where = f"link {public_name(link)!r}"
    if path.startswith("//") or ":" in path:
        raise InputError(f"{where}: refused, since only http, https and site paths are followed")
    return [plain_name(unquote(part), where) for part in path.strip("/").split("/")]
