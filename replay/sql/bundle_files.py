"""The four archives in which FINER-SQL publishes its training data.

Two hold BIRD's dev and train databases, one the training prompts as Arrow tables, and one the
cached rows of the golds. They are streamed, and nothing is ever written under a name that one of
them gives.
"""

import gzip
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from replay import jsontext
from replay.errors import InputError
from replay.progress import Progress
from replay.sql.gold import SQLITE_MAGIC, text_or_none
from replay.wording import brief

DEV = "bird_dev.tar.gz"
TRAIN = "bird_train.tar.gz"
PROMPTS = "bird_train_no_gen_table.tar.gz"
CACHE = "gt_rows_cache.pkl.gz"
ARCHIVES = (DEV, TRAIN, PROMPTS, CACHE)

MAX_MEMBERS = 10**6
MAX_KEPT_BYTES = 2**30
"""Held in memory for one archive. The published prompts are said to unpack to 60 MB."""
READ_BYTES = 2**20

_GOLD_FILES = ("dev.json", "dev_gold.sql")
_PROMPT_COLUMNS = ("dataset_name", "db_id", "groundtruth_sqls")
_ARROW_FILE_MAGIC = b"ARROW1"
"""Arrow's other format, the stream, has none."""


@dataclass
class ArchiveContents:
    """What one pass over a .tar.gz found."""

    databases: set[str] = field(default_factory=set)
    """The id of each <db_id>/<db_id>.sqlite that is a database."""
    not_databases: list[str] = field(default_factory=list)
    """Members with such a name and other content."""
    unsafe: list[str] = field(default_factory=list)
    """Members that `tar x` could be made to write outside its folder."""
    kept: dict[str, bytes] = field(default_factory=dict)
    """The gold files and Arrow tables, by their path in the archive."""


class Prompt(NamedTuple):
    """The parts of a training prompt by which the reward finds its rows in the cache."""

    dataset: str
    db_id: str
    first_gold: str | None
    """A prompt may have several golds, but only this one's rows are compared."""


def scan_archive(path: Path, progress: Progress) -> ArchiveContents:
    """Read a .tar.gz to its end. Raises InputError if it is damaged or cut short."""
    contents = ArchiveContents()
    position = 0
    progress.start(f"Reading {path.name}", path.stat().st_size)
    try:
        with (
            path.open("rb") as file,
            gzip.GzipFile(fileobj=file) as unzipped,
            tarfile.open(fileobj=unzipped, mode="r|", bufsize=READ_BYTES) as archive,
        ):
            for number, member in enumerate(archive):
                if number > MAX_MEMBERS:
                    raise InputError(f"{path}: has more than {MAX_MEMBERS:,} members; check that it is the right file")
                if _is_unsafe(member):
                    contents.unsafe.append(member.name)
                elif stream := archive.extractfile(member):
                    _note_file(member, stream, contents, archive_name=str(path))
                progress.advance(file.tell() - position)
                position = file.tell()
            while unzipped.read(READ_BYTES):  # gzip checks its CRC only at the very end.
                pass
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: not a whole .tar.gz ({brief(error)}); fetch it again") from None
    return contents


def _is_unsafe(member: tarfile.TarInfo) -> bool:
    path = PurePosixPath(member.name.replace("\\", "/"))
    is_plain = member.isfile() or member.isdir()
    return path.is_absolute() or ".." in path.parts or not is_plain


def _note_file(member: tarfile.TarInfo, stream: IO[bytes], contents: ArchiveContents, archive_name: str) -> None:
    path = PurePosixPath(member.name)
    # Hidden files and the caches that `datasets` leaves beside a table are not part of it.
    is_table = path.suffix == ".arrow" and not path.name.startswith((".", "cache-"))
    if path.suffix == ".sqlite" and path.stem == path.parent.name:
        if stream.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC:
            contents.databases.add(path.stem)
        else:
            contents.not_databases.append(member.name)
    elif is_table or path.name in _GOLD_FILES:
        kept_bytes = sum(map(len, contents.kept.values()))
        if kept_bytes + member.size > MAX_KEPT_BYTES:
            raise jsontext.too_large(f"{archive_name}: {brief(member.name)}", MAX_KEPT_BYTES)
        contents.kept[member.name] = stream.read()


def read_prompts(contents: ArchiveContents, archive_name: str) -> Iterator[Prompt]:
    """The rows of an archive's Arrow tables, with the tables in order of name."""
    import pyarrow

    for member, raw in sorted(contents.kept.items()):
        is_file_format = raw.startswith(_ARROW_FILE_MAGIC)
        open_table = pyarrow.ipc.open_file if is_file_format else pyarrow.ipc.open_stream
        try:
            table = open_table(raw).read_all().select(list(_PROMPT_COLUMNS))
            table.validate(full=True)
        except (pyarrow.ArrowException, KeyError, OSError) as error:
            expected = f"expected an Arrow table with {', '.join(_PROMPT_COLUMNS)}"
            raise InputError(f"{archive_name}: {brief(member)}: {expected} ({brief(error)}); fetch it again") from None
        columns = [table[name].to_pylist() for name in _PROMPT_COLUMNS]
        for dataset, db_id, golds in zip(*columns, strict=True):
            first_gold = golds[0] if isinstance(golds, list) and golds else None
            yield Prompt(str(dataset), str(db_id), text_or_none(first_gold))
