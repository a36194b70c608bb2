"""A round's place among the heads: where it started, what it changed, and whose adapter went in."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from replay.checkpoints.selection import WEIGHTS_SUFFIXES
from replay.document import Document
from replay.errors import MissingFieldError
from replay.findings import Findings, check
from replay.hashing import sha256
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.chain import Chain
from replay.publishers.affine_lora.publisher import CHAIN, head_link
from replay.publishers.affine_lora.record import Round
from replay.trust import Basis, CannotRunError
from replay.wording import brief, count

MAX_FOLDS_IN_A_ROUND = 2
"""The last winner's deferred merge, and this round's own."""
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
_SET_IDS = {"base_hash": "base_files", "base_fp32_master_digest": "master_files"}


def check_manifest(found: Findings, manifest: Document, version_id: str) -> None:
    """A head's manifest is the one that its id names, and lists the files that its two digests name."""
    with found.allow_missing():
        for key in _HEAD_KEYS - {"parent_version_id"}:
            manifest.require(f"head.{key}")
        if manifest["head.round_id"] != "genesis":
            manifest.require("head.parent_version_id")
        head = manifest["head"]
        found.equal(f"the id of {manifest.where('head')}", version_id, ids.digest(ids.without(head, "version_id")))
        found.field(manifest, "head.version_id", version_id)
    for key, listing in _SET_IDS.items():
        with found.allow_missing():
            found.equal(
                f"the digest of {manifest.where(listing)}", manifest[f"head.{key}"], ids.digest(manifest[listing])
            )


def check_step(found: Findings, chain: Chain, step: Document) -> None:
    """A step agrees with the manifests of the heads that it makes, and its side files are its parent's."""
    for adapter in step.each("loras"):
        if adapter.has("files"):
            with found.allow_missing():
                found.equal(
                    f"the digest of {adapter.where('files')}", adapter["lora_hash"], ids.digest(adapter["files"])
                )
    child = chain.manifest(step["version_id"])
    if child is None:
        return
    check_manifest(found, child, step["version_id"])
    with found.allow_missing():
        found.field(step, "stacked_version_id", child["head.parent_version_id"])
        for key in _SET_IDS:
            found.optional(step, key, child[f"head.{key}"])
    if parent := chain.manifest(step["from_version_id"]):
        with found.allow_missing():
            if ids.digest(parent["base_files"]) == parent["head.base_hash"]:
                _check_side_files(found, parent["base_files"], child)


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
    for key in ("lora_hash", "miner_uid"):
        found.field(adapters[0], key, expected[key], basis=Basis.OUTCOME)
    stacked = chain.manifest(step["stacked_version_id"])
    if stacked:
        _check_stacked_manifest(found, chain, step, stacked, expected)
    elif len(step["loras"]) == 1:
        _rebuild_stacked_id(found, chain, step, expected | {"rank": adapters[0]["rank"]})


def _check_stacked_manifest(
    found: Findings, chain: Chain, step: Document, stacked: Document, expected: dict[str, Any]
) -> None:
    check_manifest(found, stacked, step["stacked_version_id"])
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


def folds_in(chain: Chain, record: Round) -> list[Document] | None:
    """The steps from a round's head to its new head, oldest first. None if no known steps join the two."""
    new_head = record.get("new_head_version_id")
    if new_head in (None, record["head_version_id"]):
        return []
    steps = []
    for step in islice(chain.steps_back_from(new_head), MAX_FOLDS_IN_A_ROUND):
        steps.append(step)
        if step["from_version_id"] == record["head_version_id"]:
            return steps[::-1]
    return None


def reverted_to(chain: Chain, version_id: str) -> Iterator[str]:
    """Each head that the operator went back to from this one, in turn."""
    for revert in chain.reverts:
        if revert["from_version_id"] == version_id:
            version_id = revert["to_version_id"]
            yield version_id


def check_start(found: Findings, chain: Chain, record: Round) -> bool:
    """A round starts where the one before ended, or where a revert went. False if the one before is not to be had."""
    head = record["head_version_id"]
    if record.number == 1:
        manifest = chain.manifest(head)
        if manifest and manifest["head.round_id"] != "genesis":
            found.note(Basis.UNEXPLAINED, f"{record.id} starts on {head[:12]}, which is not genesis")
        return manifest is not None
    before = chain.publisher.side_round(record.number - 1)
    if before is None:
        return False
    if "new_head_version_id" not in before.data:
        raise MissingFieldError(f"{before.where('new_head_version_id')} is missing")
    ended_on = before.get("new_head_version_id") or before["head_version_id"]
    if head == ended_on or head in reverted_to(chain, ended_on):
        return True
    text = f"{record.id} starts on {head[:12]}, but {before.id} ended on {ended_on[:12]}"
    if chain.file is None:
        found.note(Basis.UNEXPLAINED, f"{text}, and without {CHAIN} no revert can be seen")
    elif head == before["head_version_id"] or any(
        step["from_version_id"] == head for step in chain.steps_back_from(ended_on)
    ):
        found.note(Basis.UNEXPLAINED, f"{text}; it is an ancestor, but no revert to it is listed")
    elif before["outcome"] == "applied" and head in (step["version_id"] for step in chain.steps_with(before.id)):
        found.note(Basis.UNEXPLAINED, f"{text}; it is the fold of that round's winner, which its file does not name")
    else:
        found.note(Basis.RECORD, f"{text}, and no revert leads there")
    return True


