"""`verify bundle`: FINER-SQL's four archives against each other, and against a list of checksums.

Training needs each prompt's database in one archive, and the rows of its gold in another. These
checks look for what is missing, and run no SQL. An archive that is absent or unreadable skips only
the checks that need it.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from replay import jsontext
from replay.checkpoints.folders import hash_files
from replay.document import Document
from replay.errors import InputError, SourceError, require_extra
from replay.findings import Attempt, Findings, check
from replay.progress import Progress
from replay.report import Report
from replay.sources import hub
from replay.sources.site import Fetched
from replay.sql.bundle_files import (
    ARCHIVES,
    CACHE,
    DEV,
    PROMPTS,
    TRAIN,
    ArchiveContents,
    Prompt,
    read_prompts,
    scan_archive,
)
from replay.sql.cache_file import MAX_CACHE_BYTES, GoldCache, read_cache
from replay.sql.gold import Question, parse_gold
from replay.store.files import write_json
from replay.trust import Basis, CannotRunError
from replay.wording import brief, count, join_truncated

MANIFEST_HEADER = {"format": "grpo-replay-bundle-manifest", "version": 1}


class _Bundle:
    """The archives in a folder. Each is read once, when a check first needs it."""

    def __init__(self, folder: Path, progress: Progress) -> None:
        self._folder = folder
        self._progress = progress
        self.archives = {name: Attempt(partial(self._scan, name)) for name in (DEV, TRAIN, PROMPTS)}
        self.cache = Attempt(self._read_cache)
        self.prompts = Attempt(self._read_prompts)

    def dev_questions(self, file_name: str) -> list[Question]:
        """The questions of a gold file in the dev archive. Of several, the shortest path is taken."""
        kept = self.archives[DEV]().kept
        members = [member for member in kept if member.split("/")[-1] == file_name]
        if not members:
            raise CannotRunError(f"{DEV} holds no {file_name}")
        with self._reading(DEV):
            return parse_gold(kept[min(members, key=len)], f"{DEV}: {file_name}")

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        """An archive's path. A fault in it skips the check, where it would have ended the audit."""
        path = self._folder / name
        if not path.is_file():
            raise CannotRunError(f"{path} is missing")
        try:
            yield path
        except InputError as error:
            raise CannotRunError(str(error)) from None

    def _scan(self, name: str) -> ArchiveContents:
        with self._reading(name) as path:
            return scan_archive(path, self._progress)

    def _read_cache(self) -> GoldCache:
        with self._reading(CACHE) as path:
            return read_cache(jsontext.read_file(path, MAX_CACHE_BYTES), str(path))

    def _read_prompts(self) -> list[Prompt]:
        with self._reading(PROMPTS):
            prompts = list(read_prompts(self.archives[PROMPTS](), PROMPTS))
        if not prompts:
            raise CannotRunError(f"{PROMPTS} holds no prompt")
        return prompts


def audit_bundle(place: str, manifest: Path | None, write: Path | None, offline: bool, progress: Progress) -> Report:
    """Check the bundle in a folder or a Hub repository.

    `manifest` is a file of checksums to hold it to, and `write` is where to save a new one.
    """
    require_extra("pyarrow", "bundle")
    stated = _read_manifest(manifest) if manifest else None
    if write and write.exists():
        raise InputError(f"{write}: already exists; check it with --manifest, or give --write-manifest a new name")
    folder = _local_folder(place, offline)
    present = [name for name in ARCHIVES if (folder / name).is_file()]
    hashes = hash_files(folder, present, progress)
    if not hashes:
        raise InputError(f"{place}: holds none of {', '.join(ARCHIVES)}; give the bundle's folder")

    bundle = _Bundle(folder, progress)
    checks = (
        _check_checksums(hashes, stated),
        _check_members(bundle),
        _check_databases(bundle),
        _check_golds(bundle),
        _check_dev(bundle),
    )
    summary = []
    if write:
        _write_manifest(write, hashes, bundle)
        summary.append(f"Wrote the checksums of {count(len(hashes), 'archive')} to {write}.")
    return Report(
        subject=f"bundle {place}",
        scope="the archives against each other",
        checks=checks,
        summary=tuple(summary),
        not_checked=("the cached rows themselves: use `verify gold-cache`",),
        sections={"inputs": hashes},
    )


def _local_folder(place: str, offline: bool) -> Path:
    """A repository on the Hub is tried as a data set first, and then as a model."""
    if not place.startswith(hub.SCHEME):
        return Path(place).expanduser()
    repository = hub.HubRepository.parse(place, offline=offline)
    with suppress(SourceError):
        return replace(repository, kind="dataset").fetch(ARCHIVES)
    return repository.fetch(ARCHIVES)


