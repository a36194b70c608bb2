"""The judging of one round: `verify gate-reveal ROUND`, and the first part of `replay round`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from replay.audit.step import OwnFindings
from replay.document import Document
from replay.explain.defeat import SECTION, heeding_checks
from replay.findings import Attempt, Findings, check
from replay.publishers.affine_lora.chain import Chain
from replay.publishers.affine_lora.defeat.entry import entry_defeat
from replay.publishers.affine_lora.defeat.retest import is_retest_of, retest_defeat
from replay.publishers.affine_lora.gate import confirmation, decision, draws
from replay.publishers.affine_lora.gate.judging import STATUSES, Judging
from replay.publishers.affine_lora.gate.story import Miner, Story
from replay.publishers.affine_lora.params import Params, read_params_file
from replay.publishers.affine_lora.pool import Pool, Task, read_tasks_file
from replay.publishers.affine_lora.publisher import RoundsPublisher
from replay.publishers.affine_lora.record import OUTCOMES, Round
from replay.publishers.protocol import Request
from replay.report import Report
from replay.trust import Basis, CannotRunError, Check, basis_of_difference, nothing_to_check, resting_on
from replay.wording import sentence

GRADES_CLAIMED = "The grades behind the scores are the publisher's claim"
_PARTS = {"gate.draw": "the draw", "gate.scores": "the scores", "gate.decision": "the outcome"}
_SHOWN_PARAMS = (
    *("crown_gate", "z_bar", "z_crown", "n_tasks", "min_scored_tasks", "min_cover", "cap_hit_floor", "cap_hit_margin"),
    *("anchor_n", "anchor_z_veto", "min_kl_tok", "max_kl_tok", "recite_max_share"),
    *("confirm_next_round", "merge_after_confirm", "train_seed_scope", "recipe.code_digest"),
)


@dataclass(frozen=True)
class Asked:
    """What the user brings to a round's audit, beside weights."""

    block_hashes: Sequence[str] = ()
    miner: Miner = field(default_factory=Miner)
    params: Sequence[Params] = ()
    tasks: Sequence[Task] = ()
    has_own_batch: bool = False
    """The miner lost, and gave their file, so their own veto can be checked."""

    @classmethod
    def of(cls, request: Request) -> "Asked":
        """Reads the files that it names."""
        return cls(
            draws.parse_block_hashes(request.block_hash),
            Miner(request.hotkey, request.uid),
            read_params_file(request.params) if request.params else (),
            read_tasks_file(request.tasks) if request.tasks else (),
        )


class RoundFiles:
    """One round, and the side files that its checks share. Each is read when it is first needed."""

    def __init__(self, publisher: RoundsPublisher, record: Round, asked: Asked) -> None:
        self.publisher = publisher
        self.record = record
        self.asked = asked
        self.chain = Chain(publisher)
        self.tasks = Pool(publisher, asked.tasks)
        self.params = Attempt(lambda: publisher.params_of(record))
        self.snapshot = Attempt(lambda: draws.read_snapshot(publisher, record))

    @cached_property
    def unknown_rules(self) -> str | None:
        params = self.params.or_none()
        return params.unknown_rules if params else None


def judge_round(files: RoundFiles) -> OwnFindings:
    record, params = files.record, files.params
    judging = Attempt(lambda: _judging(record, params))
    exclusions = Attempt(lambda: draws.exclusions_of(files.publisher, files.tasks, record))
    inputs = draws.DrawInputs(files.publisher, files.tasks, record, params, files.snapshot, exclusions)
    retest = confirmation.judge_retest(record, params, files.chain)
    lost_samples = decision.lost_samples(record, params.or_none())
    by_the_draw = [draws.check_draw(inputs), draws.check_anchors(inputs), draws.check_anchor_choice(inputs)]
    by_the_scores = [decision.check_extent(record, params), decision.check_decision(record, judging), retest]
    ours = judging.or_none()
    vetoed = ours.deciding_veto if ours else None
    is_own_veto = False
    if vetoed and vetoed.status != "duplicate":
        is_own_veto = files.asked.has_own_batch and files.asked.miner.made(vetoed.entry)
    checks = [
        _check_params(record, params),
        check_listing(files.publisher, record),
        draws.check_seed(record, files.asked.block_hashes),
        draws.check_snapshot(record, files.snapshot),
        *resting_on(lost_samples, [decision.check_scores(record, params)]),
        *resting_on(files.unknown_rules, by_the_draw),
        *resting_on(files.unknown_rules or lost_samples, by_the_scores),
        decision.check_vetoes(record, judging, is_checkable=is_own_veto),
    ]
    miner = files.asked.miner
    story = Story(record, ours, miner, files.publisher.history.get(record.number + 1))
    summary = story.lines()
    defeats = [
        entry_defeat(files.publisher, record, ours, each, has_own_batch=files.asked.has_own_batch)
        for each in story.own_entries
    ]
    is_own_retest = is_retest_of(miner, files.publisher, record)
    if is_own_retest:
        defeats.insert(0, retest_defeat(files.publisher, record, params.or_none(), is_checked=retest.status == "pass"))
    explanations = [defeat.as_data() for defeat in defeats if defeat]
    if retest.status == "pass":
        summary.insert(0 if is_own_retest else len(summary), sentence(f"retest: {retest.detail}"))
    scope = GRADES_CLAIMED
    if vetoed:
        scope += f", and {decision.veto_name(is_checkable=is_own_veto)} decided the round"
    was_run = Attempt(lambda: record.was_run).or_none() is not False
    return OwnFindings(
        checks=checks,
        scope=scope if was_run else "No model was run, so there is no draw and no score",
        summary=summary,
        leads=True,
        not_checked=_not_checked(files) if was_run else (),
        sections={"round": record.id, "gate": story.section(), "recipe": _recipe_section(params.or_none())}
        | ({SECTION: explanations} if explanations else {}),
    )


