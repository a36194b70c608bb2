"""The site of rounds as `replay.archive` sees it: which files it has, and which weights are worth keeping.

Every adapter is kept. A checkpoint is fetched only when the store cannot fold its way to it, so a later head costs
only its adapter.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from replay import jsontext
from replay.archive.crawl import Crawl
from replay.archive.mirror import Mirror
from replay.archive.saver import CheckpointSaver
from replay.audit.adaptation import Route
from replay.errors import HashMismatchError, InputError, NotFoundError, ReplayError
from replay.findings import Attempt, Findings, check
from replay.hashing import digest
from replay.publishers.affine_lora import ids, pool
from replay.publishers.affine_lora import publisher as links
from replay.publishers.affine_lora.chain import Chain
from replay.publishers.affine_lora.head import present_head
from replay.publishers.affine_lora.publisher import RoundsPublisher
from replay.publishers.affine_lora.record import Round
from replay.publishers.affine_lora.replies import files as replies
from replay.publishers.affine_lora.weights import Files, Weights, files_of, linked_sets, side_files
from replay.report import Report
from replay.sources.site import Site
from replay.trust import Basis, CannotRunError, Check, basis_of_wrong_bytes, nothing_to_check
from replay.wording import count, join_truncated

ROLLING = (links.CHAIN, links.LINKS, links.INDEX, "/public/head.json", pool.RESERVE, pool.RETIRED_TASKS)
_WRITTEN_ONCE = re.compile(r"/public/(rounds|heads|irt|rollouts/gate|pool/(rotation|guard|reserve/shards))/.*")
_EXPIRING = re.compile(r"/public/(rounds|irt|pool/rotation)/.*")
_LISTED_AND_KEPT = re.compile(r"/public/(heads|irt|pool/rotation)/[\w-]+\.json")


@dataclass
class RoundsMemory:
    """What earlier visits finished, so that a watch does not do it again."""

    saved_rounds: set[int] = field(default_factory=set)


@dataclass
class RoundsArchive:
    """Implements `replay.archive.protocol.Archivable`."""

    publisher: RoundsPublisher
    memory: RoundsMemory = field(default_factory=RoundsMemory)

    @property
    def site(self) -> Site:
        return self.publisher.site

    @cached_property
    def _chain(self) -> Chain:
        return Chain(self.publisher)

    def is_rolling(self, link: str) -> bool:
        return not _WRITTEN_ONCE.fullmatch(link)

    def may_vanish(self, link: str) -> bool:
        """The site keeps only its newest rounds, snapshots and rotations."""
        return bool(_EXPIRING.fullmatch(link))

    def save_files(self, crawl: Crawl) -> None:
        """Save the manifest with its params, and every round with all that it names."""
        publisher = self.publisher
        if publisher.manifest is None:
            absence = f"{self.site.origin}: has no mining.json of the LoRA protocol; check --source"
            raise NotFoundError(next(iter(publisher.unreadable.values()), absence))
        for link in (publisher.manifest.name, *ROLLING):
            crawl.save(link, listed=link in publisher.listed_links)
        for link in filter(_LISTED_AND_KEPT.fullmatch, publisher.listed_links):
            crawl.save(link, listed=True)
        for link, sha in pool.reserve_shards(publisher):
            crawl.save_pinned(link, sha, jsontext.MAX_DOCUMENT_BYTES, listed=True)
        for version_id in self._chain.listed_heads:
            crawl.save(links.head_link(version_id))
        for step in self._chain.steps:
            if step.hint("stacked_version_id") and not publisher.listed_links:
                crawl.save(links.head_link(step["stacked_version_id"]))
        numbers = [number for number in publisher.rounds if number not in self.memory.saved_rounds]
        crawl.progress.start("Saving rounds", len(numbers))
        for number in numbers:
            troubles = len(crawl.faults) + len(crawl.oddities)
            is_saved = self._save_round(crawl, number)
            if (
                is_saved
                and troubles == len(crawl.faults) + len(crawl.oddities)
                and not publisher.may_be_rewritten(number)
            ):
                self.memory.saved_rounds.add(number)
            crawl.progress.advance(1)
        self._settle_pinned(crawl)

    def _save_round(self, crawl: Crawl, number: int) -> bool:
        link = links.round_link(ids.round_id(number))
        record = self.publisher.side_round(number)
        if record is None:
            crawl.save(link, listed=link in self.publisher.listed_links)
            return False
        crawl.visited.add(link)
        for key in ("head_version_id", "new_head_version_id"):
            if record.hint(key):
                crawl.save(links.head_link(record[key]))
        if record.hint("irt_snapshot_id"):
            crawl.save(links.snapshot_link(record["irt_snapshot_id"]))
        crawl.save(links.rotation_link(record.id))
        if params := self.publisher.known_params(record):
            self.site.keep(links.params_link(record["params_hash"]), ids.canonical(params.data))
        for pinned, sha, limit in self._pinned_files(record):
            crawl.save_pinned(pinned, sha, limit, listed=pinned in self.publisher.listed_links)
        meta = links.replies_link(record.id)
        if replies.read_meta(self.publisher, record):
            crawl.visited.add(meta)
            return True
        crawl.save(meta, listed=meta in self.publisher.listed_links)
        return meta not in self.publisher.unreadable and meta not in self.publisher.listed_links

    def _pinned_files(self, record: Round) -> Iterator[tuple[str, str, int]]:
        """The link, hash and size limit of a round's batch and of each of its reply files."""
        winner = record.known_winner
        if winner and winner.row.hint("batch_sha256"):
            yield links.batch_link(record.id), winner.row["batch_sha256"], jsontext.MAX_BATCH_BYTES
        meta = replies.read_meta(self.publisher, record)
        if meta is None:
            return
        for file in Attempt(lambda: replies.listed_files(meta)).or_none() or ():
            if file.hint("key") and file.hint("sha256") and links.PINNED.fullmatch(replies.link_of(file)):
                yield replies.link_of(file), file["sha256"], replies.MAX_FILE_BYTES

    def _settle_pinned(self, crawl: Crawl) -> None:
        """Large files that have their hashes are not among those that a visit looks at again."""
        crawl.settled.update(link for link in self.site.archived_links() if links.PINNED.fullmatch(link))

    def save_checkpoints(self, saver: CheckpointSaver) -> list[Check]:
        """Adapters first, since they decide whether a checkpoint is needed."""
        adapters = _save_adapters(Weights(self._chain), saver)
        return [adapters, _save_head(Weights(self._chain), saver), _check_params(self.publisher)]

    def with_source(self, report: Report) -> Report:
        return self.publisher.with_source(report)

    def export_before_files(self, mirror: Mirror) -> set[str]:
        """Write the newest version of each round's file and list of replies, and each pinned file byte for byte."""
        written = set()
        for number in self.publisher.listed_rounds:
            record = self.publisher.side_round(number)
            if record is None:
                continue
            has_meta = replies.read_meta(self.publisher, record) is not None
            for link in [links.round_link(record.id), *([links.replies_link(record.id)] if has_meta else [])]:
                mirror.write_published(link, self.site.read_bytes(link, rolling=True))
                written.add(link)
            written.update(self._export_pinned(mirror, {link: sha for link, sha, _ in self._pinned_files(record)}))
        return written.union(self._export_pinned(mirror, dict(pool.reserve_shards(self.publisher))))

    def _export_pinned(self, mirror: Mirror, hashes: Mapping[str, str]) -> Iterator[str]:
        for link, sha in hashes.items():
            if self.site.store.is_sound(sha):
                mirror.write_stored(self.site.store, {mirror.path(link): sha})
                yield link

    def checkpoint_ids(self) -> set[str]:
        """Every head, master and adapter that an archived manifest or round names."""
        named = set()
        for link in self.site.archived_links():
            if link.startswith("/public/heads/") and (manifest := self.publisher.side_file("lora-head", link)):
                named |= {manifest.hint("head.base_hash"), manifest.hint("head.base_fp32_master_digest")}
                named.add(digest(side_files(manifest.hint("base_files", {}))))
        for step in self._chain.steps:
            named |= {adapter.get("lora_hash") for adapter in step.hint("loras", [])}
        for record in filter(None, map(self.publisher.side_round, self.publisher.listed_rounds)):
            named |= {entry.get("lora_hash") for entry in record.hint("entries", [])}
        return {each for each in named if each}

    def export_companions(self, mirror: Mirror, checkpoint_id: str) -> dict[Path, str]:
        """A master is a set of files like any other."""
        return {}


