"""`verify bundle`: FINER-SQL's four archives against each other, and against a list of checksums.

Training needs each prompt's database in one archive, and the rows of its gold in another. These
checks look for what is missing, and run no SQL. An archive that is absent or unreadable skips only
the checks that need it.

A user may download only some archives, and unpack them. Nothing shows that an unpacked folder is
whole, so a file that is missing or cut there is the copy's fault, and never accuses.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from replay import jsontext
from replay.checkpoints.folders import hash_files
from replay.document import Document
from replay.errors import InputError, ReplayError, SourceError, require_extra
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
    Prompts,
    read_prompts,
    scan_archive,
)
from replay.sql.bundle_tree import Part, find_parts, scan_unpacked
from replay.sql.cache_file import MAX_CACHE_BYTES, GoldCache, read_cache
from replay.sql.gold import Question, parse_entries
from replay.store.files import write_json
from replay.trust import Basis, CannotRunError, Check, basis_of_wrong_bytes, nothing_to_check
from replay.wording import brief, count, join_truncated

MANIFEST_HEADER = {"format": "grpo-replay-bundle-manifest", "version": 1}

_CACHE_STATES = {
    "missing": (Basis.RECORD, "is not cached, so no answer earns a reward"),
    "timeout": (Basis.ODDITY, "is cached as a timeout, so no answer earns a reward"),
    "empty": (Basis.ODDITY, "is cached as no rows, as a failed one also is (see `verify gold-cache`)"),
    "malformed": (Basis.UNREAD, "is cached as neither rows nor a timeout"),
    "no gold": (Basis.UNREAD, "is absent from groundtruth_sqls"),
}
"""What it means that a prompt's gold has no rows in the cache."""


class _Bundle:
    """The parts in a folder, by their archive's name. Each is read once, when a check first needs it."""

    def __init__(self, parts: dict[str, Part], progress: Progress, *, is_published: bool) -> None:
        self.parts = parts
        self._progress = progress
        self._is_published = is_published
        self.archives = {name: Attempt(partial(self._scan, name)) for name in (DEV, TRAIN, PROMPTS)}
        self.cache = Attempt(self._read_cache)
        self.prompts = Attempt(self._read_prompts)

    def is_unpacked(self, name: str) -> bool:
        """Whether the part is there, and not as its archive."""
        return name in self.parts and self.parts[name].is_unpacked

    def is_left_out(self, name: str) -> bool:
        """Whether the user chose to do without the part. The publisher's own repository must have all four."""
        return name not in self.parts and not self._is_published

    def called(self, name: str) -> str:
        """A part's name in a message."""
        return str(self.parts[name].path) if self.is_unpacked(name) else name

    def damage(self, name: str) -> ReplayError | None:
        """Why one of the four parts cannot be read, if it cannot."""
        return self.cache.error if name == CACHE else self.archives[name].error

    def dev_questions(self, file_name: str) -> list[Question | InputError]:
        """The questions of a gold file in the dev archive. Of several, the shortest path is taken."""
        kept = self.archives[DEV]().kept
        members = [member for member in kept if member.split("/")[-1] == file_name]
        if not members:
            raise CannotRunError(f"{self.called(DEV)} holds no {file_name}")
        with self._reading(DEV):
            return parse_entries(kept[min(members, key=len)], f"{self.called(DEV)}: {file_name}")

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        """A part's path. A fault in it skips the check, where it would have ended the audit."""
        if name not in self.parts:
            raise CannotRunError(f"{name} is not there, packed or unpacked", excused=self.is_left_out(name))
        try:
            yield self.parts[name].path
        except InputError as error:
            raise CannotRunError(str(error)) from None

    def _scan(self, name: str) -> ArchiveContents:
        with self._reading(name) as path:
            return scan_unpacked(name, path) if self.is_unpacked(name) else scan_archive(path, self._progress)

    def _read_cache(self) -> GoldCache:
        with self._reading(CACHE) as path:
            return read_cache(jsontext.read_file(path, MAX_CACHE_BYTES), str(path))

    def _read_prompts(self) -> Prompts:
        prompts = read_prompts(self.archives[PROMPTS](), self.called(PROMPTS))
        if not prompts.sound:
            raise CannotRunError(prompts.unread[0] if prompts.unread else f"{self.called(PROMPTS)} holds no prompt")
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
    parts = find_parts(folder)
    if not parts:
        raise InputError(f"{place}: holds none of {', '.join(ARCHIVES)}, packed or unpacked; give the bundle's folder")
    hashes = hash_files(folder, [name for name, part in parts.items() if not part.is_unpacked], progress)

    bundle = _Bundle(parts, progress, is_published=place.startswith(hub.SCHEME))
    checksums = _check_checksums(hashes, stated, bundle)
    comparisons = (_check_databases(bundle), _check_golds(bundle), _check_dev(bundle))
    summary = [f"{name} was read unpacked, at {part.path}." for name, part in parts.items() if part.is_unpacked]
    if write:
        _write_manifest(write, hashes, bundle)
        summary.append(f"Wrote the checksums of {count(len(hashes), 'archive')} to {write}.")
    is_whole = len(parts) == len(ARCHIVES)
    held = f"{len(parts)} of its {len(ARCHIVES)} parts"
    return Report(
        subject=f"bundle {place}" if is_whole else f"bundle {place} ({held})",
        scope="the bundle's parts against each other" if is_whole else f"only {', '.join(parts)}",
        checks=(checksums, _check_members(bundle), *comparisons, _check_parts(bundle, [checksums, *comparisons])),
        summary=tuple(summary),
        not_checked=_not_checked(bundle),
        sections={"inputs": hashes, "bundle": {name: _part_entry(parts.get(name)) for name in ARCHIVES}},
    )


