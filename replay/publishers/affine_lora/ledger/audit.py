"""The whole history of rounds, held against itself."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from replay.document import Document
from replay.errors import NotFoundError
from replay.findings import Attempt, Findings, check
from replay.progress import Progress
from replay.publishers.affine_lora import ids, lineage, manifests
from replay.publishers.affine_lora.chain import Chain
from replay.publishers.affine_lora.gate.audit import check_listing
from replay.publishers.affine_lora.gate.confirmation import judge_retest
from replay.publishers.affine_lora.gate.decision import lost_samples
from replay.publishers.affine_lora.gate.story import Miner
from replay.publishers.affine_lora.ledger import pay
from replay.publishers.affine_lora.ledger.reign import Reign
from replay.publishers.affine_lora.ledger.standing import standing_of
from replay.publishers.affine_lora.params import params_hash
from replay.publishers.affine_lora.publisher import CHAIN, KEPT_ROUNDS, RoundsPublisher, UnknownParamsError, embedded
from replay.publishers.affine_lora.record import Round
from replay.report import Report
from replay.trust import Basis, Check, nothing_to_check, over_many, resting_on
from replay.wording import brief, count, join_truncated

NOT_CHECKED = (
    "each round's draw, scores and winner, and the weights: use `replay round FIRST..LAST --depth weights`",
    "whose hotkeys still hold their UIDs, and what the chain paid: none of it is in these files",
)


def audit_ledger(publisher: RoundsPublisher, miner: Miner, progress: Progress) -> Report:
    numbers = publisher.rounds
    records: list[Round] = []
    progress.start("Reading rounds", len(numbers))
    for number in numbers:
        records += filter(None, [publisher.side_round(number)])
        progress.advance(1)
    if not numbers:
        absence = f"{publisher.site.origin}: no round has closed; check --source"
        raise NotFoundError(next(iter(publisher.unreadable.values()), absence))

    chain = Chain(publisher)
    reign = Attempt(partial(Reign, publisher))
    retests, unjudged = _retests(chain, records)
    lineages = {}
    for record in records:
        lineages[record.id], *_ = resting_on(lineage.piles_up(chain, record), [lineage.check_lineage(chain, record)])
    checks = (
        _check_manifest(chain),
        _check_chain(chain),
        _check_rounds(publisher, records),
        over_many("ledger.lineage", lineages, "{} start and end where the chain says"),
        over_many(
            "ledger.history", {each.id: check_listing(publisher, each) for each in records}, "the manifest repeats {}"
        ),
        over_many("ledger.confirmations", retests, "the retests in {} follow from their outcomes and bars"),
        pay.check_kings(reign),
        pay.check_pay(reign),
        pay.check_listed_confirmations(reign),
    )
    not_checked = list(NOT_CHECKED)
    if unjudged:
        not_checked.append(f"the retests' bars in {join_truncated(unjudged, 5)}, whose params nobody saved")
    timeline = [_timeline_row(chain, reign.or_none(), record) for record in records]
    span = f"{ids.round_id(numbers[0])} to {ids.round_id(numbers[-1])}"
    report = Report(
        subject="ledger",
        scope=f"the publisher's own records of rounds {span}, held against each other",
        checks=checks,
        summary=(*_entries_of(miner, publisher), *_summary(chain, timeline, reign.or_none())),
        not_checked=tuple(not_checked),
        sections={
            "round_timeline": timeline,
            "pay": _pay_section(reign.or_none()),
            "standing": standing_of(records, reign),
        },
    )
    return publisher.with_source(report)


def _retests(chain: Chain, records: Sequence[Round]) -> tuple[dict[str, Check], list[str]]:
    """Unknown bars stand in the way only of a retest that made one of today's kings."""
    publisher = chain.publisher
    kings = {row.get("round_id") for row in publisher.manifest.hint("kings", [])} if publisher.manifest else set()
    retests, unjudged = {}, []
    for record in records:
        params = Attempt(partial(publisher.params_of, record))
        result = judge_retest(record, params, chain)
        lacks_only_bars = isinstance(params.error, UnknownParamsError) and result.detail == str(params.error)
        if lacks_only_bars and record.hint("confirmation.pending_round_id") not in kings:
            unjudged.append(record.id)
        else:
            known = params.or_none()
            assumption = (known.unknown_rules or lost_samples(record, known)) if known else None
            retests[record.id], *_ = resting_on(assumption, [result])
    return retests, unjudged