def _save(found: Findings, weights: Weights, saver: CheckpointSaver, files: Files) -> None:
    """Put a set of files in the store. Raises NotFoundError if the source does not offer them."""
    set_id = digest(dict(files))
    for name in saver.drop_damaged(set_id):
        found.note(Basis.ODDITY, f"the stored {name} of {set_id[:12]} was damaged, and is fetched again")
    try:
        saver.save(weights.find(files))
        weights.site.store.put_bundle(files)
    except HashMismatchError as error:
        found.note(basis_of_wrong_bytes(in_users_copy=error.is_copy), str(error))
    except NotFoundError:
        raise
    except ReplayError as error:
        found.note(Basis.UNREAD, str(error))


@check("archive.adapters")
def _save_adapters(found: Findings, weights: Weights, saver: CheckpointSaver) -> str:
    """Every adapter that the site links to, or that a mirror holds, is saved."""
    linked = {}
    for each in linked_sets(weights.publisher)["adapter"]:
        if listed := files_of(each):
            linked[digest(listed)] = listed
        else:
            found.note(Basis.UNREAD, f"{each.where()} does not list the files that its id names")
    in_chain = [adapter for step in weights.chain.steps for adapter in step.hint("loras", [])]
    offered: dict[str, Files] = dict(linked)
    chained = [adapter["files"] for adapter in in_chain if adapter.get("files")]
    offered |= {digest(each): each for each in chained if weights.has_no_links or weights.has_links_to(each)}
    if weights.has_no_links:
        offered |= dict(_unlisted_adapters(weights))
    for set_id, files in offered.items():
        try:
            _save(found, weights, saver, files)
        except NotFoundError as error:
            if set_id in linked:
                found.note(Basis.UNREAD, f"adapter {set_id[:12]} is linked, but cannot be had: {error}")
    if not in_chain and not offered:
        raise nothing_to_check("no adapter has been folded yet")
    held = sum(weights.site.store.has_bundle(str(adapter.get("lora_hash"))) for adapter in in_chain)
    return f"{held:,} of the {count(len(in_chain), 'adapter')} in the head are in the store; the site links to no other"