def _part_entry(part: Part | None) -> dict[str, str | bool] | None:
    return None if part is None else {"path": str(part.path), "unpacked": part.is_unpacked}


def _not_checked(bundle: _Bundle) -> tuple[str, ...]:
    left_out = ["the cached rows themselves: use `verify gold-cache`"]
    prompts = bundle.prompts.or_none()
    if prompts and prompts.other_splits:
        left_out.append(f"the prompts outside the training split: {join_truncated(prompts.other_splits)}")
    if any(map(bundle.is_unpacked, ARCHIVES)):
        left_out.append("that what was unpacked is whole and unchanged: only archives have checksums")
    return tuple(left_out)


def _local_folder(place: str, offline: bool) -> Path:
    """A repository on the Hub is tried as a data set first, and then as a model."""
    if not place.startswith(hub.SCHEME):
        return Path(place).expanduser()
    repository = hub.HubRepository.parse(place, offline=offline)
    try:
        return replace(repository, kind="dataset").fetch(ARCHIVES)
    except SourceError as as_dataset:
        if repository.kind == "dataset":
            raise
        try:
            return repository.fetch(ARCHIVES)
        except SourceError as as_model:
            raise SourceError(f"as a data set, {as_dataset}. As a model, {as_model}") from None


def _read_manifest(path: Path) -> Document:
    return Document.of("bundle-manifest", Fetched.parse(str(path), jsontext.read_file(path)))


def _write_manifest(path: Path, hashes: dict[str, str], bundle: _Bundle) -> None:
    """The checksum of a damaged archive would make the sound one look wrong, so none is saved."""
    if not hashes:
        raise InputError("no manifest was written: it holds the checksums of archives; give a folder that has them")
    for name in hashes:
        if error := bundle.damage(name):
            raise InputError(f"no manifest was written: {error}")
    write_json(path, MANIFEST_HEADER | {"files": hashes})