def _read_manifest(path: Path) -> Document:
    return Document.of("bundle-manifest", Fetched.parse(str(path), jsontext.read_file(path)))


def _write_manifest(path: Path, hashes: dict[str, str], bundle: _Bundle) -> None:
    """The checksum of a damaged archive would make the sound one look wrong, so none is saved."""
    for name, attempt in (bundle.archives | {CACHE: bundle.cache}).items():
        if name in hashes and attempt.error:
            raise InputError(f"no manifest was written: {attempt.error}")
    write_json(path, MANIFEST_HEADER | {"files": hashes})


@check("bundle.checksums")
def _check_checksums(found: Findings, hashes: dict[str, str], manifest: Document | None) -> str:
    if manifest is None:
        raise CannotRunError("the bundle has no checksums; keep some with --write-manifest", excused=True)
    stated = manifest["files"]
    for name in sorted(hashes.keys() | stated.keys()):
        if name not in stated:
            found.note(Basis.UNREAD, f"{name} is missing from the manifest")
        elif name not in hashes:
            found.note(Basis.UNREAD, f"{name} is missing from the bundle")
        else:
            found.equal(f"{name}: SHA-256", stated[name], hashes[name])
    return f"{count(len(hashes), 'archive')} have the hashes in {manifest.name}"


@check("bundle.members")
def _check_members(found: Findings, bundle: _Bundle) -> str:
    for name, archive in bundle.archives.items():
        if archive.error:
            found.note(Basis.UNREAD, str(archive.error))
            continue
        contents = archive()
        for member in contents.unsafe:
            found.note(Basis.RECORD, f"{name}: {brief(member)!r} is a link or leads out of its folder")
        for member in contents.not_databases:
            found.note(Basis.RECORD, f"{name}: {brief(member)} is not an SQLite database")
    return "every member is a plain file or folder inside its archive"


@check("bundle.databases")
def _check_databases(found: Findings, bundle: _Bundle) -> str:
    prompts = bundle.prompts()
    wanted = {prompt.db_id for prompt in prompts}
    absent = wanted - bundle.archives[TRAIN]().databases
    if absent:  # Otherwise this check can do without the dev archive.
        absent -= bundle.archives[DEV]().databases
    if absent:
        names = join_truncated(map(brief, sorted(absent)))
        found.note(Basis.RECORD, f"prompts name databases that no archive holds: {names}")
    return f"the {count(len(wanted), 'database')} of {count(len(prompts), 'prompt')} are there"


@check("bundle.golds")
def _check_golds(found: Findings, bundle: _Bundle) -> str:
    cache = bundle.cache()
    prompts = bundle.prompts()
    rows_by_state = defaultdict(list)
    for row, prompt in enumerate(prompts):
        rows_by_state[_cache_state(prompt, cache)].append(f"{row} ({brief(prompt.db_id)})")

    def note(state: str, meaning: str, *, basis: Basis) -> None:
        rows = rows_by_state[state]
        if rows:
            found.note(basis, f"the first gold of {count(len(rows), 'prompt')} {meaning}: rows {join_truncated(rows)}")

    note("missing", "is not cached, so no answer earns a reward", basis=Basis.RECORD)
    note("timeout", "is cached as a timeout, so no answer earns a reward", basis=Basis.ODDITY)
    note("empty", "is cached as no rows, as a failed one also is (see `verify gold-cache`)", basis=Basis.ODDITY)
    return f"the first gold of each of {count(len(prompts), 'prompt')} is cached"


def _cache_state(prompt: Prompt, cache: GoldCache) -> str:
    key = (prompt.dataset, prompt.db_id, prompt.first_gold or "")
    if key not in cache:
        return "missing"
    if cache[key] is None:
        return "timeout"
    return "rows" if cache[key] else "empty"


@check("bundle.dev")
def _check_dev(found: Findings, bundle: _Bundle) -> str:
    from_json = bundle.dev_questions("dev.json")
    from_sql = bundle.dev_questions("dev_gold.sql")
    found.equal("dev_gold.sql: questions, against dev.json,", len(from_json), len(from_sql))
    for position, (expected, stated) in enumerate(zip(from_json, from_sql, strict=False)):
        found.equal(f"dev_gold.sql: gold {position}, against dev.json,", _on_one_line(expected), _on_one_line(stated))
    absent = {question.db_id for question in from_json} - bundle.archives[DEV]().databases
    if absent:
        found.note(Basis.RECORD, f"dev.json names databases that {DEV} lacks: {join_truncated(sorted(absent))}")
    return f"dev.json and dev_gold.sql agree on {count(len(from_json), 'question')}, whose databases are there"


def _on_one_line(question: Question) -> str:
    """dev_gold.sql cannot keep the line breaks that a gold has in dev.json."""
    return f"{question.db_id}: {' '.join(question.sql.split())}"
