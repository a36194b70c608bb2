"""Files of a Hugging Face repository, named as hf://owner/name@revision."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replay.errors import InputError, SourceError

SCHEME = "hf://"


@dataclass(frozen=True)
class HubRepository:
    name: str
    revision: str | None = None
    kind: str = "model"
    offline: bool = False

    @classmethod
    def parse(cls, text: str, *, offline: bool = False) -> "HubRepository":
        name, _, revision = text.removeprefix(SCHEME).strip("/").partition("@")
        kind = "dataset" if name.startswith("datasets/") else "model"
        name = name.removeprefix("datasets/")
        if name.count("/") != 1:
            raise InputError(f"{text}: not a Hub repository; write hf://owner/name@revision")
        return cls(name, revision or None, kind, offline)

    def __str__(self) -> str:
        return f"{SCHEME}{self.name}" + (f"@{self.revision}" if self.revision else "")

    def sizes(self) -> dict[str, int]:
        """The checkpoint's top-level files, and the download that each needs. Offline, only those in the Hub cache."""
        from huggingface_hub import HfApi, try_to_load_from_cache

        with self._errors():
            config = try_to_load_from_cache(self.name, "config.json", revision=self.revision, repo_type=self.kind)
            cached = (
                {path.name for path in Path(config).parent.iterdir() if path.is_file()}
                if isinstance(config, str)
                else set()
            )
        if self.offline and not cached:
            raise SourceError(f"{self}: not in the Hub cache; fetch it once while online, or give a folder")
        if self.offline:
            return dict.fromkeys(cached, 0)
        with self._errors():
            info: Any = HfApi().repo_info(self.name, revision=self.revision, repo_type=self.kind, files_metadata=True)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or [] if "/" not in file.rfilename}
        return {name: 0 if name in cached else size for name, size in sizes.items()}

    def fetch(self, names: Sequence[str]) -> Path:
        """Download into the Hub's own cache, which other tools share, and return the folder."""
        from huggingface_hub import snapshot_download

        with self._errors():
            return Path(
                snapshot_download(
                    self.name,
                    revision=self.revision,
                    repo_type=self.kind,
                    allow_patterns=list(names),
                    local_files_only=self.offline,
                )
            )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The Hub client lets its HTTP library's errors through, under no common root.
            reason = type(error).__name__
            raise SourceError(f"{self}: could not be fetched ({reason}); check the name, or give a folder") from error
