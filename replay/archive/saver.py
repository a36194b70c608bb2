"""Putting weights in the store. A checkpoint differs little from its parent, so it is kept as a patch."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from replay.checkpoints.sources import CheckpointSource
from replay.progress import Progress
from replay.store.store import Store


@dataclass
class CheckpointSaver:
    """Stores the weights of one visit."""

    store: Store
    progress: Progress
    sound: set[str] = field(default_factory=set)
    """The stored files that have been read back and had their hash. A watch reads each only once."""
    saved: list[str] = field(default_factory=list)
    """The ids of what was not in the store before, in the order of saving."""
    reads_back: bool = True
    """False leaves rot for the audit that opens the files to find."""

    def drop_damaged(self, bundle_id: str) -> list[str]:
        """Read a stored checkpoint back, and set aside what has rotted, so that it is fetched again.

        Returns the names of the files that were damaged.
        """
        if not self.reads_back or not self.store.has_bundle(bundle_id):
            return []
        files = {name: sha for name, sha in (self.store.bundle(bundle_id) or {}).items() if sha not in self.sound}
        self.progress.start("Verifying the stored copy", len(files))
        damaged = []
        for name, sha in files.items():
            if self.store.is_sound(sha):
                self.sound.add(sha)
            else:
                damaged.append(name)
                self.store.set_aside_cause(sha)
            self.progress.advance(1)
        return damaged

    def save(self, source: CheckpointSource, *, like: str | None = None) -> None:
        """Fetch, hash and store a checkpoint, unless the store has it.

        `like` is the id of the checkpoint to patch it on. If the store lacks that one, or the id is
        empty, the newest that fits is used. With None the files are kept whole.
        """
        if source.is_stored:
            return
        with ExitStack() as stack:
            checkpoint = source.open(stack, self.progress)
            self.store.put_bundle(checkpoint.files)
            for name, sha in checkpoint.files.items():
                self.store.put_file(checkpoint.folder / name, sha)
        if like is not None:
            self.progress.start("Storing it as a patch", 1)
            self.store.compact_bundle(checkpoint.id, like)
        self.saved.append(checkpoint.id)
