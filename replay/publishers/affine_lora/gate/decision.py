"""A round's published scores, statuses and winner, held against ours."""

from replay.document import Document
from replay.findings import Attempt, Findings, check, contrast
from replay.publishers.affine_lora.gate import drawing, scoring
from replay.publishers.affine_lora.gate.judging import CONTENDING, Judged, Judging, Scores, score, tolerance
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.record import Entry, Round
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import count

NOT_RUN = "no model was run in this round"
KL_KEYS = ("kl_seq", "kl_seq_se", "kl_tok", "kl_k", "kl_tokens")
KL_TOLERANCE = 1e-6
"""As a share. A mean and a total of the same doubles differ by far less."""


def require_run(record: Round) -> None:
    if not record.was_run and record["outcome"] != "applied":
        raise nothing_to_check(NOT_RUN)


def lost_samples(record: Round, params: Params | None) -> str | None:
    """Why no figure can be held against the head's outcomes, if the file has fewer of them than the params ask."""
    head = Attempt(lambda: record.head_outcomes).or_none()
    samples = (params.hint("null_samples_per_task") or params.hint("samples_per_task")) if params else None
    if head and samples and len(head) < samples:
        return f"null_outcomes has only {len(head)} of the head's {samples} samples"
    return None


def compare(found: Findings, row: Document, ours: dict[str, float], *, required: bool) -> None:
    """Published figures against ours."""
    for key, value in ours.items():
        if required or row.has(key):
            found.field(row, key, value, tolerance(value))


@check("gate.scores")
def check_scores(found: Findings, record: Round, params: Attempt[Params]) -> str:
    """Every published figure follows from the outcomes, and the round's two lists of entries agree."""
    require_run(record)
    rescored = stated = 0
    for entry in record.entries:
        with found.allow_missing():
            _check_two_rows(found, record, entry)
        with found.allow_missing():
            _check_kl(found, record, entry, params.or_none())
        with found.allow_missing():
            scores = score(record, entry)
            if scores and scores.outcomes:
                _check_entry(found, entry.row, scores)
                rescored += 1
            elif scores:
                stated += 1
                _note_stated(found, record, entry)
    with found.allow_missing():
        _check_head(found, record)
    found.note(Basis.UNEXPLAINED, *record.lost_entries())
    rest = f"; the outcomes of {count(stated, 'loser')} are not published" if stated else ""
    return f"the head's rates and the figures of {count(rescored, 'entry')} follow from the outcomes{rest}"


def _check_two_rows(found: Findings, record: Round, entry: Entry) -> None:
    if entry.run is None:
        return
    for key in ("uid", "hotkey", "status", "lora_hash", *KL_KEYS):
        if entry.row.get(key) not in (None, ""):
            found.optional(entry.run, key, entry.row[key])
    if entry.row.get("status") == "winner" and record.has("winner_outcomes") and entry.run.has("outcomes"):
        ours, theirs = record.outcomes(entry.run, "outcomes"), record.outcomes(record, "winner_outcomes")
        if ours != theirs:
            found.note(Basis.RECORD, f"{record.where('winner_outcomes')} is not {entry.run.prefix}outcomes")


def _check_kl(found: Findings, record: Round, entry: Entry, params: Params | None) -> None:
    """The measure needs the adapter. Its figures must at least agree with each other."""
    per_reply, replies, per_token, tokens = (entry.figure(key) for key in ("kl_seq", "kl_k", "kl_tok", "kl_tokens"))
    if None in (per_reply, replies, per_token, tokens):
        return
    total = per_reply * replies
    found.equal(f"{entry.row.where('kl_tok')} x kl_tokens", total, per_token * tokens, KL_TOLERANCE * abs(total))
    outcomes = record.outcomes_of(entry)
    if params and outcomes:
        chosen = drawing.kl_positions(
            record["round_seed"], entry.figure("lora_hash"), outcomes[0], params["kl_rollouts"]
        )
        found.equal(entry.row.where("kl_k"), len(chosen), replies, basis=Basis.UNEXPLAINED)


def _check_entry(found: Findings, row: Document, scores: Scores) -> None:
    gate = scores.gate
    figures = {"delta": gate.delta, "se": gate.se, "z": gate.z, "n_tasks": gate.n, "cap_rate": float(scores.cap_rate)}
    compare(found, row, figures, required=row.hint("status") in CONTENDING)
    compare(found, row, {"pass_rate": gate.new_rate, "null_pass_rate": gate.old_rate}, required=False)
    if anchors := scores.anchors:
        figures = {"delta": anchors.delta, "se": anchors.se, "z": anchors.z, "n_scored": anchors.n}
        figures |= {"entry_pass": anchors.new_rate, "king_pass": anchors.old_rate}
        compare(found, row, {f"anchor_{key}": value for key, value in figures.items()}, required=False)


