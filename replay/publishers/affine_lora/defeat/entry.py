"""Why an entry did not win its round."""

from typing import Any

from replay.explain.defeat import Defeat, gain_to_aim_for, quoted_reason
from replay.explain.figures import number, rate, whole
from replay.explain.noise import CORRECT, Change, Kind
from replay.explain.shortfalls import Shortfall
from replay.findings import Attempt
from replay.publishers.affine_lora.defeat.answers import Comparison
from replay.publishers.affine_lora.defeat.retest import stated_retest_defeat
from replay.publishers.affine_lora.gate.judging import RECITATION, Judged, Judging
from replay.publishers.affine_lora.gate.scoring import TIE
from replay.publishers.affine_lora.publisher import RoundsPublisher
from replay.publishers.affine_lora.record import Entry, Round
from replay.wording import brief, count

_OF_THE_GAIN = ("gain", "z", "field_z", "rival", "tasks")
"""The rules that an entry misses by not being good enough, or not being shown to be."""
_CAPPED_BY = 1e-6
"""As a share: a step that is smaller than its norm before the cap by more than this was scaled down."""


def entry_defeat(
    publisher: RoundsPublisher, record: Round, judging: Judging | None, judged: Judged, *, has_own_batch: bool
) -> Defeat | None:
    """None for a winner, unless it is known to have lost its prize."""
    entry = judged.entry
    if entry.row.hint("status") == "winner":
        return _winners_defeat(publisher, record, entry)
    defeat = Defeat(f"{entry.name} did not win")
    if Attempt(lambda: record.was_run).or_none() is False and entry.row.hint("status") != "duplicate":
        defeat.margin.append("No model was run in this round, so it says nothing of the batch.")
        return defeat
    if judging and judged.status:
        _add_margin(defeat, judging, judged)
    else:
        defeat.unknown.append("We could not apply this round's rules, so how far it was from them is not known.")
    _add_publishers_word(defeat, record, judged)
    _add_answers(defeat, record, judging, judged)
    defeat.batch = _step_sentences(entry)
    defeat.others = _beside_winners(publisher, record, entry)
    how_to_see = "" if has_own_batch else " Its miner can replay it with `replay round ROUND --batch FILE`."
    defeat.unknown.append(f"A loser's batch is private, and so is what was dropped or cut from it.{how_to_see}")
    return defeat


def _winners_defeat(publisher: RoundsPublisher, record: Round, entry: Entry) -> Defeat | None:
    if record.hint("outcome") == "abandoned":
        text = "It was the best entry, but the round was abandoned before its adapter was installed."
        return Defeat(f"{entry.name} was not crowned", margin=[text, quoted_reason(record.hint("note"))])
    following = publisher.history.get(record.number + 1)
    if following is None or following.hint("confirmation.pending_round_id") != record.id:
        return None
    # Looking for other params could meet an unreadable file, which would then count against the audit.
    params = publisher.known_params(record) if following.hint("params_hash") == record.hint("params_hash") else None
    defeat = stated_retest_defeat(following, params, number(entry.row.hint("z")))
    if defeat and defeat.changes:
        defeat.unknown.append(f"These are the manifest's figures; name {following.id} to have them recomputed in full.")
    return defeat


def _add_margin(defeat: Defeat, judging: Judging, judged: Judged) -> None:
    grounds = [*judged.vetoes, *judged.objections]
    defeat.shortfalls = [ground.shortfall for ground in grounds if ground.shortfall]
    winner = judging.winner
    if winner and winner is not judged and judged.scores and judged.delta <= winner.delta + TIE:
        defeat.shortfalls.append(Shortfall("rival", judged.delta, winner.delta))
    rules = [each.rule for each in defeat.shortfalls]
    was_dropped = judged.entry.row.hint("eliminated_at_look") is not None
    if was_dropped:
        defeat.margin.append("It was dropped early, so these figures are of part of the draw.")
    elif grounds and judged.status == "lost" and not judging.unread and not set(rules) & set(_OF_THE_GAIN):
        defeat.margin.append("Its gain was enough to win.")
    if judged.scores and "gain" in rules and rate(judged.scores.gate.se):
        defeat.to_try.append(gain_to_aim_for(judging.params.crown_bar, judged.scores.gate.se))


