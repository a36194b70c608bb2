"""A mirror: a folder that serves as a `--source`.

Published files keep their site paths, and checkpoints lie under /checkpoints. A mirror is made to
be shared, so no presigned query is written to it. Nothing is written outside it.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.errors import InputError
from replay.sources.links import site_parts, without_query
from replay.store.files import write_bytes, write_json
from replay.wording import redact

_LINK_WITH_QUERY = re.compile(r"(https?://|^/)\S*\?\S")
_HEAD_POINTER = "current_url"
"""Readers follow this key unasked. Without its query it leads nowhere, so it is dropped whole."""


def mirror_link(checkpoint_id: str, name: str | None = None) -> str:
    """Where a mirror keeps one file of a checkpoint or, with no name, the list of its files."""
    if name:
        return f"/checkpoints/{checkpoint_id}/{name}"
    return f"/checkpoints/{checkpoint_id}.json"


def scrubbed(value: Any) -> Any:
    """A copy of a JSON value in which no link has a query."""
    if isinstance(value, dict):
        return {key: scrubbed(each) for key, each in value.items()}
    if isinstance(value, list):
        return [scrubbed(each) for each in value]
    if isinstance(value, str) and _LINK_WITH_QUERY.search(value):
        is_prose = " " in value
        return redact(value) if is_prose else without_query(value)
    return value


def _is_signed(data: Any) -> bool:
    return isinstance(data, dict) and "signature" in data and "payload" in data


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
        """Write a JSON file byte for byte, unless it holds a presigned link.

        Such a file is written without its queries. A signed one could then no longer be verified,
        so it is left out.
        """
        data = jsontext.parse(raw, link, jsontext.MAX_BATCH_BYTES)
        clean = scrubbed(data)
        if clean == data:
            write_bytes(self.path(link), raw)
            return
        if _is_signed(data):
            return
        if isinstance(clean, dict) and clean.get(_HEAD_POINTER) != data.get(_HEAD_POINTER):
            del clean[_HEAD_POINTER]
        write_bytes(self.path(link), json.dumps(clean, indent=1).encode())

    def add_checkpoint(self, checkpoint_id: str, files: Mapping[str, str]) -> dict[str, Path]:
        """List a checkpoint, and return where the caller must put each of its files."""
        listing = {"id": checkpoint_id, "files": dict(files)}
        write_json(self.path(mirror_link(checkpoint_id)), listing)
        return {name: self.path(mirror_link(checkpoint_id, name)) for name in files}