def _note_stated(found: Findings, record: Round, entry: Entry) -> None:
    """Losers' outcomes were first published before anchors, retests and KL came in."""
    is_early = not any(record.has(key) for key in ("entry_outcomes", "anchors", "confirmation", "null_kl_k"))
    if entry.row["status"] == "winner" or not is_early:
        found.note(Basis.UNREAD, f"the outcomes of {entry.name} are missing from {record.name}")
    elif entry.row["se"] > 0:
        z = entry.row["delta"] / entry.row["se"]
        found.field(entry.row, "z", z, tolerance(z))


def _check_head(found: Findings, record: Round) -> None:
    draw, head = record.draw, record.head_outcomes
    own = scoring.estimate(draw.weights, head, head, draw.gate_positions)
    cap_rate = scoring.letter_rate(head, draw.gate_positions[: own.n], "C")
    if own.n:
        compare(found, record, {"null_pass_rate": own.new_rate, "null_cap_rate": float(cap_rate)}, required=False)


@check("gate.extent")
def check_extent(found: Findings, record: Round, params: Attempt[Params]) -> str:
    """Every model ran the same tasks with its number of samples, unless the rules dropped it early."""
    require_run(record)
    head = record.head_outcomes
    reached, drawn = scoring.tasks_run(head), len(record.draw.task_ids)
    if reached < drawn and not record["stopped_at_limit"]:
        found.note(Basis.UNEXPLAINED, f"the head ran {reached:,} of {drawn:,} tasks, and the round did not stop early")
    dropped = 0
    for entry in record.entries:
        with found.allow_missing():
            outcomes = record.outcomes_of(entry)
            if outcomes is None or entry.row["status"] not in CONTENDING:
                continue
            ran = scoring.tasks_run(outcomes)
            if entry.row.get("eliminated_at_look") is not None:
                dropped += 1
                _check_drop(found, record, entry, params())
            elif ran != reached:
                may_be_dropped = "eliminated_at_look" not in entry.row.data or ran > reached
                text = f"{entry.name} was scored on {ran:,} tasks, and the head on {reached:,}"
                found.note(Basis.UNEXPLAINED if may_be_dropped or entry.row["status"] == "lost" else Basis.RECORD, text)
            if known := params.or_none():
                samples = known["samples_per_task"]
                found.equal(f"the samples of {entry.name}", samples, len(outcomes), basis=Basis.UNEXPLAINED)
    if known := params.or_none():
        samples = known.get("null_samples_per_task") or known["samples_per_task"]
        found.equal("the head's samples", samples, len(head), basis=Basis.UNEXPLAINED)
        if reached < drawn and reached % known["eval_chunk_tasks"]:
            found.note(Basis.UNEXPLAINED, f"the round stopped at task {reached:,}, within a chunk")
    early = f", but for {dropped:,} dropped early by the rule" if dropped else ""
    return f"every model ran the same {reached:,} of {count(drawn, 'task')}{early}"


def _check_drop(found: Findings, record: Round, entry: Entry, params: Params) -> None:
    look, looks = entry.row["eliminated_at_look"], params["looks"]
    scores = score(record, entry)
    if scores is None or params["crown_gate"] == "argmax_symmetric" or look >= len(looks):
        found.note(Basis.UNEXPLAINED, f"{entry.name} was dropped at look {look}, which these params do not have")
        return
    gate = scores.gate
    earlier = looks[look - 1] if look else 0.0
    # A look falls at the end of a chunk, so its share is either the planned one or that of the tasks run.
    shares = (looks[look], gate.n / max(1, record["n_tasks"]))
    line = max(scoring.drop_line(share, earlier, params["drop_alpha"], params["z_bar"]) for share in shares)
    if gate.z > line + tolerance(line) or gate.n < params["min_scored_tasks"] or not gate.se:
        text = f"{entry.name} was dropped at z = {gate.z:.3f} on {gate.n:,} tasks, where the rule drops at {line:.3f}"
        found.note(Basis.RECORD, text)


