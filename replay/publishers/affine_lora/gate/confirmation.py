"""The retest by which each round settles the last one's winner."""

from replay.document import Document
from replay.errors import MissingFieldError
from replay.findings import Attempt, Findings, check, differs
from replay.publishers.affine_lora import ids, lineage
from replay.publishers.affine_lora.chain import Chain
from replay.publishers.affine_lora.gate import scoring
from replay.publishers.affine_lora.gate.decision import compare
from replay.publishers.affine_lora.gate.judging import TOLERANCE, as_published
from replay.publishers.affine_lora.gate.scoring import TIE, Estimate
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.publisher import RoundsPublisher
from replay.publishers.affine_lora.record import Outcomes, Round
from replay.trust import Basis, CannotRunError, Check, nothing_to_check, resting_on
from replay.wording import brief, count

UNDECIDED = "no_decision"
VETOED = "failed: "
"""How the reason starts when a winner is left unconfirmed with no test."""


def is_deferred(record: Round) -> bool:
    """Whether the winner under test is still outside the head, so that `parent_outcomes` are the new model's."""
    return record["confirmation.parent_version_id"] == record["head_version_id"]


def retest_outcomes(record: Round) -> tuple[Outcomes, Outcomes]:
    """Those of the model with the winner's adapter, and of the one without."""
    head, other = record.head_outcomes, record.outcomes(record, "parent_outcomes")
    if len(other) == 1 and len(head) > 1 and not _rates_all_samples(record):
        head = head[:1]
    if len(other) < len(head):
        raise MissingFieldError(f"{record.where('parent_outcomes')} has fewer samples than the retest used")
    return (other, head) if is_deferred(record) else (head, other)


def retest(record: Round) -> Estimate:
    new, old = retest_outcomes(record)
    reached = scoring.tasks_run(old)
    return scoring.estimate(
        record.draw.weights, new, old, [each for each in record.draw.gate_positions if each < reached]
    )


def _rates_all_samples(record: Round) -> bool:
    """Whether the retest gives the head the pass rate of all its samples, and not that of the first alone."""
    stated = record.hint("confirmation.old_pass_rate" if is_deferred(record) else "confirmation.new_pass_rate")
    if stated is None:
        return False
    draw, head = record.draw, record.head_outcomes
    first, whole = (scoring.estimate(draw.weights, each, each, draw.gate_positions) for each in (head[:1], head))
    return differs(first.new_rate, stated, TOLERANCE) and not differs(whole.new_rate, stated, TOLERANCE)


def retest_bar(params: Params) -> float | None:
    return params["z_bar"] if params["crown_gate"] == "argmax_symmetric" and params["z_bar"] > 0 else None


def awaits_confirmation(publisher: RoundsPublisher, won: Round) -> bool | None:
    """Whether a round's winner is paid only after a retest. None if its params are unknown."""
    params = publisher.known_params(won)
    return params["confirm_next_round"] if params else None


def judge_retest(record: Round, params: Attempt[Params], chain: Chain) -> Check:
    return resting_on(_unknown_direction(chain, record), [_check_confirmation(record, params, chain)])[0]


@check("gate.confirmation")
def _check_confirmation(found: Findings, record: Round, params: Attempt[Params], chain: Chain) -> str:
    """The retest's figures follow from the outcomes, and its result from the bars."""
    before = chain.publisher.any_record(record.number - 1)
    if not record.has("confirmation"):
        is_due = before and before.outcome == "applied" and awaits_confirmation(chain.publisher, before)
        if record.has("parent_outcomes") or (is_due and params()["confirm_next_round"]):
            raise CannotRunError(f"{record.where('confirmation')} is missing, though a winner was waiting for it")
        raise nothing_to_check("no earlier winner was waiting for a retest in this round")
    stated = record.part("confirmation")
    confirmed = stated["confirmed"]
    with found.allow_missing():
        _check_pay_words(found, record, stated)
    if before:
        with found.allow_missing():
            _check_subject(found, chain, record, before)
    who = f"UID {stated.hint('pending_uid', '?')} of {stated.hint('pending_round_id', 'the round before')}"
    if stated["n_tasks"] == 0:
        _check_untested(found, record, before, params.or_none())
        return f"{who} was left unconfirmed with no test"

    ours = retest(record)
    compare(found, stated, {"delta": ours.delta, "se": ours.se, "z": ours.z, "n_tasks": ours.n}, required=True)
    rates = {"new": ours.new_rate, "old": ours.old_rate}
    compare(
        found, stated, {f"{age}{of}_pass_rate": rates[age] for age in rates for of in ("", "_head")}, required=False
    )
    ours = as_published(ours, stated)
    expected = False
    if ours.delta > TIE:
        bar = retest_bar(params())
        needs_crown_z = bar is not None and ours.z > bar
        expected = scoring.is_confirmed(ours, _crown_z(record, before) if needs_crown_z else 0.0, bar)
    if expected != confirmed:
        text = f"{stated.where('confirmed')} expected {expected}, found {confirmed}: the retest has z = {ours.z:.3f}"
        is_vetoed = not confirmed and stated.hint("reason", "").startswith((VETOED, UNDECIDED))
        found.note(Basis.UNEXPLAINED if is_vetoed else Basis.RECORD, text)
    result = "confirmed" if confirmed else "not confirmed"
    return f"{who} is {result}, at z = {ours.z:.2f} on {count(ours.n, 'fresh task')}"


