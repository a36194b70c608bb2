"""FINER-SQL's bundle. Archives are streamed, and nothing is ever written under a name that one of them gives."""

import gzip
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO

from replay import jsontext
from replay.errors import InputError
from replay.progress import Progress
from replay.sql.gold import SQLITE_MAGIC
from replay.wording import brief

DEV, TRAIN = "bird_dev.tar.gz", "bird_train.tar.gz"
PROMPTS, CACHE = "bird_train_no_gen_table.tar.gz", "gt_rows_cache.pkl.gz"
ARCHIVES = (DEV, TRAIN, PROMPTS, CACHE)
MAX_MEMBERS = 10**6
MAX_KEPT_BYTES = 2**30
_COLUMNS = ("dataset_name", "db_id", "groundtruth_sqls")


@dataclass
class Contents:
    databases: set[str] = field(default_factory=set)
    not_databases: list[str] = field(default_factory=list)
    unsafe: list[str] = field(default_factory=list)
    """Members that `tar x` could be made to write outside its folder."""
    kept: dict[str, bytes] = field(default_factory=dict)
    """The gold files and Arrow tables, by their path in the archive."""


def _take(member: tarfile.TarInfo, stream: IO[bytes], contents: Contents, name: str) -> None:
    path = PurePosixPath(member.name)
    if path.suffix == ".sqlite" and path.stem == path.parent.name:
        is_database = stream.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC
        contents.databases.add(path.stem) if is_database else contents.not_databases.append(member.name)
    elif path.name in ("dev.json", "dev_gold.sql") or (
        path.suffix == ".arrow" and not path.name.startswith((".", "cache-"))
    ):
        if member.size + sum(map(len, contents.kept.values())) > MAX_KEPT_BYTES:
            raise jsontext.too_large(f"{name}: {brief(member.name)}", MAX_KEPT_BYTES)
        contents.kept[member.name] = stream.read()


def scan(path: Path, progress: Progress) -> Contents:
    contents, position = Contents(), 0
    progress.start(f"Reading {path.name}", path.stat().st_size)
    try:
        with (
            path.open("rb") as file,
            gzip.GzipFile(fileobj=file) as plain,
            tarfile.open(fileobj=plain, mode="r|", bufsize=2**20) as archive,
        ):
            for number, member in enumerate(archive):
                if number > MAX_MEMBERS:
                    raise InputError(f"{path}: has more than {MAX_MEMBERS:,} members; check that it is the right file")
                parts = PurePosixPath(member.name.replace("\\", "/"))
                if parts.is_absolute() or ".." in parts.parts or not (member.isfile() or member.isdir()):
                    contents.unsafe.append(member.name)
                elif stream := archive.extractfile(member):
                    _take(member, stream, contents, str(path))
                progress.advance(file.tell() - position)
                position = file.tell()
            while plain.read(2**20):  # gzip checks its CRC only at the very end.
                pass
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: not a whole .tar.gz ({brief(error)}); fetch it again") from None
    return contents


def prompts(contents: Contents, name: str) -> Iterator[tuple[str, str, str | None]]:
    """Each prompt's dataset, database and first gold."""
    import pyarrow

    for member, raw in sorted(contents.kept.items()):
        try:
            reader = pyarrow.ipc.open_file if raw.startswith(b"ARROW1") else pyarrow.ipc.open_stream
            table = reader(raw).read_all().select(list(_COLUMNS))
            table.validate(full=True)
        except (pyarrow.ArrowException, KeyError, OSError) as error:
            needs = f"expected an Arrow table with {', '.join(_COLUMNS)}"
            raise InputError(f"{name}: {brief(member)}: {needs} ({brief(error)}); fetch it again") from None
        for dataset, db_id, golds in zip(*(table[column].to_pylist() for column in _COLUMNS), strict=True):
            first = golds[0] if isinstance(golds, list) and golds else None
            yield str(dataset), str(db_id), first if isinstance(first, str) else None