@check("gate.decision")
def check_decision(found: Findings, record: Round, judging: Attempt[Judging]) -> str:
    """Each entry's status, the winner and the outcome are those that the params give."""
    stated = Attempt(lambda: record.outcome)
    if not record.was_run and stated() != "applied":
        return _check_unrun(found, record)
    if stated.error:
        found.note(Basis.UNREAD, str(stated.error))
    outcome = stated.or_none()
    is_uncrowned = outcome in ("null", "no_decision")
    if is_uncrowned and record.hint("winner_uid") is not None:
        found.note(Basis.RECORD, f"{record.where('outcome')} is {outcome}, but winner_uid is {record['winner_uid']}")
    crowned = record.known_winner
    if crowned and not is_uncrowned and crowned.row.hint("uid") is not None:
        found.optional(record, "winner_uid", crowned.row["uid"])
    ours = judging()
    found.note(Basis.UNREAD, *ours.unread)
    # An entry that cannot be judged may be the rightful winner.
    claimed = [each for each in ours.entries if each.entry.row.hint("status") == "winner"]
    is_comparable = all(each.status for each in claimed) and (bool(claimed) or is_uncrowned or not ours.unread)
    for judged in ours.entries:
        if judged.status and (is_comparable or judged.status not in CONTENDING):
            with found.allow_missing():
                _check_status(found, judged, ours)
    if ours.winner and is_comparable and not is_uncrowned:
        found.field(record, "winner_uid", ours.winner.entry.row["uid"])
    if outcome and not ours.unread and not (outcome == "abandoned" and ours.winner):
        found.equal(record.where("outcome"), ours.outcome, outcome)
    if ours.winner is None:
        return f"none of {count(len(ours.entries), 'entry')} is eligible, and each has its status"
    return (
        f"{ours.winner.entry.name} is the best eligible of {count(len(ours.entries), 'entry')}, and each has its status"
    )


def _check_status(found: Findings, judged: Judged, ours: Judging) -> None:
    row, scores = judged.entry.row, judged.scores
    stated = row["status"]
    if judged.status != stated:
        grounds = [each.text for each in (*judged.objections, *judged.vetoes)]
        if judged is ours.winner:
            grounds = [f"it is eligible, with the highest delta, {judged.delta:.4f}"]
        elif not grounds and ours.winner:
            grounds = [f"its delta of {judged.delta:.4f} does not beat {ours.winner.entry.name}'s"]
        text = contrast(f"the status of {judged.entry.name}", judged.status, stated)
        found.note(Basis.RECORD, f"{text}: {grounds[0]}" if grounds else text)
    has_kl = judged.entry.figure("kl_tok") is not None
    is_unscored = stated in ("skip", "not_trained", "not_scored") or (stated == "no_decision" and has_kl)
    if is_unscored and judged.vetoes and judged.is_eligible_but_for_vetoes:
        found.note(Basis.UNEXPLAINED, f"{judged.entry.name} is {stated}, yet it has outcomes that make it eligible")
    elif stated in ("skip", "not_trained") and scores:
        found.note(Basis.UNEXPLAINED, f"{judged.entry.name} is {stated}, yet it has outcomes")
    elif stated == "duplicate" and row.has("delta"):
        found.note(Basis.UNEXPLAINED, f"{judged.entry.name} is a duplicate, yet it shows scores")
    anchors = scores.anchors if scores else None
    if anchors and row.get("anchor_check") and anchors.n >= ours.params["anchor_min_scored"]:
        basis = Basis.RECORD if row["anchor_check"] in ("passed", "vetoed") else Basis.SUMMARY
        ours_word = "vetoed" if anchors.z < -ours.params["anchor_z_veto"] else "passed"
        found.field(row, "anchor_check", ours_word, basis=basis)


def _check_unrun(found: Findings, record: Round) -> str:
    """A failed box, or a round of duplicates alone."""
    statuses = [entry.row.get("status") for entry in record.entries]
    if record.has("winner_uid") or record["outcome"] == "abandoned" or set(statuses) & set(CONTENDING):
        raise CannotRunError(f"{record.name} has a winner or a loser, but neither a draw nor outcomes")
    was_judged = "duplicate" in statuses or "null_update" in statuses
    if was_judged or not record.get("duplicates"):
        found.field(record, "outcome", "null" if was_judged else "no_decision", basis=Basis.UNEXPLAINED)
    return f"{NOT_RUN}, and nobody was crowned"


def veto_name(*, is_checkable: bool) -> str:
    return "the veto on this entry" if is_checkable else "a veto that cannot be checked"


@check("gate.vetoes", advice=True)
def check_vetoes(found: Findings, record: Round, judging: Attempt[Judging], *, is_checkable: bool) -> str:
    """Whether the result would stand without the vetoes that rest on private batches and adapters."""
    require_run(record)
    if judging.error:
        raise nothing_to_check("the entries could not be judged")
    if vetoed := judging().deciding_veto:
        text = f"{vetoed.entry.name} would have won, but {vetoed.vetoes[0]}"
        found.note(Basis.ODDITY, f"{veto_name(is_checkable=is_checkable)} decided this round: {text}")
    return "no scored entry would have won but for a veto that cannot be checked"
