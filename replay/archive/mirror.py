"""A mirror: a folder that serves as a `--source`.

Published files keep their site paths, and checkpoints lie under /checkpoints. A mirror is made to
be shared, so no presigned query is written to it; a file is otherwise never rewritten.
Nothing is written outside it.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.errors import InputError
from replay.hashing import file_sha256
from replay.sources.links import site_parts, without_query
from replay.store.files import write_bytes, write_json
from replay.store.store import Store
from replay.wording import redact

_SECRET_PARAMETER = re.compile(r"[?&][\w-]{0,40}?(sig|token|credential|key|auth|secret|policy)[\w-]{0,40}=", re.I)
_HEAD_POINTER = "current_url"
"""Readers follow this key unasked. Without its query it leads nowhere, so it is dropped whole."""


def mirror_link(checkpoint_id: str, name: str | None = None) -> str:
    """Where a mirror keeps one file of a checkpoint or, with no name, the list of its files."""
    if name:
        return f"/checkpoints/{checkpoint_id}/{name}"
    return f"/checkpoints/{checkpoint_id}.json"


def _is_presigned(text: str) -> bool:
    is_link = text.startswith("/") or "http://" in text or "https://" in text
    return is_link and _SECRET_PARAMETER.search(text) is not None


def _scrubbed(value: Any) -> Any:
    """A copy of a JSON value in which no link is presigned."""
    if isinstance(value, dict):
        return {key: _scrubbed(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_scrubbed(each) for each in value]
    if isinstance(value, str) and _is_presigned(value):
        is_prose = " " in value
        return redact(value) if is_prose else without_query(value)
    return value


def shareable(raw: bytes) -> bytes | None:
    """A published file byte for byte, unless it holds a presigned link, which is a credential.

    Such a file loses those queries. A signed one could then no longer be verified, and a malformed
    one cannot be cleaned, so both are left out. So is an error page.
    """
    try:
        data = jsontext.parse(raw, "the file", jsontext.MAX_BATCH_BYTES, last_key_wins=True)
    except InputError:
        may_hold_secret = _SECRET_PARAMETER.search(raw.replace(b"\0", b"").decode("latin-1"))
        return None if may_hold_secret or jsontext.is_error_page(raw) else raw
    clean = _scrubbed(data)
    if clean == data:
        return None if jsontext.is_error_page(raw) else raw
    if isinstance(data, dict) and "signature" in data and "payload" in data:
        return None
    if isinstance(clean, dict) and clean.get(_HEAD_POINTER) != data.get(_HEAD_POINTER):
        del clean[_HEAD_POINTER]
    return json.dumps(clean, indent=1).encode()


class Mirror:
    """Writes into one folder, which need not exist yet."""

    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder}: not a folder; give a folder to write to")
        self.folder = folder.resolve()

    def path(self, link: str) -> Path:
        """The file for a site path. One that a symbolic link takes out of the folder is refused."""
        path = self.folder.joinpath(*site_parts(link))
        if not path.parent.resolve().is_relative_to(self.folder):
            raise InputError(f"{path.parent}: a link that leads out of {self.folder}; remove it or use a new folder")
        return path

    def write_published(self, link: str, raw: bytes) -> None:
        """Write as much of a published file as can be shared."""
        shared = shareable(raw)
        if shared is not None:
            write_bytes(self.path(link), shared)

    def write_stored(self, store: Store, hashes: Mapping[Path, str]) -> None:
        """Write each file from the store, unless an earlier export left it whole."""
        for target, sha in hashes.items():
            if target.is_symlink() or not target.is_file() or file_sha256(target) != sha:
                store.copy_out(sha, target)

    def add_checkpoint(self, checkpoint_id: str, files: Mapping[str, str]) -> dict[str, Path]:
        """List a checkpoint, and return where the caller must put each of its files."""
        listing = {"id": checkpoint_id, "files": dict(files)}
        write_json(self.path(mirror_link(checkpoint_id)), listing)
        return {name: self.path(mirror_link(checkpoint_id, name)) for name in files}
