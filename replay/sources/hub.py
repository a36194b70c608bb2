"""Files of a Hugging Face repository, named as hf://owner/name@revision."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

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
        """The files at the top of the repository. Offline, those in the Hub cache, which cost no download."""
        from huggingface_hub import HfApi

        if self.offline:
            return {path.name: 0 for path in self.fetch(["*"]).iterdir() if path.is_file()}
        with self._errors():
            info = HfApi().repo_info(self.name, revision=self.revision, repo_type=self.kind, files_metadata=True)
        return {file.rfilename: file.size or 0 for file in info.siblings or [] if "/" not in file.rfilename}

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
