"""The four archives in which FINER-SQL publishes its training data.

Two hold BIRD's dev and train databases, one the training prompts as Arrow tables, and one the
cached rows of the golds. They are streamed, and nothing is ever written under a name that one of
them gives.
"""

import gzip
import posixpath
import tarfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from replay import jsontext
from replay.errors import InputError
from replay.progress import Progress
from replay.sql.databases import SQLITE_MAGIC
from replay.sql.gold import text_or_none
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

GOLD_FILES = ("dev.json", "dev_gold.sql")
_PROMPT_COLUMNS = ("dataset_name", "db_id", "groundtruth_sqls")
_TRAINING_SPLIT = "train"
_ARROW_FILE_MAGIC = b"ARROW1"
"""Arrow's other format, the stream, has none."""


@dataclass
class ArchiveContents:
    """What one pass over a .tar.gz found, or over what it was unpacked to."""

    members: int = 0
    databases: set[str] = field(default_factory=set)
    """The id of each <db_id>/<db_id>.sqlite that is a database."""
    not_databases: list[str] = field(default_factory=list)
    """Members with such a name and other content."""
    unsafe: list[str] = field(default_factory=list)
    """Members that `tar x` could be made to write outside its folder."""
    links: list[str] = field(default_factory=list)
    """Links that stay inside the archive, which `tar c` makes of a file that it meets twice."""
    kept: dict[str, bytes] = field(default_factory=dict)
    """The gold files and Arrow tables, by their path in the archive."""
    kept_bytes: int = 0
    has_inner_archive: bool = False
    """BIRD itself ships its databases as a .zip inside the archive."""


class Prompt(NamedTuple):
    """The parts of a training prompt by which the reward finds its rows in the cache."""

    row: int
    dataset: str
    db_id: str
    first_gold: str | None
    """A prompt may have several golds, but only this one's rows are compared."""


@dataclass
class Prompts:
    """The training prompts of an archive."""

    sound: list[Prompt] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """What is wrong with each table or row that cannot be used."""
    other_splits: list[str] = field(default_factory=list)
    """The folders of tables that FINER-SQL neither caches nor trains on."""
    is_split_known: bool = True
    """False if the tables lie in several folders, and none is the training split."""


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
            for member in archive:
                contents.members += 1
                if contents.members > MAX_MEMBERS:
                    raise InputError(f"{path}: has more than {MAX_MEMBERS:,} members; check that it is the right file")
                if _is_unsafe(member):
                    contents.unsafe.append(member.name)
                elif member.issym() or member.islnk():
                    _note_link(member, contents)
                elif stream := archive.extractfile(member):
                    note_file(member.name, member.size, stream, contents, archive_name=str(path))
                progress.advance(file.tell() - position)
                position = file.tell()
            while unzipped.read(READ_BYTES):  # gzip checks its CRC only at the very end.
                pass
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: not a whole .tar.gz ({brief(error)}); fetch it again") from None
    return contents


def _is_unsafe(member: tarfile.TarInfo) -> bool:
    name = member.name.replace("\\", "/")
    if _leads_out(name):
        return True
    if member.issym() or member.islnk():
        start = posixpath.dirname(name) if member.issym() else ""
        return _leads_out(posixpath.normpath(posixpath.join(start, member.linkname.replace("\\", "/"))))
    return not member.isfile() and not member.isdir()


def _leads_out(name: str) -> bool:
    path = PurePosixPath(name)
    return path.is_absolute() or ".." in path.parts


def _is_database_name(path: PurePosixPath) -> bool:
    return path.suffix == ".sqlite" and path.stem == path.parent.name


def _note_link(member: tarfile.TarInfo, contents: ArchiveContents) -> None:
    contents.links.append(member.name)
    path = PurePosixPath(member.name)
    if _is_database_name(path):
        contents.databases.add(path.stem)


def note_file(name: str, size: int, stream: IO[bytes], contents: ArchiveContents, archive_name: str) -> None:
    """Add one plain file to what is known of an archive. `name` is its path there."""
    path = PurePosixPath(name)
    # Hidden files and the caches that `datasets` leaves beside a table are not part of it.
    is_table = path.suffix == ".arrow" and not path.name.startswith((".", "cache-"))
    if _is_database_name(path):
        if stream.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC:
            contents.databases.add(path.stem)
        else:
            contents.not_databases.append(name)
    elif path.suffix in (".zip", ".tar", ".gz", ".tgz"):
        contents.has_inner_archive = True
    elif is_table or path.name in GOLD_FILES:
        contents.kept_bytes += size
        if contents.kept_bytes > MAX_KEPT_BYTES:
            raise jsontext.too_large(f"{archive_name}: {brief(name)}", MAX_KEPT_BYTES)
        contents.kept[name] = stream.read()


def read_prompts(contents: ArchiveContents, archive_name: str) -> Prompts:
    """The rows of the training split's Arrow tables, with the tables in order of name."""
    tables = {member: PurePosixPath(member).parent for member in sorted(contents.kept) if member.endswith(".arrow")}
    folders = set(tables.values())
    training = {folder for folder in folders if folder.name == _TRAINING_SPLIT}
    others = folders - training if training else set()
    prompts = Prompts(other_splits=sorted(map(str, others)), is_split_known=bool(training) or len(folders) == 1)

    for member, folder in tables.items():
        if folder in others:
            continue
        where = f"{archive_name}: {brief(member)}"
        try:
            rows = _read_table(contents.kept[member], where)
        except InputError as error:
            prompts.unread.append(str(error))
            continue
        for place, (dataset, db_id, golds) in enumerate(rows):
            if isinstance(dataset, str) and isinstance(db_id, str):
                first_gold = text_or_none(golds[0]) if isinstance(golds, list) and golds else None
                prompts.sound.append(Prompt(len(prompts.sound) + len(prompts.unread), dataset, db_id, first_gold))
            else:
                prompts.unread.append(f"{where}: row {place} lacks its dataset_name or db_id")
    return prompts


def _read_table(raw: bytes, where: str) -> list[tuple[Any, ...]]:
    import pyarrow

    open_table = pyarrow.ipc.open_file if raw.startswith(_ARROW_FILE_MAGIC) else pyarrow.ipc.open_stream
    try:
        table = open_table(raw).read_all().select(list(_PROMPT_COLUMNS))
        table.validate(full=True)
    except (pyarrow.ArrowException, KeyError, OSError) as error:
        expected = f"expected an Arrow table with {', '.join(_PROMPT_COLUMNS)}"
        raise InputError(f"{where}: {expected} ({brief(error)}); fetch it again") from None
    return list(zip(*(table[name].to_pylist() for name in _PROMPT_COLUMNS), strict=True))
