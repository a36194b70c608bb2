"""Files of a Hugging Face repository, named as hf://[KIND/]owner/name[@revision][/subfolder]."""

import errno
import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from replay.errors import InputError, SourceError

SCHEME = "hf://"

_SPECIAL_REVISION = r"refs/(?:convert/[\w.-]+|pr/\d+)"
"""These may be written with their slashes. In any other revision a slash is %2F."""
_ADDRESS = re.compile(
    r"(?:(?P<kind>model|dataset|space)s/)?+(?P<name>[^/@]+/[^/@]+)"
    rf"(?:@(?P<revision>{_SPECIAL_REVISION}|[^/]*))?(?:/(?P<subfolder>.+))?"
)
"""The grammar of huggingface_hub's `parse_hf_uri`, which its older releases lack."""
_FIRST_FILES = ("config.json", "adapter_config.json", "model.safetensors", "model.safetensors.index.json")
"""The cache can only be asked for a file by name. A checkpoint has one of these."""
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def cache_folder() -> Path:
    """Where the Hub's client keeps its downloads: under HF_HOME, and not in our store."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


@dataclass(frozen=True)
class HubRepository:
    name: str
    revision: str | None = None
    kind: str = "model"
    offline: bool = False
    subfolder: str = ""

    @classmethod
    def parse(cls, text: str, *, offline: bool = False) -> "HubRepository":
        """An address, as the Hub's own client reads it."""
        match = _ADDRESS.fullmatch(text.removeprefix(SCHEME).strip("/"))
        if not match or (match["subfolder"] and {"", ".", ".."} & set(match["subfolder"].split("/"))):
            raise InputError(f"{text}: not a Hub repository; write hf://owner/name@revision, and then any /subfolder")
        revision = unquote(match["revision"]) if match["revision"] else None
        return cls(match["name"], revision, match["kind"] or "model", offline, match["subfolder"] or "")

    def __str__(self) -> str:
        text = SCHEME + ("" if self.kind == "model" else f"{self.kind}s/") + self.name
        if self.revision:
            is_special = re.fullmatch(_SPECIAL_REVISION, self.revision)
            text += f"@{self.revision if is_special else quote(self.revision, safe='')}"
        return f"{text}/{self.subfolder}" if self.subfolder else text

    def sizes(self) -> dict[str, int]:
        """The files, and the download that each needs. Offline, only those in the Hub cache."""
        from huggingface_hub import HfApi

        if self._is_offline:
            return dict.fromkeys(self._cached_names(), 0)
        with self._errors():
            info: Any = HfApi().repo_info(self.name, revision=self.revision, repo_type=self.kind, files_metadata=True)
        sizes = {
            file.rfilename.removeprefix(self._prefix): file.size or 0
            for file in info.siblings or []
            if file.rfilename.startswith(self._prefix)
        }
        if not sizes:
            raise SourceError(f"{self}: holds no files; check the subfolder, and write a slash in a revision as %2F")
        return {name: 0 if self._cached(name, info.sha) else size for name, size in sizes.items()}

    def fetch(self, names: Sequence[str]) -> Path:
        """Download into the Hub's own cache, which other tools share, and return the folder."""
        from huggingface_hub import snapshot_download

        with self._errors():
            snapshot = snapshot_download(
                self.name,
                revision=self.revision,
                repo_type=self.kind,
                allow_patterns=[glob.escape(self._prefix + name) for name in names],
                local_files_only=self._is_offline,
            )
        return Path(snapshot) / self.subfolder

    @property
    def _prefix(self) -> str:
        return f"{self.subfolder}/" if self.subfolder else ""

    @property
    def _is_offline(self) -> bool:
        from huggingface_hub import constants

        return self.offline or constants.HF_HUB_OFFLINE

    def _cached(self, name: str, revision: str | None) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        with self._errors():
            found = try_to_load_from_cache(self.name, self._prefix + name, revision=revision, repo_type=self.kind)
        return Path(found) if isinstance(found, str) else None

    def _cached_names(self) -> list[str]:
        for name in _FIRST_FILES:
            if found := self._cached(name, self.revision):
                return sorted(path.name for path in found.parent.iterdir() if path.is_file())
        raise SourceError(f"{self}: not in the Hub cache; fetch it once while online, or give a folder")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The Hub client lets its HTTP library's errors through, under no common root.
            if reason := _write_fault(error):
                remedy = "free some disk, or set HF_HOME to another folder"
                raise SourceError(f"{self}: could not be written to {cache_folder()} ({reason}); {remedy}") from error
            reason = type(error).__name__
            raise SourceError(f"{self}: could not be fetched ({reason}); check the name, or give a folder") from error


def _write_fault(error: Exception) -> str | None:
    """The system's reason, if it is the disk that failed. The client's Xet downloader gives it only as text."""
    for number in _WRITE_ERRORS:
        if getattr(error, "errno", None) == number or f"(os error {number})" in str(error):
            return os.strerror(number)
    return None