def _judged(checks: Sequence[Check]) -> str:
    """The parts of the judging whose checks ran."""
    ran = {each.id for each in checks if each.status != "skipped"}
    *most, last = [part for check_id, part in _PARTS.items() if check_id in ran] or ["the round's listing alone"]
    return f"{', '.join(most)} and {last}" if most else last


def audit_judging(files: RoundFiles) -> Report:
    """`verify gate-reveal`."""
    own = judge_round(files)
    report = Report(
        subject=f"judging of round {files.record.id}",
        scope=f"{_judged(own.checks)}. {own.scope}",
        checks=tuple(own.checks),
        summary=tuple(own.summary),
        not_checked=(*own.not_checked, "the lineage, the winner's batch and its adapter: use `replay round`"),
        sections=dict(own.sections),
    )
    return files.publisher.with_source(heeding_checks(report))


def _judging(record: Round, params: Attempt[Params]) -> Judging:
    decision.require_run(record)
    return Judging(record, params())


def _not_checked(files: RoundFiles) -> list[str]:
    losers = "the other losers'" if files.asked.has_own_batch else "the losers'"
    lines = [
        "that the replies came from the models named (see `verify sampling`), and were not picked among several",
        f"{losers} KL figures and duplicate verdicts, whose batches and adapters are private, and who was skipped",
    ]
    if files.record.has("parent_outcomes"):
        lines.append("the grades behind the retest's parent_outcomes, which have no text")
    return lines


def _recipe_section(params: Params | None) -> dict[str, Any] | None:
    if params is None:
        return None
    values = {key: params.hint(key) for key in _SHOWN_PARAMS}
    return {
        key: {"value": value, "origin": params.name if params.has(key) else "the protocol's default"}
        for key, value in values.items()
        if value is not None
    }


@check("recipe.attested")
def _check_params(found: Findings, record: Round, params: Attempt[Params]) -> str:
    """Some params at hand have the round's hash, and their recipe is the one that the round names."""
    if params.error and not record.was_run and record["outcome"] == "no_decision":
        raise nothing_to_check("the params are unknown, and decided nothing in this round")
    found.field(record, "recipe_id", params().recipe_id)
    found.note(Basis.ODDITY, *filter(None, [params().unknown_rules]), *params().faults.values())
    return f"{params().name} has the round's params_hash, {record['params_hash'][:12]}"


@check("round.listed")
def check_listing(found: Findings, publisher: RoundsPublisher, record: Round) -> str:
    """The manifest's row for this round tells the same story as its file."""
    row = publisher.history.get(record.number)
    if row is None:
        raise nothing_to_check("the manifest no longer lists this round")
    outcome = basis_of_difference(in_summary=True, is_outcome=True, is_stale=publisher.may_be_rewritten(record.number))
    for key in ("outcome", "head_version_id", "params_hash", "round_seed", "confirmation.confirmed"):
        _repeat(found, record, row, key, outcome)
    if record.has("winner_uid") or row.has("winner_uid"):
        _repeat(found, record, row, "winner_uid", outcome)
    listed = {entry.row["queue_pos"]: entry for entry in row.entries}
    if listed.keys() - {entry.row["queue_pos"] for entry in record.entries}:
        found.note(Basis.UNEXPLAINED, f"{row.where('entries')} has an entry that {record.name} lacks")
    for entry in record.entries:
        if other := listed.get(entry.row["queue_pos"]):
            has_won = "winner" in (entry.row.hint("status"), other.row.hint("status"))
            for key in ("uid", "hotkey", "batch_sha256", "lora_hash", "status"):
                _repeat(found, entry.row, other.row, key, outcome if has_won else Basis.SUMMARY)
            for key in ("delta", "z"):
                _repeat(found, entry.row, other.row, key, Basis.SUMMARY)
    if not row.has("outcome"):
        raise CannotRunError(f"{row.where('outcome')} is missing", excused=True)
    return "the manifest gives the same head, outcome and winner"


def _repeat(found: Findings, record: Document, summary: Document, key: str, basis: Basis) -> None:
    """A value that both give. What either lacks is for the checks that need it to say."""
    ours, theirs = record.hint(key), summary.hint(key)
    if ours not in (None, "") and theirs not in (None, ""):
        is_word = key in ("outcome", "status")
        is_known = not is_word or {ours, theirs} <= {*OUTCOMES, *STATUSES}
        found.equal(summary.where(key), ours, theirs, basis=basis if is_known else Basis.SUMMARY)
