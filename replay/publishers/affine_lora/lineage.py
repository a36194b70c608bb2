"""A round's place among the heads: where it started, what it changed, and whose adapter went in."""

from collections.abc import Iterator, Mapping
from itertools import islice

from replay.document import Document
from replay.errors import MissingFieldError
from replay.findings import Findings, check
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.chain import Chain
from replay.publishers.affine_lora.manifests import check_manifest, check_step, check_winners_adapter
from replay.publishers.affine_lora.publisher import CHAIN, head_link
from replay.publishers.affine_lora.record import Round
from replay.trust import Basis, CannotRunError
from replay.wording import brief, count

MAX_FOLDS_IN_A_ROUND = 2
"""The last winner's deferred merge, and this round's own."""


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
    winner_is_due = record.hint("outcome") == "applied"
    entitled = {record.id: record} if winner_is_due else {}
    confirmation = record.part("confirmation")
    is_merge_due = False
    if record.has("confirmation") and confirmation["parent_version_id"] == record["head_version_id"]:
        is_merge_due = confirmation["confirmed"]
    if is_merge_due:
        pending = chain.publisher.any_record(ids.parse_round(confirmation["pending_round_id"]))
        if pending is None:
            raise CannotRunError(
                f"the file of {confirmation['pending_round_id']}, which was merged here, is gone", absent=True
            )
        entitled[pending.id] = pending

    steps = folds_in(chain, record)
    if steps is None:
        _check_unlisted_move(found, chain, record, entitled)
        return
    folded = set()
    for step in steps:
        with found.allow_missing():
            check_step(found, chain, step)
        for round_id in dict.fromkeys(adapter["round_id"] for adapter in step.each("loras")):
            folded.add(round_id)
            if round_id in entitled:
                with found.allow_missing():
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
    if params is None or record.outcome != "applied":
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
