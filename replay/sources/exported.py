"""The history that an export carries, so that it gives the verdicts of the store that it was written from."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal

from replay.errors import InputError
from replay.hashing import is_sha256
from replay.store.history import Version

FORMAT = {"format": "grpo-replay-archive", "version": 1}
MARKER = "/archive.json"
"""Holds the format and each file's history, and shows that a folder is an export's to overwrite."""
VERSIONS_FOLDER = "/versions/"

Histories = Mapping[str, Sequence[Version]]
"""By link."""


def version_link(sha: str) -> str:
    """Where an export keeps one version of a file."""
    return f"{VERSIONS_FOLDER}{sha}.json"


def describe(source: str, seen: Histories, kept: Histories, served: Mapping[str, str]) -> dict[str, Any]:
    """The marker's content. `seen` is what the source held, and `kept` what lies in the export's folder of versions."""

    def listed(histories: Histories) -> dict[str, Any]:
        return {link: [asdict(version) for version in versions] for link, versions in histories.items()}

    return FORMAT | {"source": source, "files": listed(seen), "kept": listed(kept), "served": dict(served)}


def is_marker(data: Any) -> bool:
    return isinstance(data, dict) and data.get("format") == FORMAT["format"]


def was_merged(marker: dict[str, Any], link: str, sha: str) -> bool:
    """An export without `kept` wrote old rows back into each index, which then has a hash that the source never had."""
    files = marker.get("files")
    if "kept" in marker or not isinstance(files, dict) or not isinstance(files.get(link), list):
        return False
    return all(not isinstance(version, dict) or version.get("sha256") != sha for version in files[link])


def served(marker: dict[str, Any]) -> dict[str, Any]:
    """By link, the hash of each file that a server gave, and not a folder or another export's damage."""
    hashes = marker.get("served")
    return hashes if isinstance(hashes, dict) else {}


def histories(marker: dict[str, Any], key: Literal["files", "kept"]) -> Histories:
    """Raises InputError if the marker is malformed, or of a later format."""
    if marker.get("version") != FORMAT["version"]:
        raise InputError(f"{MARKER}: not an export of format version 1; upgrade grpo-replay")
    try:
        return {link: [_version(**each) for each in versions] for link, versions in marker.get(key, {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"{MARKER}: {key} is not a history of files; get an unedited copy of the export") from None


def _version(sha256: Any, first_seen: Any, last_seen: Any) -> Version:
    times = float(first_seen), float(last_seen)
    if not (sha256 is None or is_sha256(sha256)) or not all(0 <= time < 2**35 for time in times):
        raise ValueError
    return Version(sha256, *times)
