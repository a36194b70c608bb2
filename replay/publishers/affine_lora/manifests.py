"""Heads' manifests and the chain's steps, held against their ids, each other and the winner whom they take in."""

from collections.abc import Mapping
from typing import Any

from replay.checkpoints.selection import WEIGHTS_SUFFIXES
from replay.document import Document
from replay.errors import MissingFieldError
from replay.findings import Findings, contrast
from replay.hashing import sha256
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.chain import ADAPTER_FILES, Chain
from replay.publishers.affine_lora.publisher import head_link
from replay.publishers.affine_lora.record import Round
from replay.trust import Basis
from replay.wording import brief

SEARCH_SECONDS = 10_000
"""How long before its fold a head may have been stacked, for finding a time that no file gives."""
_HEAD_KEYS = frozenset(
    (
        "version_id",
        "parent_version_id",
        "base_hash",
        "base_fp32_master_digest",
        "loras",
        "folded",
        "round_id",
        "applied_at",
    )
)
_ADAPTER_KEYS = ("lora_hash", "round_id", "miner_hotkey", "miner_uid", "batch_sha256", "recipe_id", "rank")
_SET_IDS = {"base_hash": "base_files", "base_fp32_master_digest": "master_files"}


def _require_whole(manifest: Document) -> None:
    """A head that has lost a field cannot have its id, so that is no evidence against it."""
    places = [(manifest, f"head.{key}") for key in sorted(_HEAD_KEYS - {"parent_version_id"})]
    if manifest["head.round_id"] != "genesis":
        places.append((manifest, "head.parent_version_id"))
    places += [(adapter, key) for adapter in manifest.each("head.loras") for key in _ADAPTER_KEYS]
    for holder, path in places:
        if holder[path] == "":
            raise MissingFieldError(f"{holder.where(path)} is blank")
    if not manifest["head.folded"] and not manifest["head.loras"]:
        raise MissingFieldError(f"{manifest.where('head.loras')} is empty, though the head is not folded")


def _check_listing(found: Findings, holder: Document, path: str, digest: str, *, is_whole: bool) -> bool:
    """Whether a list of files has its digest. One that may have lost a name never accuses."""
    ours = ids.digest(holder[path])
    if ours != digest:
        text = contrast(f"the digest of {holder.where(path)}", digest, ours)
        found.note(Basis.RECORD if is_whole else Basis.UNEXPLAINED, text)
    return ours == digest


def check_manifest(found: Findings, manifest: Document, version_id: str) -> None:
    """A head's manifest is the one that its id names, and lists the files that its two digests name."""
    with found.allow_missing():
        _require_whole(manifest)
        head = manifest["head"]
        found.equal(f"the id of {manifest.where('head')}", version_id, ids.digest(ids.without(head, "version_id")))
        found.field(manifest, "head.version_id", version_id)
    for key, listing in _SET_IDS.items():
        with found.allow_missing():
            _check_listing(found, manifest, listing, manifest[f"head.{key}"], is_whole=False)


def check_step(found: Findings, chain: Chain, step: Document) -> None:
    """A step agrees with the manifests of the heads that it makes, and its side files are its parent's."""
    for adapter in step.each("loras"):
        if adapter.has("files"):
            with found.allow_missing():
                is_whole = adapter["files"].keys() >= set(ADAPTER_FILES)
                _check_listing(found, adapter, "files", adapter["lora_hash"], is_whole=is_whole)
    child = chain.manifest(step["version_id"])
    if child is None:
        return
    check_manifest(found, child, step["version_id"])
    with found.allow_missing():
        found.field(step, "stacked_version_id", child["head.parent_version_id"])
        for key in _SET_IDS:
            found.optional(step, key, child[f"head.{key}"])
        found.optional(step, "round_id", child["head.round_id"], basis=Basis.SUMMARY)
    if parent := chain.manifest(step["from_version_id"]):
        for key in _SET_IDS:
            with found.allow_missing():
                _check_inherited(found, parent, child, key)


def _check_inherited(found: Findings, parent: Document, child: Document, key: str) -> None:
    """A fold keeps every file's name, so a parent's list shows whether its child's is whole."""
    listing = _SET_IDS[key]
    inherited = parent[listing]
    if ids.digest(inherited) != parent[f"head.{key}"]:
        return
    is_whole = child[listing].keys() >= inherited.keys()
    if _check_listing(found, child, listing, child[f"head.{key}"], is_whole=is_whole) and listing == "base_files":
        _check_side_files(found, inherited, child)


