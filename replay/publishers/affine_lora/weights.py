"""Finding weights: in the user's folders, in the store, behind the site's expiring links, or on a mirror.

Every set of files is named by its digest and every file by its hash, so it does not matter where one is found.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from replay import jsontext
from replay.archive.mirror import mirror_link
from replay.audit.adaptation import Fold, Head, Route
from replay.checkpoints import sources
from replay.checkpoints.checkpoint import SHARD_SUFFIX, Checkpoint
from replay.checkpoints.folders import hash_files, require_folder
from replay.checkpoints.selection import CONFIG_FILE, INDEX_FILE, visible_shards
from replay.checkpoints.sources import CheckpointSource
from replay.document import Document
from replay.errors import InputError, MissingFieldError, NotFoundError, ReplayError
from replay.findings import Attempt
from replay.folding.layout import PART_BYTES
from replay.hashing import digest, sha256
from replay.progress import Progress
from replay.publishers.affine_lora.chain import ADAPTER_FILES, EXACT_KERNEL, Chain
from replay.publishers.affine_lora.publisher import LINKS, RoundsPublisher, head_link
from replay.sources.download import MAX_SIDE_FILE_BYTES
from replay.trust import CannotRunError, is_absence
from replay.wording import brief

_MASTER_PART = re.compile(r"[^.].*\.part\d+\.safetensors")
_GIVEN = "the folder given"

Files = Mapping[str, str]


def linked_sets(publisher: RoundsPublisher) -> dict[str, list[Document]]:
    """The sets of files in read_links.json, by kind. An export's links have lost their signatures, so it has none."""
    links = None if publisher.site.export_marker else publisher.side_file("lora-links", LINKS, rolling=True)
    sets: dict[str, list[Document]] = {"base": [], "master": [], "adapter": []}
    if links is None:
        return sets
    with suppress(MissingFieldError):
        for holder in [links, *links.each("checkpoints", optional=True)]:
            for kind in ("base", "master"):
                sets[kind] += [holder.part(kind)] if holder.has(kind) else []
    for path in ("chain_loras", "loras"):
        with suppress(MissingFieldError):
            sets["adapter"] += links.each(path, optional=True)
    return sets


def files_of(linked: Document) -> dict[str, str]:
    """Name to hash. Empty unless they are the files that the set's id names."""
    files = {file.hint("name", ""): file.hint("sha256") for file in _listed(linked)}
    return files if files and all(files.values()) and digest(files) == linked.hint("id", digest(files)) else {}


def _listed(linked: Document) -> list[Document]:
    return Attempt(lambda: linked.each("files")).or_none() or []


def side_files(files: Files) -> dict[str, str]:
    return {name: sha for name, sha in files.items() if not name.endswith(SHARD_SUFFIX)}


def _model_files(head: Head) -> dict[str, str]:
    """Those that running it needs."""
    side = side_files(head.files)
    return {name: sha for name, sha in head.files.items() if name not in side or name in (CONFIG_FILE, INDEX_FILE)}


def _links_by_hash(publisher: RoundsPublisher) -> dict[str, str]:
    sets = [linked for of_kind in linked_sets(publisher).values() for linked in of_kind]
    files = [file for linked in sets for file in _listed(linked)]
    return {file["sha256"]: file["url"] for file in files if file.hint("sha256") and file.hint("url")}


