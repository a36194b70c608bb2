"""Files kept under their SHA-256, whole or as a patch on another. The layout is in docs/archive.md."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from replay.errors import InputError, NotFoundError, SourceError
from replay.hashing import digest, file_sha256, is_sha256, sha256
from replay.store import patches
from replay.store.files import atomic, locked, plain_name, write_bytes, write_json
from replay.store.history import History

FORMAT = {"format": "grpo-replay-store", "version": 1}
MAX_PATCH_CHAIN = 64
MAX_PATCH_SHARE = 0.5
MAX_BASES_TRIED = 6


class DamagedObjectError(SourceError):
    """A stored file no longer has its hash."""


class Store:
    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = Path(root or os.environ.get("REPLAY_CACHE") or user_cache_path("grpo-replay")).absolute()
        self.history = History(self.root)
        self._marker = self.root / "format.json"
        if self._marker.exists():
            self._check_format()

    def _check_format(self) -> None:
        with suppress(ValueError):
            if json.loads(self._marker.read_bytes()) == FORMAT:
                return
        raise InputError(f"{self._marker}: not a store of format 1; upgrade grpo-replay or set REPLAY_CACHE elsewhere")

    def folder(self, name: str) -> Path:
        """A top-level folder of the store, ready to be written to."""
        if not self._marker.exists():
            write_json(self._marker, FORMAT)
        (self.root / name).mkdir(exist_ok=True)
        return self.root / name

    def lock(self, name: str, *, wait: bool = True) -> AbstractContextManager[None]:
        return locked(self.folder("locks") / name, wait=wait)

    def whole_path(self, sha: str) -> Path:
        if not is_sha256(sha):
            raise InputError(f"{sha[:70]!r} is not a SHA-256; expected 64 lower-case hex digits")
        return self.root / "objects" / sha[:2] / sha

    def patch_path(self, sha: str) -> Path:
        return self.root / "patches" / self.whole_path(sha).name

    def has(self, sha: str) -> bool:
        """Whether the file is there, with all that it is rebuilt from."""
        try:
            return self.whole_path([sha, *self.bases(sha)][-1]).exists()
        except (SourceError, FileNotFoundError):
            return False

    def size(self, sha: str) -> int:
        try:
            return self.whole_path(sha).stat().st_size
        except FileNotFoundError:
            return patches.read_header(self.patch_path(sha)).size

    def put(self, data: bytes) -> str:
        sha = sha256(data)
        path = self.whole_path(sha)
        if not path.exists() or file_sha256(path) != sha:
            self.folder("objects")
            write_bytes(path, data)
        return sha

    def put_file(self, path: Path, sha: str) -> None:
        if self.has(sha):
            return
        self.folder("objects")
        with path.open("rb") as file, atomic(self.whole_path(sha)) as out:
            hasher = hashlib.sha256()
            while block := file.read(patches.BLOCK_BYTES):
                hasher.update(block)
                out.write(block)
            if hasher.hexdigest() != sha:
                raise SourceError(f"{path}: changed while it was being read; try again")

    def adopt(self, path: Path, sha: str) -> None:
        """Move in a file whose hash the caller has just computed."""
        self.whole_path(sha).parent.mkdir(parents=True, exist_ok=True)
        path.replace(self.whole_path(sha))

    def read(self, sha: str) -> bytes:
        return b"".join(self.blocks(sha))

    def blocks(self, sha: str) -> Iterator[bytes]:
        """The file's bytes. Raises at the end if they do not have its hash."""
        hasher = hashlib.sha256()
        for block in self._unchecked_blocks(sha, MAX_PATCH_CHAIN):
            hasher.update(block)
            yield block
        if hasher.hexdigest() != sha:
            raise DamagedObjectError(f"{self.root}: file {sha[:12]} is damaged; run `replay store verify --repair`")

    def _unchecked_blocks(self, sha: str, depth: int) -> Iterator[bytes]:
        try:
            file = self.whole_path(sha).open("rb")
        except FileNotFoundError:
            patch = self.patch_path(sha)
            if depth < 0 or not patch.exists():
                raise NotFoundError(f"{self.root}: file {sha[:12]} is not in the store; fetch it again") from None
            yield from patches.apply(patch, self._unchecked_blocks(patches.read_header(patch).base, depth - 1))
            return
        with file:
            while block := file.read(patches.BLOCK_BYTES):
                yield block

    def is_sound(self, sha: str) -> bool:
        try:
            return all(True for _ in self.blocks(sha))
        except SourceError:
            return False

    def discard(self, sha: str) -> None:
        self.whole_path(sha).unlink(missing_ok=True)
        self.patch_path(sha).unlink(missing_ok=True)

    def set_aside_cause(self, sha: str) -> None:
        """Move to damaged/ the file to blame for this one's failing its hash: itself, or one that it is patched on."""
        chain = [sha]
        with suppress(SourceError):
            chain += self.bases(sha)
        cause = next((each for each in reversed(chain) if not self.is_sound(each)), sha)
        for path in (self.whole_path(cause), self.patch_path(cause)):
            with suppress(FileNotFoundError):
                path.replace(self.folder("damaged") / path.name)

    def copy_out(self, sha: str, target: Path, *, link: bool = False, verify: bool = True) -> None:
        """Rebuild the file at the target, checking its hash. A link costs no disk, but must never be written to."""
        if link:
            with suppress(OSError):
                os.link(self.whole_path(sha), target)
                if not verify or file_sha256(target) == sha:
                    return
                target.unlink()
        with atomic(target, durable=not link) as out:
            out.writelines(self.blocks(sha))

    def bases(self, sha: str) -> list[str]:
        """The files that this one is rebuilt from, nearest first."""
        chain: list[str] = []
        while len(chain) <= MAX_PATCH_CHAIN and not self.whole_path(sha).exists() and self.patch_path(sha).exists():
            sha = patches.read_header(self.patch_path(sha)).base
            chain.append(sha)
        return chain

    def compact(self, sha: str, base: str) -> None:
        """Keep a file as a patch on a similar one, if that is much smaller and is proved to rebuild it."""
        with self.lock("patches"):
            whole, patch = self.whole_path(sha), self.patch_path(sha)
            if not whole.exists() or not self.has(base) or self.size(base) != self.size(sha):
                return
            chain = [base, *self.bases(base)]
            is_a_base = any(patches.read_header(other).base == sha for other in self.folder("patches").glob("[!.]*"))
            if sha in chain or is_a_base or len(chain) >= MAX_PATCH_CHAIN:
                return
            with atomic(patch) as out:
                patches.write(out, patches.PatchHeader(base, self.size(sha)), self.blocks(base), self.blocks(sha))
            rebuilt = hashlib.sha256()
            for block in patches.apply(patch, self.blocks(base)):
                rebuilt.update(block)
            worthwhile = rebuilt.hexdigest() == sha and patch.stat().st_size < MAX_PATCH_SHARE * self.size(sha)
            (whole if worthwhile else patch).unlink()

    def make_whole(self, sha: str) -> None:
        with atomic(self.whole_path(sha)) as out:
            out.writelines(self.blocks(sha))
        self.patch_path(sha).unlink(missing_ok=True)

    def compact_bundle(self, bundle_id: str, like: str) -> None:
        """Patch each weight file on the same file of a bundle: the one named, or else the newest that fits."""
        files = self.bundle(bundle_id) or {}
        newest = sorted(self.folder("bundles").glob("*.json"), key=lambda path: -path.stat().st_mtime)
        for other in list(dict.fromkeys([like, *(path.stem for path in newest)]))[:MAX_BASES_TRIED]:
            bases = self.bundle(other) or {}
            if other != bundle_id and bases.keys() == files.keys() and self.has_bundle(other):
                for name, sha in files.items():
                    if sha != bases[name]:
                        self.compact(sha, bases[name])
                if not all(self.whole_path(sha).exists() for sha in files.values()) or other == like:
                    return

    def has_bundle(self, bundle_id: str) -> bool:
        files = self.bundle(bundle_id)
        return files is not None and all(map(self.has, files.values()))

    def put_bundle(self, files: Mapping[str, str]) -> str:
        """Name a set of files. A bundle's id is the digest of {name: SHA-256}, as a checkpoint's is."""
        bundle_id = digest(dict(files))
        write_json(self.folder("bundles") / f"{bundle_id}.json", {"id": bundle_id, "files": dict(files)})
        return bundle_id

    def bundle(self, bundle_id: str) -> dict[str, str] | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            files = json.loads((self.root / "bundles" / f"{bundle_id}.json").read_bytes())["files"]
            if digest(files) == bundle_id:
                return files
        return None

    def bundle_ids(self) -> list[str]:
        return sorted(path.stem for path in (self.root / "bundles").glob("*.json"))

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """A temporary folder on the store's disk. If a kill leaves it behind, the next one removes it."""
        self.sweep("checkouts")
        name = secrets.token_hex(8)
        folder = self.folder("checkouts") / name
        with self.lock(name):
            try:
                folder.mkdir()
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
        (self.root / "locks" / name).unlink(missing_ok=True)

    @contextmanager
    def checkout(self, files: Mapping[str, str], *, verify: bool = True) -> Iterator[Path]:
        """A temporary folder that holds these files, each checked against its hash unless told not to."""
        with self.workspace() as folder:
            for name, sha in files.items():
                self.copy_out(sha, folder / plain_name(name, "checkpoint files"), link=True, verify=verify)
            yield folder

    def entries(self, area: str) -> list[Path]:
        """Only names that the store itself makes, since REPLAY_CACHE may be a folder that holds other things."""
        return [
            entry for entry in (self.root / area).glob("*") if re.fullmatch("[0-9a-f]{16}|[0-9a-f]{64}", entry.name)
        ]

    def sweep(self, area: str) -> None:
        """Remove what dead runs left in an area. A live run holds the lock that has its entry's name."""
        for entry in self.entries(area):
            with suppress(TimeoutError, FileNotFoundError), self.lock(entry.name, wait=False):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