def _crown_z(record: Round, before: Round | None) -> float:
    if before is None or before.winner is None:
        raise CannotRunError(
            f"the z that won {ids.round_id(record.number - 1)} must clear the bar too, and is not at hand",
            absent=before is None,
        )
    return before.winner.row["z"]


def _check_pay_words(found: Findings, record: Round, stated: Document) -> None:
    confirmed = stated["confirmed"]
    found.optional(stated, "paid", confirmed)
    if stated.get("payout_status") in ("paid", "unpaid"):
        found.field(stated, "payout_status", "paid" if confirmed else "unpaid")
    if stated.get("merged") and not confirmed:
        found.note(Basis.RECORD, f"{stated.where('merged')} is true, though the winner is not confirmed")


def _check_untested(found: Findings, record: Round, before: Round | None, params: Params | None) -> None:
    """Leaving a winner untested costs it its pay, so the reason must be borne out."""
    stated = record.part("confirmation")
    reason = stated["reason"]
    if stated["confirmed"]:
        found.note(Basis.UNEXPLAINED, f"{stated.where()} confirms a winner on no task")
    elif reason.startswith(VETOED):
        text = f"the winner was failed without a retest, on the publisher's word: {brief(reason, 90)}"
        objection = _objection_to_veto(record, before, params)
        found.note(Basis.UNEXPLAINED if objection else Basis.ODDITY, f"{text}; but {objection}" if objection else text)
    elif not reason.startswith(UNDECIDED):
        found.note(Basis.UNEXPLAINED, f"{stated.where('reason')} does not say why there was no test")
    elif record.get("parent_outcomes") and not record["stopped_at_limit"]:
        letters = set("".join(record["parent_outcomes"]))
        if "-" not in letters and letters - {"E"}:
            found.note(Basis.UNEXPLAINED, f"{stated.where()} is undecided, though both models ran every task")


def _objection_to_veto(record: Round, before: Round | None, params: Params | None) -> str | None:
    """Such a veto is for a rule that came in after the win: the KL ceiling, or the one against recitation."""
    if before is None:
        return None
    if before.hint("params_hash") == record["params_hash"]:
        return "it won under these same params"
    kl = before.known_winner.figure("kl_tok") if before.known_winner else None
    is_about_kl = "kl" in record["confirmation.reason"].lower()
    if params and is_about_kl and kl is not None and not 0 < params["max_kl_tok"] < kl:
        return f"its KL of {kl:.3g} is over no ceiling"
    return None


def _unknown_direction(chain: Chain, record: Round) -> str | None:
    """Why we may mistake which of a retest's two models is the new one."""
    parent = record.hint("confirmation.parent_version_id")
    reverts = Attempt(lambda: chain.reverts).or_none() or ()
    for revert in reverts:
        is_to_parent = parent and parent == revert.hint("to_version_id") == record.hint("head_version_id")
        if is_to_parent and record.hint("confirmation.new_version_id") in revert.hint("reverted_version_ids", []):
            return "the winner was reverted before its retest, and we do not know how that is recorded"
    return None


def _check_subject(found: Findings, chain: Chain, record: Round, before: Round) -> None:
    """It is the last round's winner that is retested, against the head without it."""
    stated = record.part("confirmation")
    if stated["pending_round_id"] != before.id:
        found.note(Basis.UNEXPLAINED, f"{stated.where('pending_round_id')} is not the round before, {before.id}")
        return
    if before.winner is None:
        found.note(Basis.RECORD, f"{stated.where()} retests a winner of {before.id}, which had none")
        return
    found.field(stated, "pending_uid", before.winner.row["uid"])
    for step in chain.steps_with(before.id):
        if len(step["loras"]) == 1:
            found.field(stated, "new_version_id", step["stacked_version_id"])
            found.field(stated, "parent_version_id", step["from_version_id"])
    if before.is_summary:
        return
    own_folds = [step for step in lineage.folds_in(chain, before) or () if step in chain.steps_with(before.id)]
    if own_folds and own_folds[-1]["version_id"] != record["head_version_id"] and not is_deferred(record):
        found.note(Basis.UNEXPLAINED, f"the head that {record.id} retests is not the one that {before.id} made")
    if not before.get("new_head_version_id") and "new_head_version_id" in before.data and not is_deferred(record):
        text = f"{stated.where('parent_version_id')} is not this round's head, though the winner never entered it"
        found.note(Basis.UNEXPLAINED, text)
