"""Every error that a user can meet. Each message is one line: the file, the field and the remedy."""

import importlib.util


class ReplayError(Exception):
    """The root. A command prints the message and exits with 2."""


class InputError(ReplayError):
    """A file or an option is malformed, or of a kind that we do not support."""


class MissingFieldError(InputError):
    """A published file lacks a value. The check that needs it cannot run; the others can."""


class UnknownRecipeError(InputError):
    """A turn was trained or judged by a rule that this release does not implement."""


class SourceError(ReplayError):
    """Bytes could not be had."""


class NotFoundError(SourceError):
    """The source answered, and it has no such file."""


class RefusedError(NotFoundError):
    """HTTP 401 or 403: what a bucket says both of an expired link and of a file that it lacks."""


class HashMismatchError(ReplayError):
    """A fresh copy from the source does not have the hash that the source published for it."""

    def __init__(self, name: str, expected: str, found: str) -> None:
        super().__init__(f"{name}: SHA-256 expected {expected}, found {found}")


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{module} is not installed; run: pip install 'grpo-replay[{extra}]'")