@check("bundle.checksums")
def _check_checksums(found: Findings, hashes: dict[str, str], manifest: Document | None, bundle: _Bundle) -> str:
    if manifest is None:
        raise nothing_to_check("the bundle has no checksums; keep some with --write-manifest")
    stated = manifest["files"]
    for name in sorted(hashes.keys() | stated.keys()):
        if name not in stated:
            found.note(Basis.UNREAD, f"{name} is missing from the manifest")
        elif bundle.is_unpacked(name):
            found.note(Basis.UNREAD, f"{name} is only there unpacked, and the manifest has the archive's checksum")
        elif name not in hashes:
            found.note(Basis.UNREAD, f"{name} is missing from the bundle")
        elif stated[name] != hashes[name]:
            # gzip has a checksum of its own, so an archive that reads to its end is another file, and no bad copy.
            basis = basis_of_wrong_bytes(in_users_copy=bundle.damage(name) is not None)
            found.equal(f"{name}: SHA-256", stated[name], hashes[name], basis=basis)
    return f"{manifest.name} has the checksums of {count(len(hashes), 'archive')}"


@check("bundle.members")
def _check_members(found: Findings, bundle: _Bundle) -> str:
    members = 0
    for name, archive in bundle.archives.items():
        if bundle.is_left_out(name):
            continue
        if archive.error:
            found.note(Basis.UNREAD, str(archive.error))
            continue
        contents = archive()
        members += contents.members
        for member in contents.unsafe:
            found.note(Basis.RECORD, f"{name}: {brief(member)!r} leads out of its folder, or is not a plain file")
        for member in contents.not_databases:
            basis = basis_of_wrong_bytes(in_users_copy=bundle.is_unpacked(name))
            found.note(basis, f"{bundle.called(name)}: {brief(member)} is not an SQLite database")
        for member in contents.links:
            found.note(Basis.ODDITY, f"{name}: {brief(member)!r} is a link, which was not followed")
    if not members:
        raise nothing_to_check("no database or table is there")
    if any(map(bundle.is_unpacked, bundle.archives)):
        return "every database starts as SQLite's do"
    return "every member is a plain file or folder inside its archive"


@check("bundle.parts")
def _check_parts(found: Findings, bundle: _Bundle, comparisons: list[Check]) -> str:
    """Parts that nothing was compared with are no ground for a pass, and a damaged one stands in its way."""
    if not bundle.is_left_out(CACHE) and bundle.cache.error:
        found.note(Basis.UNREAD, str(bundle.cache.error))
    if not bundle.is_left_out(PROMPTS) and bundle.prompts.error:
        found.note(Basis.UNREAD, str(bundle.prompts.error))
    if all(each.status == "skipped" and not each.undecided for each in comparisons):
        needed = [CACHE, TRAIN] if PROMPTS in bundle.parts else [PROMPTS]
        raise CannotRunError(f"these parts cannot be compared with each other; add {' or '.join(needed)}")
    return f"read {', '.join(bundle.parts)}"


@check("bundle.databases")
def _check_databases(found: Findings, bundle: _Bundle) -> str:
    prompts = bundle.prompts()
    found.note(Basis.UNREAD, *prompts.unread)
    wanted = {prompt.db_id for prompt in prompts.sound}
    in_train = bundle.archives[TRAIN]().databases
    absent = wanted - in_train
    if absent and not bundle.is_left_out(DEV):  # Otherwise this check can do without the dev archive.
        absent -= bundle.archives[DEV]().databases
    if absent:
        text = f"prompts name databases that the bundle lacks: {join_truncated(map(brief, sorted(absent)))}"
        doubt = _doubt_of_layout(bundle, TRAIN) or _doubt_of_copy(bundle, TRAIN, DEV) or _doubt_of_split(prompts)
        _note_absence(found, text, doubt=doubt)
    return f"the bundle holds the {count(len(wanted), 'database')} of {count(len(prompts.sound), 'prompt')}"


def _note_absence(found: Findings, text: str, *, doubt: str | None) -> None:
    """That something is missing is proved only if we looked for the right thing in the right place."""
    if doubt:
        found.note(Basis.INFERENCE, f"{text} ({doubt})")
    else:
        found.note(Basis.RECORD, text)