class Weights:
    """`given` has the user's own `head`, `master` and `adapter`, each a folder."""

    def __init__(self, chain: Chain, given: Mapping[str, str] | None = None, progress: Progress | None = None) -> None:
        self.chain = chain
        self.publisher = chain.publisher
        self.site = chain.publisher.site
        self._given = {role: Path(place).expanduser() for role, place in (given or {}).items()}
        self._progress = progress or Progress()
        self._sources: dict[str, CheckpointSource] = {}
        for folder in self._given.values():
            require_folder(folder)
        if "head" in self._given and not (self._given["head"] / CONFIG_FILE).is_file():
            raise InputError(f"{self._given['head']}: {CONFIG_FILE} is missing; give --head a head's folder")

    @cached_property
    def _links(self) -> dict[str, str]:
        return _links_by_hash(self.publisher)

    @property
    def may_be_mirror(self) -> bool:
        """The live site has nothing under /checkpoints, so it is not asked."""
        return self.site.folder is not None or self.has_no_links

    @property
    def has_no_links(self) -> bool:
        return not self._links

    def has_links_to(self, files: Files) -> bool:
        return all(sha in self._links for sha in files.values())

    def _renewed_link(self, sha: str) -> str:
        """A link lasts a day. If the site no longer links to the file, the old link fails again, and says so."""
        if self.site.is_over_http:
            self._links.update(_links_by_hash(self.publisher.afresh()))
        return self._links[sha]

    def source(self, files: Files) -> CheckpointSource:
        """As `find`, but the same source each time, so that an audit opens it once."""
        set_id = digest(dict(files))
        if set_id not in self._sources:
            self._sources[set_id] = self.find(files)
        return self._sources[set_id]

    def find(self, files: Files) -> CheckpointSource:
        """Raises NotFoundError if nothing has these files, and another ReplayError if something may."""
        return self._find(files, [digest(dict(files))])

    def _find(self, files: Files, mirrored_as: list[str]) -> CheckpointSource:
        with suppress(NotFoundError):
            return sources.from_store(self.site.store, files)
        absence = self._unlinked()
        if self.has_links_to(files):
            links = {name: self._links[sha] for name, sha in files.items()}
            try:
                return sources.from_links(
                    self.site, "the site", files, links, lambda name: self._renewed_link(files[name])
                )
            except NotFoundError as error:
                absence = error
        if self.may_be_mirror:
            for set_id in mirrored_as:
                with suppress(NotFoundError):
                    links = {name: mirror_link(set_id, name) for name in files}
                    return sources.from_links(self.site, "the mirror", files, links)
        raise absence

    def _unlinked(self) -> NotFoundError:
        unreadable = self.publisher.unreadable.get(LINKS) if self.has_no_links else None
        return NotFoundError(unreadable or "the site has no link to it, and it was not archived")

    def head(self, version_id: str) -> Head:
        """Raises CannotRunError unless a manifest lists its files."""
        manifest = self.chain.manifest(version_id)
        if manifest is None:
            raise self.publisher.lacks(head_link(version_id), "only a head's manifest lists its files")
        files, master_files = manifest["base_files"], manifest["master_files"]
        stated = manifest["head.base_hash"], manifest["head.base_fp32_master_digest"]
        if (digest(files), digest(master_files)) != stated:
            raise CannotRunError(f"{manifest.name} does not list the files that its digests name")
        return Head(
            version_id, f"head {version_id[:12]} ({brief(manifest.hint('head.round_id'), 20)})", files, master_files
        )

    def side_file(self, head: Head, name: str) -> bytes:
        """One small file of a head. A fold copies these, so any checkpoint's copy will do if it has the hash."""
        if name not in head.files:
            raise NotFoundError(f"{head.name} has no {name}")
        if "head" in self._given and (path := self._given["head"] / name).is_file():
            raw = jsontext.read_file(path, MAX_SIDE_FILE_BYTES)
            if sha256(raw) != head.files[name]:
                raise InputError(
                    f"{path}: SHA-256 expected {head.files[name]}, found {sha256(raw)}; give the right head"
                )
            return raw
        holders = [digest(side_files(head.files)), digest(dict(head.files))]
        holders += [checkpoint.hint("base_hash") for checkpoint in self.chain.checkpoints()]
        try:
            return self._find({name: head.files[name]}, list(filter(None, holders))).side_file(name)
        except NotFoundError as error:
            raise NotFoundError(f"the {name} of {head.name} cannot be had ({error}); give a copy with --head") from None

    def needed_side_file(self, version_id: str, name: str) -> bytes:
        """For a check. Only a wrong file of the user's own ends the audit."""
        head = self.head(version_id)
        if "head" in self._given and name in head.files and (self._given["head"] / name).is_file():
            return self.side_file(head, name)
        try:
            return self.side_file(head, name)
        except ReplayError as error:
            raise CannotRunError(str(error), absent=is_absence(error)) from None

    @cached_property
    def _given_head(self) -> Checkpoint | None:
        """None unless the folder has weights. It may have been given for its small files alone."""
        folder = self._given.get("head")
        shards = visible_shards([path.name for path in folder.iterdir()]) if folder else []
        if folder is None or not shards:
            return None
        names = [*shards, *(name for name in (CONFIG_FILE, INDEX_FILE) if (folder / name).is_file())]
        return Checkpoint(folder, hash_files(folder, names, self._progress))

    def _lacking_in_given_head(self, head: Head) -> list[str]:
        files = self._given_head.files if self._given_head else {}
        return [name for name in _model_files(head) if files.get(name) != head.files[name]]

    def given_head(self, head: Head) -> CheckpointSource | None:
        """The user's folder, if it holds this very head."""
        if self._given_head is None or self._lacking_in_given_head(head):
            return None
        return _opened(Checkpoint(self._given_head.folder, _model_files(head)))

    def refuse_other_given_head(self, head: Head) -> None:
        """For when nothing else has the head's weights."""
        if self._given_head and (lacking := self._lacking_in_given_head(head)):
            raise InputError(
                f"{self._given_head.folder}: {lacking[0]} is missing, or is not that of {head.name}; "
                "give --head the head that the round trained on"
            )

    @cached_property
    def _given_adapter(self) -> Checkpoint | None:
        folder = self._given.get("adapter")
        if folder is None:
            return None
        for name in ADAPTER_FILES:
            if not (folder / name).is_file():
                raise InputError(f"{folder}: {name} is missing; give --adapter a folder with the adapter's three files")
        return Checkpoint(folder, hash_files(folder, ADAPTER_FILES, self._progress))

    def require_given_adapter(self, lora_hash: str | None) -> None:
        """The user's adapter with another id is their slip, and not the publisher's lie."""
        given = self._given_adapter
        if given and given.id != lora_hash:
            raise InputError(
                f"{given.folder}: adapter id expected {lora_hash}, found {given.id}; give the winner's adapter"
            )

    def adapter(self, lora_hash: str, round_id: str, listed: Files | None = None) -> CheckpointSource:
        """Raises CannotRunError if it cannot be had."""
        given = self._given_adapter
        if given and given.id == lora_hash:
            return self._sources.setdefault(lora_hash, _opened(given))
        try:
            for files in self._lists_of(lora_hash, listed):
                if files and digest(dict(files)) == lora_hash:
                    return self.source(files)
            raise self._unlinked()
        except ReplayError as error:
            reason = f"the adapter of {round_id} cannot be had: {error}"
            raise CannotRunError(reason, absent=is_absence(error)) from None

    def _lists_of(self, set_id: str, listed: Files | None) -> Iterator[Files | None]:
        yield listed
        yield from map(files_of, linked_sets(self.publisher)["adapter"])
        yield self.site.store.bundle(set_id)
        yield self.listed_files(set_id)

    def listed_files(self, set_id: str) -> Files | None:
        """A set's files by a mirror's own list."""
        listing = self.publisher.side_file("checkpoint", mirror_link(set_id)) if self.may_be_mirror else None
        files = listing.hint("files") if listing else None
        return files if files and digest(files) == set_id else None

    def adapters_of(self, step: Document) -> list[CheckpointSource]:
        if not step.each("loras"):
            raise CannotRunError(f"{step.where('loras')} is empty, so what was folded is not known")
        return [self.adapter(each["lora_hash"], each["round_id"], each.hint("files")) for each in step.each("loras")]

    @cached_property
    def _given_master(self) -> Checkpoint | None:
        folder = self._given.get("master")
        if folder is None:
            return None
        names = sorted(path.name for path in folder.iterdir() if _MASTER_PART.fullmatch(path.name))
        if not names:
            raise InputError(f"{folder}: no .partNN.safetensors file; give --master a head's fp32 master")
        return Checkpoint(folder, hash_files(folder, names, self._progress))

    def route(self, version_id: str, *, prefers_store: bool = False) -> Route:
        """The surest way to a head, and of those the one that downloads least, or that adds least to the store.

        Raises CannotRunError if there is none.
        """

        def cost(route: Route) -> tuple[bool, bool, int]:
            downloads = sum(source.download_bytes for source in (route.master, *route.adapters))
            return bool(route.doubt), prefers_store and not route.master.is_stored, downloads

        head = self.head(version_id)
        stated = self.chain.file.hint("recipe.master_part_bytes") if self.chain.file else None
        part_bytes = stated if type(stated) is int and stated > 0 else PART_BYTES
        given = self._given_master
        routes = []
        obstacles: list[ReplayError] = []
        try:
            for start, adapters, doubt in self._starts(version_id):
                if given and given.files == start.master_files:
                    return Route(head, start, _opened(given), adapters, part_bytes, doubt)
                if given:
                    continue
                try:
                    routes.append(Route(head, start, self.source(start.master_files), adapters, part_bytes, doubt))
                except NotFoundError as error:
                    if self.has_links_to(start.master_files):
                        obstacles.append(NotFoundError(f"the master of {start.name} cannot be had: {error}"))
                    continue
                except ReplayError as error:
                    obstacles.append(error)
                if routes and (doubt or not any(cost(routes[-1]))):
                    break
        except (CannotRunError, MissingFieldError) as error:
            obstacles.append(error)
        if given:
            obstacle = f" ({obstacles[0]})" if obstacles else ""
            raise InputError(
                f"{given.folder}: master {given.id[:12]} is not that of {head.name}, or of an earlier head whose later "
                f"adapters can be had{obstacle}; give the right master"
            )
        if not routes:
            reason = obstacles[0] if obstacles else "the site links to no earlier master, and none was archived"
            raise CannotRunError(f"{head.name} cannot be rebuilt: {reason}", absent=all(map(is_absence, obstacles)))
        return min(routes, key=cost)

    def _starts(self, version_id: str) -> Iterator[tuple[Head, list[CheckpointSource], str | None]]:
        """The head itself and then each ancestor, with the adapters that lead from it, and any doubt about them."""
        adapters: list[CheckpointSource] = []
        doubt = None
        yield self.head(version_id), adapters, doubt
        for step in self.chain.steps_back_from(version_id):
            adapters = [*self.adapters_of(step), *adapters]
            doubt = doubt or _kernel_doubt(step)
            if self.chain.manifest(step["from_version_id"]):
                yield self.head(step["from_version_id"]), adapters, doubt

    def fold(self, step: Document) -> Fold:
        """Raises CannotRunError if any of its weights cannot be had."""
        adapters = self.adapters_of(step)
        return Fold(self.route(step["from_version_id"]), adapters, self.head(step["version_id"]), _kernel_doubt(step))


def _kernel_doubt(step: Document) -> str | None:
    kernel = step.hint("kernel")
    if kernel == EXACT_KERNEL:
        return None
    return f"the fold's kernel is {brief(kernel) if kernel else 'not given'}, whose bits we may not reproduce"


def _opened(checkpoint: Checkpoint) -> CheckpointSource:
    """A folder of the user's that has just been hashed."""
    return CheckpointSource(_GIVEN, lambda *_: checkpoint, lambda name: jsontext.read_file(checkpoint.folder / name))
