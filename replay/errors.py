"""Every error that a user can meet. Each message is one line: the file, the field and the remedy."""

import errno
import importlib.util


class ReplayError(Exception):
    """The root. A command prints the message and exits with 2."""


class InputError(ReplayError):
    """A file or an option is malformed, or of a kind that we do not support."""


class MissingFieldError(InputError):
    """A published file lacks a value, or it is malformed. The check that needs it cannot run; the others can."""


class UnknownRecipeError(InputError):
    """A turn was trained or judged by a rule that this release does not implement."""


class NoRoomError(InputError):
    """The work would need more disk than is free."""


class SourceError(ReplayError):
    """Bytes could not be had."""


class NotFoundError(SourceError):
    """The source answered, and it has no such file."""


class RefusedError(NotFoundError):
    """HTTP 401 or 403: what a bucket says both of an expired link and of a file that it lacks."""


class UnansweredError(SourceError):
    """An outage, or a reply with nothing in it. The file may well be there."""


class BadRequestError(SourceError):
    """HTTP 400: what S3 says of a link whose credentials have run out. It says nothing of the file."""


class HashMismatchError(ReplayError):
    """A fresh copy from the source does not have the hash that the source published for it."""

    def __init__(self, name: str, expected: str, found: str, *, is_exported: bool = False) -> None:
        super().__init__(f"{name}: SHA-256 expected {expected}, found {found}")
        self.is_copy = is_exported or not name.startswith(("http://", "https://"))


def explain(error: BaseException) -> str:
    """Any exception as one of our lines."""
    if isinstance(error, ReplayError):
        return str(error)
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "out of memory" in str(error):
        return "out of memory; give a smaller --max-memory and run the same command again"
    if isinstance(error, RuntimeError) and "home directory" in str(error):
        return "a path starts with ~ and names no user's home folder; write it in full"
    if isinstance(error, OSError):
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "free some disk and run the same command again" if full else "check the path and its permissions"
        return f"{error.filename or 'a file'}: {error.strerror or error}; {remedy}"
    return f"a fault in grpo-replay ({type(error).__name__}: {error}); set REPLAY_DEBUG=1 for details, and report it"


def require_extra(module: str, extra: str) -> None:
    """Raises InputError, naming the extra to install, if the module is missing."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{module} is not installed; in a clone of grpo-replay, run: pip install '.[{extra}]'")