def _doubt_of_layout(bundle: _Bundle, name: str) -> str | None:
    contents = bundle.archives[name]()
    if contents.has_inner_archive:
        return f"they may be in an archive inside {name}, which we do not open"
    return None


def _doubt_of_copy(bundle: _Bundle, *names: str) -> str | None:
    for name in names:
        if bundle.is_left_out(name):
            return f"they may be in {name}, which is not there"
        if bundle.is_unpacked(name):
            return f"{bundle.called(name)} may not have been unpacked in full"
    return None


def _doubt_of_split(prompts: Prompts) -> str | None:
    return None if prompts.is_split_known else "no split is called train, so these may not be training prompts"


@check("bundle.golds")
def _check_golds(found: Findings, bundle: _Bundle) -> str:
    cache = bundle.cache()
    prompts = bundle.prompts()
    found.note(Basis.UNREAD, *prompts.unread)
    rows_by_state = defaultdict(list)
    for prompt in prompts.sound:
        rows_by_state[_cache_state(prompt, cache)].append(f"{prompt.row} ({brief(prompt.db_id)})")

    for state, rows in rows_by_state.items():
        if state == "rows":
            continue
        basis, meaning = _CACHE_STATES[state]
        listed = f"{'row' if len(rows) == 1 else 'rows'} {join_truncated(rows)}"
        text = f"the first gold of {count(len(rows), 'prompt')} {meaning}: {listed}"
        if basis is Basis.RECORD:
            _note_absence(found, text, doubt=_doubt_of_split(prompts))
        else:
            found.note(basis, text)
    return f"the cache has the first gold of {count(len(prompts.sound), 'prompt')}"


def _cache_state(prompt: Prompt, cache: GoldCache) -> str:
    if prompt.first_gold is None:
        return "no gold"
    key = (prompt.dataset, prompt.db_id, prompt.first_gold)
    if key in cache.malformed:
        return "malformed"
    if key not in cache.rows:
        return "missing"
    if cache.rows[key] is None:
        return "timeout"
    return "rows" if cache.rows[key] else "empty"


@check("bundle.dev")
def _check_dev(found: Findings, bundle: _Bundle) -> str:
    from_json = bundle.dev_questions("dev.json")
    absent = {each.db_id for each in from_json if isinstance(each, Question)} - bundle.archives[DEV]().databases
    if absent:
        text = f"dev.json names databases that {bundle.called(DEV)} lacks: {join_truncated(sorted(absent))}"
        _note_absence(found, text, doubt=_doubt_of_layout(bundle, DEV) or _doubt_of_copy(bundle, DEV))

    from_sql = bundle.dev_questions("dev_gold.sql")
    malformed = [str(each) for each in (*from_json, *from_sql) if isinstance(each, InputError)]
    found.note(Basis.UNREAD, *malformed)
    if malformed and len(from_json) != len(from_sql):
        raise CannotRunError("the golds of dev.json and dev_gold.sql cannot be paired")
    # An unpacked file that was cut short lacks lines, and may end within one.
    basis_at_end = basis_of_wrong_bytes(in_users_copy=bundle.is_unpacked(DEV))
    found.equal("dev_gold.sql: questions, against dev.json,", len(from_json), len(from_sql), basis=basis_at_end)
    for position, (expected, stated) in enumerate(zip(from_json, from_sql, strict=False)):
        if isinstance(expected, Question) and isinstance(stated, Question):
            what = f"dev_gold.sql: gold {position}, against dev.json,"
            basis = basis_at_end if position == len(from_sql) - 1 else Basis.RECORD
            found.equal(what, _on_one_line(expected), _on_one_line(stated), basis=basis)
    return f"dev.json and dev_gold.sql agree on {count(len(from_json), 'question')}, whose databases are there"


def _on_one_line(question: Question) -> str:
    """dev_gold.sql cannot keep the line breaks that a gold has in dev.json, and a last semicolon means nothing."""
    return f"{question.db_id}: {' '.join(question.sql.split()).rstrip('; ')}"