def _check_side_files(found: Findings, inherited: Mapping[str, str], child: Document) -> None:
    files = child["base_files"]
    for name in sorted(inherited.keys() | files.keys()):
        where = f"{child.where('base_files')}: {brief(name)}"
        is_weights = name.endswith(WEIGHTS_SUFFIXES)
        if name not in files:
            found.note(Basis.RECORD if is_weights else Basis.UNEXPLAINED, f"{where} of its parent is left out")
        elif name not in inherited:
            found.note(Basis.RECORD if is_weights else Basis.ODDITY, f"{where} is new, and no fold makes it")
        elif not is_weights and files[name] != inherited[name]:
            found.note(Basis.RECORD, f"{where} is not its parent's, though a fold only copies it")


def check_winners_adapter(found: Findings, chain: Chain, step: Document, won: Round) -> None:
    """The adapter that a step takes in for a round is that round's winner's, from the winner's batch."""
    winner = won.winner
    adapters = [adapter for adapter in step.each("loras") if adapter["round_id"] == won.id]
    if winner is None:
        found.note(Basis.OUTCOME, f"{step.where()} folds in an adapter of {won.id}, which had no winner")
        return
    if len(adapters) > 1:
        found.note(Basis.OUTCOME, f"{step.where('loras')} has {len(adapters)} adapters of {won.id}")
    for key, stated in (("lora_hash", "lora_hash"), ("miner_uid", "uid")):
        with found.allow_missing():
            found.field(adapters[0], key, winner.row[stated], basis=Basis.OUTCOME)
    expected = {
        "lora_hash": winner.row["lora_hash"],
        "round_id": won.id,
        "miner_uid": winner.row["uid"],
        "miner_hotkey": winner.row["hotkey"],
        "batch_sha256": winner.row["batch_sha256"],
        "recipe_id": won["recipe_id"],
    }
    if not expected["miner_hotkey"]:
        raise MissingFieldError(f"{winner.row.where('hotkey')} is blank")
    stacked = chain.manifest(step["stacked_version_id"])
    if stacked:
        rank = {"rank": adapters[0]["rank"]} if adapters[0].hint("rank") else {}
        _check_stacked_manifest(found, chain, step, stacked, expected | rank)
    elif len(step["loras"]) == 1:
        _rebuild_stacked_id(found, chain, step, expected | {"rank": adapters[0]["rank"]})


def _check_stacked_manifest(
    found: Findings, chain: Chain, step: Document, stacked: Document, expected: dict[str, Any]
) -> None:
    check_manifest(found, stacked, step["stacked_version_id"])
    _require_whole(stacked)
    adapters = stacked.each("head.loras")
    listed = [adapter["lora_hash"] for adapter in step.each("loras")]
    found.equal(f"the adapters of {stacked.name}", listed, [adapter["lora_hash"] for adapter in adapters])
    for adapter in adapters:
        if adapter["round_id"] == expected["round_id"]:
            for key, value in expected.items():
                found.field(adapter, key, value)
    if len(adapters) == 1:
        found.field(stacked, "head.parent_version_id", step["from_version_id"])
    if parent := chain.ids_of(step["from_version_id"]):
        for key in _SET_IDS:
            found.field(stacked, f"head.{key}", parent[key])


def _rebuild_stacked_id(found: Findings, chain: Chain, step: Document, adapter: dict[str, Any]) -> None:
    """The id commits to the winner's hotkey, batch and recipe, so rebuilding it proves them."""
    wanted = step["stacked_version_id"]
    parent = chain.ids_of(step["from_version_id"])
    if parent is None:
        raise MissingFieldError(f"{head_link(step['from_version_id'])} is not on the source")
    head = {key: parent[key] for key in _SET_IDS}
    head |= {"parent_version_id": step["from_version_id"], "folded": False, "round_id": adapter["round_id"]}
    # applied_at sorts first, so the rest of the text is written once for the whole search.
    rest = ids.canonical(head | {"loras": [adapter]})[1:]
    stated = _stated_times(chain, wanted)
    child = chain.manifest(step["version_id"])
    folded_at = int(child["head.applied_at"]) if child else None
    searched = range(folded_at, folded_at - SEARCH_SECONDS, -1) if folded_at is not None else ()
    if any(sha256(b'{"applied_at":%b,%b' % (ids.canonical(time), rest)) == wanted for time in stated):
        return
    if any(sha256(b'{"applied_at":%d,%b' % (time, rest)) == wanted for time in searched):
        return
    text = f"{step.where('stacked_version_id')} is not the id of its parent with the winner's adapter, batch and hotkey"
    has_known_shape = child is not None and child["head"].keys() <= _HEAD_KEYS
    if stated and has_known_shape:
        found.note(Basis.RECORD, text)
    else:
        found.note(Basis.INFERENCE, f"{text}, at any time that we tried")


def _stated_times(chain: Chain, version_id: str) -> list[float]:
    manifest = chain.publisher.manifest
    if manifest is None:
        return []
    lists = {"heads": "version_id", "kings": "head_version_id"}
    rows = [row for path, key in lists.items() for row in manifest.hint(path, []) if row.get(key) == version_id]
    return [row["applied_at"] for row in rows if row.get("applied_at") is not None]