def check_end(found: Findings, chain: Chain, record: Round) -> None:
    """The head moves only by this round's winner, or by the last one's deferred merge."""
    winner_is_due = record["outcome"] == "applied"
    entitled = {record.id: record} if winner_is_due else {}
    confirmation = record.part("confirmation")
    is_merge_due = False
    if record.has("confirmation") and confirmation["parent_version_id"] == record["head_version_id"]:
        is_merge_due = confirmation["confirmed"]
    if is_merge_due:
        pending = chain.publisher.any_record(ids.parse_round(confirmation["pending_round_id"]))
        if pending is None:
            raise CannotRunError(f"the file of {confirmation['pending_round_id']}, which was merged here, is gone")
        entitled[pending.id] = pending

    steps = folds_in(chain, record)
    if steps is None:
        _check_unlisted_move(found, chain, record, entitled)
        return
    folded = set()
    for step in steps:
        check_step(found, chain, step)
        for round_id in dict.fromkeys(adapter["round_id"] for adapter in step.each("loras")):
            folded.add(round_id)
            if round_id in entitled:
                check_winners_adapter(found, chain, step, entitled[round_id])
            else:
                _note_unentitled(found, record, step, round_id)
    for step in chain.steps_with(record.id):
        if step not in steps:
            check_winners_adapter(found, chain, step, record)
    _check_timing(found, chain, record, folded, is_merge_due=is_merge_due)


def _note_unentitled(found: Findings, record: Round, step: Document, round_id: str) -> None:
    text = f"{step.where()} folds in an adapter of {round_id}, which {record.id} neither crowned nor confirmed"
    lacks_confirmation = round_id == ids.round_id(record.number - 1) and not record.has("confirmation")
    is_unknown_outcome = round_id == record.id and record["outcome"] not in ("null", "no_decision")
    found.note(Basis.UNEXPLAINED if lacks_confirmation or is_unknown_outcome else Basis.RECORD, text)


def _check_timing(found: Findings, chain: Chain, record: Round, folded: set[str], *, is_merge_due: bool) -> None:
    """What should have entered the head did, and no sooner than the params allow."""
    if is_merge_due and record["confirmation.pending_round_id"] not in folded:
        found.note(Basis.UNEXPLAINED, f"{record.id} confirms a deferred winner, but its new head does not hold it")
    params = chain.publisher.known_params(record)
    if params is None or record["outcome"] != "applied":
        return
    if params["merge_after_confirm"] and record.id in folded:
        found.note(Basis.RECORD, f"the winner of {record.id} entered the head at once, under merge_after_confirm")
    if not params["merge_after_confirm"] and record.id not in folded:
        found.note(Basis.UNEXPLAINED, f"{record.id} is applied, but no new head holds its winner")


def _check_unlisted_move(found: Findings, chain: Chain, record: Round, entitled: Mapping[str, Round]) -> None:
    """A new head that no step leads to: one that was reverted since, or the target of a revert within the round."""
    new_head = record["new_head_version_id"]
    starts = [record["head_version_id"], *reverted_to(chain, record["head_version_id"])]
    if new_head in starts:
        return
    manifest = chain.manifest(new_head)
    step = chain.step_making(new_head)
    if step and step["from_version_id"] in starts:
        found.note(Basis.INFERENCE, f"{record.id} both reverts the head and folds into it, which we have not seen")
    elif step:
        began = f"starts from {step['from_version_id'][:12]}, not from this round's head"
        found.note(Basis.RECORD, f"the fold that made {record.id}'s new head, {new_head[:12]}, {began}")
    elif manifest is None:
        raise chain.publisher.lacks(head_link(new_head), f"nothing shows where {record.id}'s new head came from")
    else:
        check_manifest(found, manifest, new_head)
        if manifest["head.round_id"] not in entitled:
            text = f"{manifest.where('head.round_id')} is {brief(manifest['head.round_id'])}"
            found.note(Basis.UNEXPLAINED, f"{text}, whose winner {record.id} neither crowned nor confirmed")
        elif chain.is_reverted(new_head):
            found.note(Basis.ODDITY, f"{new_head[:12]} was reverted, so no file shows which adapter it held")
        else:
            found.note(Basis.UNREAD, f"no step of {CHAIN}, and no manifest, shows what {new_head[:12]} was folded from")


def piles_up(chain: Chain, record: Round) -> str | None:
    """Why our rules of lineage may not hold: we know them only where every adapter is folded at once."""
    params = chain.publisher.known_params(record)
    if params:
        may_pile_up = params.hint("fold_every_k", 1) > 1
    else:
        may_pile_up = any(len(step.hint("loras", [])) > 1 for step in chain.steps)
    if may_pile_up:
        return "adapters pile up before a fold under these params, and we know that lineage only in outline"
    return None


@check("head.lineage")
def check_lineage(found: Findings, chain: Chain, record: Round) -> str:
    """Of one round."""
    head = record["head_version_id"]
    manifest = chain.manifest(head)
    if manifest:
        check_manifest(found, manifest, head)
    follows = False
    with found.allow_missing():
        follows = check_start(found, chain, record)
    check_end(found, chain, record)
    if manifest is None and not follows:
        raise chain.publisher.lacks(head_link(head), "nothing shows where this round's head came from")
    start = "follows from the round before" if follows and record.number > 1 else "has its manifest's id"
    steps = folds_in(chain, record)
    if steps == []:
        return f"its head, {head[:12]}, {start}, and did not move"
    moved = f"by {count(len(steps), 'winner')}" if steps else "as listed"
    return f"its head, {head[:12]}, {start}, and moved to {record['new_head_version_id'][:12]} {moved}"