@check("ledger.rounds", advice=True)
def _check_rounds(found: Findings, publisher: RoundsPublisher, records: Sequence[Round]) -> str:
    """None is missing among those that the site keeps. The newest may not have been copied to the site yet."""
    held = {record.number for record in records}
    if not held:
        raise publisher.lacks("/public/rounds/", "check that --source is the top of the site")
    oldest_due = max(min(publisher.rounds), max(publisher.rounds) - KEPT_ROUNDS + 1)
    if gaps := [ids.round_id(number) for number in range(oldest_due, max(held)) if number not in held]:
        found.note(Basis.UNREAD, f"no file can be had of {join_truncated(gaps, 5)}")
    if late := [ids.round_id(number) for number in publisher.rounds if number > max(held)]:
        found.note(Basis.ODDITY, f"{join_truncated(late, 5)} is listed, but its file is not there yet")
    return f"{count(len(held), 'round')}, with none missing among the newest {KEPT_ROUNDS}"


@check("ledger.manifest")
def _check_manifest(found: Findings, chain: Chain) -> str:
    """The manifest's digests are its own, and its head is the one that the rounds lead to."""
    publisher = chain.publisher
    manifest = publisher.manifest
    if manifest is None:
        raise publisher.lacks("/mining.json", "only the manifest names the present head")
    found.optional(manifest, "snapshot_digest", ids.digest(ids.without(manifest.data, "snapshot_digest", "contract")))
    with found.allow_missing():
        found.field(manifest, "params_hash", params_hash(manifest["params"]))
    manifest.require("head")
    head = embedded(Document, "lora-head", manifest.part("head"))
    version_id = head["head.version_id"]
    own = Findings()
    manifests.check_manifest(own, head, version_id)
    found.note(Basis.SUMMARY, *own.texts(Basis.RECORD, Basis.UNEXPLAINED))
    found.note(Basis.UNREAD, *own.texts(Basis.UNREAD))
    last = publisher.side_round(max(publisher.history, default=0))
    if last is None:
        raise nothing_to_check("the newest round's file is not at hand")
    ended_on = last.get("new_head_version_id") or last["head_version_id"]
    if version_id not in (ended_on, *lineage.reverted_to(chain, ended_on)):
        text = f"the manifest's head is {version_id[:12]}, but {last.id} ended on {ended_on[:12]}"
        is_known = chain.ids_of(version_id) is not None or chain.file is None or own.all
        is_moving = (
            manifest.hint("phase") == "APPLY" or not head["head.folded"] or "new_head_version_id" not in last.data
        )
        found.note(Basis.UNEXPLAINED if is_known or is_moving else Basis.OUTCOME, text)
    return f"its head, {version_id[:12]}, is where {last.id} and any revert lead"


@check("ledger.chain")
def _check_chain(found: Findings, chain: Chain) -> str:
    """Each step starts at the one before, and takes in only a winner that had the right to enter."""
    if chain.file is None:
        raise chain.publisher.lacks(CHAIN, "a publisher that uploads every head has none", excused=True)
    head = chain.file["genesis.version_id"]
    if genesis := chain.manifest(head):
        manifests.check_manifest(found, genesis, head)
        for key in ("base_hash", "base_fp32_master_digest"):
            with found.allow_missing():
                found.optional(chain.file, f"genesis.{key}", genesis[f"head.{key}"])
    entered: Counter[str] = Counter()
    for step in chain.steps:
        with found.allow_missing():
            if head and step["from_version_id"] != head:
                # The step before it may only have been left out of the list.
                is_gap = any(each["version_id"] == head for each in chain.steps_back_from(step["from_version_id"]))
                is_gap = is_gap or step["from_version_id"] not in chain.listed_heads
                found.field(step, "from_version_id", head, basis=Basis.UNEXPLAINED if is_gap else Basis.OUTCOME)
            manifests.check_step(found, chain, step)
            entered.update(adapter["round_id"] for adapter in step.each("loras"))
        head = step.hint("version_id")
    found.note(
        Basis.OUTCOME, *(f"{CHAIN} folds in {each} {times} times" for each, times in entered.items() if times > 1)
    )
    if head and not chain.file.has("stacked"):
        found.field(chain.file, "head_version_id", head, basis=Basis.UNEXPLAINED)
    _check_made_by_rounds(found, chain)
    for revert in chain.reverts:
        with found.allow_missing():
            _check_revert(found, chain, revert)
    return (
        f"{count(len(chain.steps), 'fold')} lead from genesis to the head, with {count(len(chain.reverts), 'revert')}"
    )


