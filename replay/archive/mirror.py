"""A folder that serves as a `--source`. No presigned query is written, and nothing is written outside it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.archive.crawl import batch_files
from replay.errors import InputError
from replay.publishers.affine.publisher import master_link, mirror_link
from replay.publishers.affine.turn.record import Turn
from replay.sources.links import site_parts, without_query
from replay.store.files import write_bytes, write_json
from replay.wording import redact

_LINK_WITH_QUERY = re.compile(r"(https?://|^/)\S*\?\S")


def scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: scrubbed(each) for key, each in value.items()}
    if isinstance(value, list):
        return [scrubbed(each) for each in value]
    if isinstance(value, str) and _LINK_WITH_QUERY.search(value):
        return redact(value) if " " in value else without_query(value)
    return value


class Mirror:
    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder}: not a folder; give a folder to write to")
        self.folder = folder.resolve()

    def path(self, link: str) -> Path:
        path = self.folder.joinpath(*site_parts(link))
        if not path.parent.resolve().is_relative_to(self.folder):
            raise InputError(f"{path.parent}: a link that leads out of {self.folder}; remove it or use a new folder")
        return path

    def write_published(self, link: str, raw: bytes) -> None:
        """Byte for byte, unless it holds a presigned link. A signed file cannot lose one, so it is left out."""
        data = jsontext.parse(raw, link, jsontext.MAX_BATCH_BYTES)
        if (clean := scrubbed(data)) == data:
            write_bytes(self.path(link), raw)
        elif not (isinstance(data, dict) and "signature" in data and "payload" in data):
            if isinstance(clean, dict) and clean.get("current_url") != data.get("current_url"):
                del clean["current_url"]
            write_bytes(self.path(link), json.dumps(clean, indent=1).encode())

    def write_copies(self, copies: Mapping[str, bytes], turn: Turn) -> None:
        """The files that an audit of one turn read. Its batch goes to the usual paths, wherever it came from."""
        by_link = {without_query(link): usual for link, usual, _ in batch_files(turn)}
        for name, raw in copies.items():
            if usual := next((usual for link, usual in by_link.items() if link.endswith(name) or usual == name), None):
                write_bytes(self.path(usual), raw)
            elif name.startswith("/"):
                self.write_published(name, raw)

    def add_checkpoint(self, checkpoint_id: str, files: Mapping[str, str]) -> dict[str, Path]:
        """Lists it, and returns where each file must go."""
        write_json(self.path(mirror_link(checkpoint_id)), {"id": checkpoint_id, "files": dict(files)})
        return {name: self.path(mirror_link(checkpoint_id, name)) for name in files}

    def add_master(self, checkpoint_id: str, files: Mapping[str, str], epoch: int | None) -> dict[str, Path]:
        links = {name: f"{master_link(checkpoint_id).removesuffix('.json')}/{name}" for name in files}
        listed = {name: {"sha256": sha} for name, sha in files.items()}
        listing = {"checkpoint": checkpoint_id, "epoch": epoch, "files": listed, "download": {"files": links}}
        write_json(self.path(master_link(checkpoint_id)), listing)
        return {name: self.path(link) for name, link in links.items()}