def _unlisted_adapters(weights: Weights) -> Iterator[tuple[str, Files]]:
    """A mirror may hold a winner's adapter that has since been reverted."""
    for record in filter(None, map(weights.publisher.side_round, weights.publisher.listed_rounds)):
        winner = record.known_winner
        lora_hash = winner.row.hint("lora_hash") if winner else None
        if lora_hash and (files := weights.listed_files(lora_hash)):
            yield lora_hash, files


@check("archive.weights")
def _save_head(found: Findings, weights: Weights, saver: CheckpointSaver) -> str:
    """The store can rebuild the present head, from one checkpoint and the adapters since."""
    chain = weights.chain
    try:
        version_id = present_head(chain)
    except (NotFoundError, InputError) as error:
        raise CannotRunError(str(error)) from None
    # A mirror's earlier checkpoints are all that can rebuild its earlier heads.
    for checkpoint in reversed(chain.checkpoints()) if weights.has_no_links else ():
        with suppress(NotFoundError, CannotRunError):
            _save_checkpoint(found, weights, saver, checkpoint["version_id"])
    route = weights.route(version_id, prefers_store=True)
    try:
        _save_checkpoint(found, weights, saver, route.start.id)
        _save_side_files(weights, route)
    except ReplayError as error:
        raise CannotRunError(str(error)) from None
    if not all(adapter.is_stored for adapter in route.adapters):
        raise CannotRunError(f"an adapter on the way to {route.head.name} is not in the store")
    adapters = count(len(route.adapters), "adapter")
    return f"{route.head.name} can be rebuilt from the stored {route.start.name} and {adapters}"


def _save_side_files(weights: Weights, route: Route) -> None:
    """A later fold may bring in small files that the stored checkpoint lacks. They are then kept as a set."""
    store, files = weights.site.store, side_files(route.head.files)
    if files == side_files(route.start.files) and store.has_bundle(digest(dict(route.start.files))):
        return
    for name in files:
        store.put(weights.side_file(route.head, name))
    store.put_bundle(files)


def _save_checkpoint(found: Findings, weights: Weights, saver: CheckpointSaver, version_id: str) -> None:
    """The master is what a fold needs. The head beside it is kept while it is on offer."""
    head = weights.head(version_id)
    _save(found, weights, saver, head.master_files)
    with suppress(NotFoundError):
        _save(found, weights, saver, head.files)


@check("archive.params", advice=True)
def _check_params(found: Findings, publisher: RoundsPublisher) -> str:
    """Whether each of the last rounds' params were saved in time."""
    rows = publisher.history.values()
    unknown = [row.id for row in rows if not publisher.known_params(row)]
    if not rows:
        raise nothing_to_check("no round has closed yet")
    kept = sum(link.startswith(links.PARAMS_FOLDER) for link in publisher.site.archived_links())
    lost = f"; those of {join_truncated(unknown, 3)} were gone before the archive began" if unknown else ""
    return f"{count(kept, 'params object')} in the store{lost}"