def _check_made_by_rounds(found: Findings, chain: Chain) -> None:
    """A fold is made in the round that its adapter won, or in the next."""
    for step in chain.steps:
        with found.allow_missing():
            number = ids.parse_round(step.each("loras")[-1]["round_id"] if step["loras"] else step["round_id"])
            records = [chain.publisher.side_round(each) for each in (number, number + 1)]
            made = [each for record in records if record for each in lineage.folds_in(chain, record) or ()]
            if all(records) and step not in made:
                found.note(Basis.UNEXPLAINED, f"{step.where()} is a fold that neither its round nor the next names")


def _check_revert(found: Findings, chain: Chain, revert: Document) -> None:
    """It goes back to a folded head of the run, and the heads that it names leave the chain."""
    target = revert["to_version_id"]
    if target not in chain.listed_heads and not chain.is_reverted(target):
        found.note(Basis.UNEXPLAINED, f"{revert.where('to_version_id')} is no head of the chain")
    if kept := chain.listed_heads.intersection(revert["reverted_version_ids"]):
        found.note(Basis.UNEXPLAINED, f"{revert.where()} names {min(kept)[:12]}, which is still in the chain")


def _timeline_row(chain: Chain, reign: Reign | None, record: Round) -> dict[str, Any]:
    winner = record.known_winner
    paid_rounds = {row.get("round_id") for row in reign.manifest.hint("paid_kings", [])} if reign else set()
    standing = None
    if winner and reign and record.number in reign.rounds and record.hint("outcome") == "applied":
        standing = Attempt(lambda: reign.standing(record.number).word).or_none()
    return {
        "round": record.id,
        "outcome": record.hint("outcome"),
        "uid": record.hint("winner_uid"),
        "z": winner.row.hint("z") if winner else None,
        "retest": standing,
        "paid": record.id in paid_rounds if winner and reign else None,
        "in_head": bool(chain.steps_with(record.id)) if winner and chain.file else None,
        "head": record.hint("head_version_id"),
        "new_head": record.hint("new_head_version_id"),
    }


def _pay_section(reign: Reign | None) -> dict[str, list[dict[str, Any]]] | None:
    if reign is None:
        return None
    return {
        path: [{key: row.get(key) for key in ("uid", "round_id")} for row in reign.manifest.hint(path, [])]
        for path in ("kings", "paid_kings")
    }


def _entries_of(miner: Miner, publisher: RoundsPublisher) -> list[str]:
    """Where one miner took part, as published."""
    if not miner.is_named:
        return []
    results = [
        f"{record.id} ({brief(entry.row.hint('status', 'not run'), 20)})"
        for record in filter(None, map(publisher.any_record, reversed(publisher.rounds)))
        for entry in record.known_entries
        if miner.made(entry)
    ]
    return [f"{miner} entered {join_truncated(results, 20) or 'none of the rounds at hand'}."]


def _summary(chain: Chain, timeline: Sequence[dict[str, Any]], reign: Reign | None) -> Iterable[str]:
    outcomes = Counter(row["outcome"] for row in timeline)
    others = len(timeline) - outcomes["applied"] - outcomes["null"]
    tally = f"{outcomes['applied']:,} with a winner, {outcomes['null']:,} null and {others:,} undecided or abandoned"
    yield f"{count(len(timeline), 'round')}: {tally}."
    for revert in Attempt(lambda: chain.reverts).or_none() or ():
        heads = [revert.hint(key, "?")[:12] for key in ("from_version_id", "to_version_id")]
        reason = brief(revert.hint("reason", "no reason is given"))
        yield f"The operator reverted the head from {heads[0]} to {heads[1]}: {reason}."
    paid = reign.manifest.hint("paid_kings", []) if reign else []
    if paid:
        yield f"The manifest pays {_uids(paid)}."
    kings = reign.manifest.hint("kings", []) if reign else []
    if paid and (dropped := kings[len(paid) :]):
        yield f"It still lists {_uids(dropped)} among the kings, unpaid."
    for row in timeline:
        if row["paid"] and row["in_head"] is False:
            yield f"UID {row['uid']} is paid for {row['round']}, though its adapter is not in the head."
    if unpaid := [row["round"] for row in timeline if row["retest"] == "unconfirmed" and row["in_head"]]:
        yield f"The head keeps the adapters of winners that failed their retests: {join_truncated(unpaid, 5)}."


def _uids(rows: Sequence[dict[str, Any]]) -> str:
    return f"{'UID' if len(rows) == 1 else 'UIDs'} {join_truncated((row.get('uid') for row in rows), 10)}"
