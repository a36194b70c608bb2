"""Opening adapters and masters, each once, and what a failure to do so rests on."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.selection import ADAPTER_CONFIG_FILE
from replay.checkpoints.sources import CheckpointSource
from replay.document import Document
from replay.errors import HashMismatchError, InputError, SourceError
from replay.findings import Findings
from replay.folding.adapter import InvalidFoldError, LowRank, pair_factors
from replay.progress import Progress
from replay.sources.site import Fetched
from replay.trust import Basis, basis_of_wrong_bytes


class Opener:
    """What it opens lasts as long as its stack."""

    def __init__(self, stack: ExitStack, progress: Progress) -> None:
        self._stack = stack
        self.progress = progress
        self._opened: dict[CheckpointSource, Checkpoint] = {}

    def checked(self, source: CheckpointSource) -> Checkpoint:
        """With every file hashed now."""
        if source not in self._opened:
            self._opened[source] = source.open(self._stack, self.progress)
        return self._opened[source]

    def quickly(self, source: CheckpointSource) -> Checkpoint:
        """Without reading back what the store holds. A result that differs must be followed by `checked`."""
        if source in self._opened or source.open_unchecked is None:
            return self.checked(source)
        return source.open_unchecked(self._stack, self.progress)

    def low_rank(self, source: CheckpointSource) -> LowRank:
        """An adapter, as its own config says to apply it."""
        adapter = self.checked(source)
        config = Document.salvaged(
            "adapter-config", Fetched(ADAPTER_CONFIG_FILE, b"", adapter.json(ADAPTER_CONFIG_FILE))
        )
        return LowRank(pair_factors(adapter.tensors), config["lora_alpha"] / config["r"])


@contextmanager
def noting_failures(found: Findings) -> Iterator[None]:
    """Weights that cannot be had or read end this block, and are noted."""
    try:
        yield
    except HashMismatchError as error:
        remedy = "; copy the file again" if error.is_copy else ""
        found.note(basis_of_wrong_bytes(in_users_copy=error.is_copy), f"{error}{remedy}")
    except (SourceError, InputError, InvalidFoldError) as error:
        found.note(Basis.UNREAD, str(error))


def note_unless_doubted(found: Findings, text: str, doubt: str | None) -> None:
    """A fault in the weights. It accuses only if there is no reason to think that other rules made them."""
    if doubt:
        found.note(Basis.INFERENCE, f"{text}, but {doubt}")
    else:
        found.note(Basis.RECORD, text)


def download_bytes(sources: Iterable[CheckpointSource]) -> int:
    return sum(source.download_bytes + source.rebuild_bytes for source in sources)