def _add_publishers_word(defeat: Defeat, record: Round, judged: Judged) -> None:
    """For a refusal or a veto whose ground only the publisher has seen."""
    row = judged.entry.row
    reason = row.hint("reason", "")
    is_duplicate = row.hint("status") == "duplicate"
    if judged.status in (None, "winner") or any(veto.shortfall is None for veto in judged.vetoes):
        defeat.margin.append(quoted_reason(reason))
    if is_duplicate:
        defeat.margin += _duplicate_of(record, judged.entry)
        defeat.to_try.append("Submit a batch that is unlike earlier entries' and recent kings'.")
    elif reason.startswith(RECITATION):
        defeat.to_try.append("Keep the text and answers of other pool tasks out of the outputs.")


def _duplicate_of(record: Round, entry: Entry) -> list[str]:
    """From `duplicate_clusters`, which no schema describes."""
    for cluster in _objects(record.hint("duplicate_clusters")):
        for dropped in _objects(cluster.get("dropped")):
            keeper = cluster.get("keeper")
            if dropped.get("queue_pos") == entry.row.hint("queue_pos") and isinstance(keeper, dict):
                uid, similarity = whole(keeper.get("uid")), rate(dropped.get("similarity"))
                if uid is not None:
                    how_like = "" if similarity is None else f", at a similarity of {similarity:.2g}"
                    return [f"It is said to be like the entry of UID {uid}{how_like}."]
    return []


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _add_answers(defeat: Defeat, record: Round, judging: Judging | None, judged: Judged) -> None:
    scores = judged.scores
    if scores is None:
        defeat.unknown.append("It has no outcomes to compare with the head's.")
        return
    if scores.outcomes is None:
        gain = number(scores.gate.delta, -1, 1)
        if gain is not None:
            defeat.changes = [Change(Kind.ANSWERS, CORRECT, gain, rate(scores.gate.se) or None, scores.gate.n)]
        defeat.basis = "by the publisher's figures"
        defeat.unknown.append("Its outcomes are not published, so the change in wrong and capped answers is not known.")
        return
    comparison = Comparison(record.draw, scores.outcomes, record.head_outcomes)
    defeat.changes, defeat.basis = comparison.changes(), comparison.basis
    winner = judging.winner if judging else None
    is_beaten = [each.rule for each in defeat.shortfalls] == ["rival"]
    if is_beaten and judging and winner and winner.scores and winner.scores.outcomes:
        rivals = sum(each.scores is not None for each in judging.entries) - 1
        against_winner = Comparison(record.draw, scores.outcomes, winner.scores.outcomes)
        defeat.changes += against_winner.as_rival(brief(winner.entry.name), rivals)


def _figure(entry: Entry, key: str) -> float | None:
    return number(Attempt(lambda: entry.figure(key)).or_none(), 0)


def _step_sentences(entry: Entry) -> list[str]:
    norm, before_cap = _figure(entry, "step_norm"), _figure(entry, "norm_before_cap")
    if norm is None:
        return []
    was_capped = before_cap is not None and norm < before_cap * (1 - _CAPPED_BY)
    cut = f", scaled down by the cap from {before_cap:.3g}" if was_capped else ""
    return [f"Its step is published with a norm of {norm:.3g}{cut}."]


def _beside_winners(publisher: RoundsPublisher, record: Round, entry: Entry) -> list[str]:
    """KL is the one figure of a step that the manifest gives for earlier winners."""
    rounds = publisher.history | {record.number: record}
    winners = filter(None, (each.known_winner for each in rounds.values()))
    theirs = [kl for winner in winners if (kl := _figure(winner, "kl_tok")) is not None]
    own = _figure(entry, "kl_tok")
    if own is None or not theirs:
        return []
    span = " to ".join(dict.fromkeys(f"{end:.3g}" for end in (min(theirs), max(theirs))))
    return [f"Its KL a token is {own:.3g}, against {span} for the {count(len(theirs), 'winner')} at hand."]
