"""`verify bundle`: FINER-SQL's four archives against each other, and against a manifest of checksums."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from replay import jsontext
from replay.checkpoints.folders import hash_files
from replay.document import Document
from replay.errors import InputError, SourceError, require_extra
from replay.findings import Attempt, CannotRunError, Findings, check
from replay.progress import Progress
from replay.report import Report
from replay.sources import hub
from replay.sources.site import Fetched
from replay.sql import bundle_files as bundle
from replay.sql import cache_file as cache
from replay.sql.bundle_files import ARCHIVES, CACHE, DEV, PROMPTS, TRAIN
from replay.sql.gold import Question, parse_gold
from replay.store.files import write_json
from replay.wording import brief, count, join_truncated

FORMAT = {"format": "grpo-replay-bundle-manifest", "version": 1}
T = TypeVar("T")


class _Bundle:
    def __init__(self, folder: Path, progress: Progress) -> None:
        self.folder = folder
        scan = partial(bundle.scan, progress=progress)
        self.archives = {name: Attempt(partial(self._read, name, scan)) for name in (DEV, TRAIN, PROMPTS)}
        self.cache = Attempt(partial(self._read, CACHE, _read_cache))
        self.prompts = Attempt(
            partial(self._read, PROMPTS, lambda _: list(bundle.prompts(self.archives[PROMPTS](), PROMPTS)))
        )

    def _read(self, name: str, read: Callable[[Path], T]) -> T:
        """One bad archive does not stop the checks of the others."""
        if not (self.folder / name).is_file():
            raise CannotRunError(f"{self.folder / name} is missing")
        try:
            return read(self.folder / name)
        except InputError as error:
            raise CannotRunError(str(error)) from None

    def dev_gold(self, file: str) -> list[Question]:
        kept = self.archives[DEV]().kept
        members = sorted((member for member in kept if member.split("/")[-1] == file), key=len)
        if not members:
            raise CannotRunError(f"{DEV} holds no {file}")
        return self._read(DEV, lambda _: parse_gold(kept[members[0]], f"{DEV}: {file}"))


def _read_cache(path: Path) -> dict[cache.Key, list[dict[str, object]] | None]:
    return cache.read_cache(jsontext.read_file(path, cache.MAX_BYTES), str(path))


@check("bundle.members")
def _members(found: Findings, held: _Bundle) -> str:
    for name, archive in held.archives.items():
        if archive.error:
            found.gaps.append(str(archive.error))
            continue
        found.failures += [f"{name}: {brief(each)!r} is a link or leads out of its folder" for each in archive().unsafe]
        found.failures += [f"{name}: {brief(each)} is not an SQLite database" for each in archive().not_databases]
    return "every member is a plain file or folder inside its archive"


@check("bundle.databases")
def _databases(found: Findings, held: _Bundle) -> str:
    if not held.prompts():
        raise CannotRunError(f"{PROMPTS} holds no prompt")
    wanted = {db_id for _, db_id, _ in held.prompts()}
    absent = wanted - held.archives[TRAIN]().databases
    if absent and (absent := absent - held.archives[DEV]().databases):
        found.failures.append(
            f"prompts name databases that no archive holds: {join_truncated(map(brief, sorted(absent)))}"
        )
    return f"the {count(len(wanted), 'database')} of {count(len(held.prompts()), 'prompt')} are there"


@check("bundle.golds")
def _golds(found: Findings, held: _Bundle) -> str:
    golds, states = held.cache(), dict[str, list[str]]()
    for row, (dataset, db_id, sql) in enumerate(held.prompts()):
        key = (dataset, db_id, sql or "")
        state = (
            "missing" if key not in golds else "timeout" if golds[key] is None else "rows" if golds[key] else "empty"
        )
        states.setdefault(state, []).append(f"{row} ({brief(db_id)})")
    for state, into, meaning in (
        ("missing", found.failures, "is not cached, so no answer earns a reward"),
        ("timeout", found.warnings, "is cached as a timeout, so no answer earns a reward"),
        ("empty", found.warnings, "is cached as no rows, as a failed one also is (see `verify gold-cache`)"),
    ):
        if state in states:
            into.append(
                f"the first gold of {count(len(states[state]), 'prompt')} {meaning}: rows {join_truncated(states[state])}"
            )
    if not states:
        raise CannotRunError(f"{PROMPTS} holds no prompt")
    return f"the first gold of each of {count(len(held.prompts()), 'prompt')} is cached"


@check("bundle.dev")
def _dev(found: Findings, held: _Bundle) -> str:
    listed, lines = held.dev_gold("dev.json"), held.dev_gold("dev_gold.sql")
    found.equal("dev_gold.sql: questions, against dev.json,", len(listed), len(lines))
    for place, pair in enumerate(zip(listed, lines, strict=False)):
        expected, stated = (f"{each.db_id}: {' '.join(each.sql.split())}" for each in pair)
        found.equal(f"dev_gold.sql: gold {place}, against dev.json,", expected, stated)
    if absent := sorted({question.db_id for question in listed} - held.archives[DEV]().databases):
        found.failures.append(f"dev.json names databases that {DEV} lacks: {join_truncated(absent)}")
    return f"dev.json and dev_gold.sql agree on {count(len(listed), 'question')}, whose databases are there"


@check("bundle.checksums")
def _checksums(found: Findings, hashes: dict[str, str], manifest: Document | None) -> str:
    if manifest is None:
        raise CannotRunError("the bundle has no checksums; keep some with --write-manifest", excused=True)
    for name in sorted(hashes.keys() | manifest["files"].keys()):
        if name in hashes and name in manifest["files"]:
            found.equal(f"{name}: SHA-256", manifest["files"][name], hashes[name])
        else:
            found.gaps.append(f"{name} is missing from {'the manifest' if name in hashes else 'the bundle'}")
    return f"{count(len(hashes), 'archive')} have the hashes in {manifest.name}"


def _folder(place: str, offline: bool) -> Path:
    if not place.startswith(hub.SCHEME):
        return Path(place).expanduser()
    repository = hub.HubRepository.parse(place, offline=offline)
    with suppress(SourceError):
        return replace(repository, kind="dataset").fetch(ARCHIVES)
    return repository.fetch(ARCHIVES)


def audit_bundle(place: str, manifest: Path | None, write: Path | None, offline: bool, progress: Progress) -> Report:
    require_extra("pyarrow", "bundle")
    stated = (
        Document.of("bundle-manifest", Fetched.parse(str(manifest), jsontext.read_file(manifest))) if manifest else None
    )
    if write and write.exists():
        raise InputError(f"{write}: already exists; check it with --manifest, or give --write-manifest a new name")
    folder = _folder(place, offline)
    hashes = hash_files(folder, (name for name in ARCHIVES if (folder / name).is_file()), progress)
    if not hashes:
        raise InputError(f"{place}: holds none of {', '.join(ARCHIVES)}; give the bundle's folder")
    held = _Bundle(folder, progress)
    checks = (_checksums(hashes, stated), _members(held), _databases(held), _golds(held), _dev(held))
    unreadable = [
        error
        for name, each in (held.archives | {CACHE: held.cache}).items()
        if name in hashes and (error := each.error)
    ]
    if write and unreadable:
        raise InputError(f"no manifest was written: {unreadable[0]}")
    if write:
        write_json(write, FORMAT | {"files": hashes})
    summary = (f"Wrote the checksums of {count(len(hashes), 'archive')} to {write}.",) if write else ()
    not_checked = ("the cached rows themselves: use `verify gold-cache`",)
    return Report(
        f"bundle {place}", "the archives against each other", checks, summary, not_checked, {"inputs": hashes}
    )
