"""A round as a `PublishedStep`, and a range of them as a `Series`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from replay import jsontext
from replay.audit.adaptation import Adaptation, Fold, TrainedAdapter
from replay.audit.options import Options
from replay.audit.series import Series
from replay.audit.step import OwnFindings, PublishedStep
from replay.checkpoints.sources import CheckpointSource
from replay.document import Document
from replay.errors import InputError, NotFoundError
from replay.findings import Attempt
from replay.hashing import digest
from replay.models.config import Architecture, read_architecture
from replay.progress import Progress
from replay.publishers.affine_lora import ids, lineage, training
from replay.publishers.affine_lora.authorship import authorship_of
from replay.publishers.affine_lora.batch import admission, rewards
from replay.publishers.affine_lora.batch.entered import EntryBatch
from replay.publishers.affine_lora.gate.audit import GRADES_CLAIMED, Asked, RoundFiles, judge_round
from replay.publishers.affine_lora.gate.story import Miner
from replay.publishers.affine_lora.publisher import RoundsPublisher
from replay.publishers.affine_lora.replaying import training_of
from replay.publishers.affine_lora.replies.audit import Regrading, regrade
from replay.publishers.affine_lora.replies.graders import Grader
from replay.publishers.affine_lora.weights import Weights
from replay.publishers.source import SiteChoice
from replay.report import Report
from replay.trust import CannotRunError, resting_on
from replay.wording import count

_NOT_REGRADED = "the replies' grades: use `verify grades`, or --depth weights"
_NOT_THE_WINNER = "the winner's batch, its adapter, the fold and the replies' grades: leave out --batch"


def describe_round(
    publisher: RoundsPublisher, number: int, options: Options, asked: Asked, progress: Progress
) -> PublishedStep[Adaptation]:
    """Only the round's own file is read now."""
    files = RoundFiles(publisher, publisher.round(number), asked)
    weights = Weights(files.chain, options.given, progress)
    batch = EntryBatch(files, weights, options.batch, progress)
    if batch.loser:
        if asked.miner.is_named and not asked.miner.made(batch.loser):
            raise InputError(f"{options.batch}: {batch.whose} batch, not that of {asked.miner}; leave one out")
        miner = Miner(batch.loser.row.hint("hotkey"), batch.loser.row.hint("uid"))
        files.asked = replace(asked, miner=miner, has_own_batch=True)
    error = batch.entry.error
    has_entry = not (isinstance(error, CannotRunError) and error.excused)
    _refuse_flags_without_use(batch, options, has_entry=has_entry)
    if not error and not batch.loser and batch.entry().row.hint("lora_hash"):
        weights.require_given_adapter(batch.entry().row["lora_hash"])
    params = files.params.or_none()
    assumption = (params.unknown_trainer or params.unknown_rules) if params else None
    to_replay = training_of(batch, weights, assumption)
    adapter = TrainedAdapter(
        source=Attempt(partial(_winners_adapter, batch, weights)),
        recipe=to_replay.recipe,
        claims=partial(training.claims_of, batch),
        assumption=assumption,
    )
    evidence = Adaptation(
        adapter if has_entry and not batch.loser else None,
        Attempt(partial(_architecture, files, weights)),
        Attempt(list if batch.loser else partial(_folds, files, weights)),
        to_replay if has_entry else None,
    )
    grader = Grader(options.settings.cpu_threads, progress)
    return PublishedStep(
        subject=f"{batch.whose} entry in round {files.record.id}" if batch.loser else f"round {files.record.id}",
        key=digest(files.record.data),
        plan=Attempt(lambda: to_replay.schedules()[0]().plan),
        evidence=evidence,
        own_findings=partial(_own_findings, batch if has_entry else None, files, assumption, grader, options.depth),
        store=publisher.site.store,
        with_source=publisher.with_source,
        fetched_again=(lambda: describe_round(publisher.afresh(), number, options, asked, progress))
        if publisher.site.is_over_http
        else None,
        authorship=partial(authorship_of, batch, weights, to_replay),
    )


def _refuse_flags_without_use(batch: EntryBatch, options: Options, *, has_entry: bool) -> None:
    round_id = batch.files.record.id
    if "adapter" in options.given and batch.loser:
        raise InputError(f"--adapter names the winner's files, and --batch is {batch.whose}; leave one out")
    if "adapter" in options.given and not has_entry:
        raise InputError(f"--adapter names a winner's files, and {round_id} has no winner")
    if options.out and not has_entry:
        raise InputError(f"--out: {round_id} has no winner to replay; give an entry's file with --batch")


def _own_findings(
    batch: EntryBatch | None, files: RoundFiles, assumption: str | None, grader: Grader, depth: str
) -> OwnFindings:
    own = judge_round(files)
    chain, record = files.chain, files.record
    checks = [*own.checks]
    checks += resting_on(lineage.piles_up(chain, record) or files.unknown_rules, [lineage.check_lineage(chain, record)])
    if batch:
        rules = [
            admission.check_admission(batch),
            rewards.check_rewards(batch, grader),
            rewards.check_recitation(batch),
        ]
        if batch.loser and not batch.was_trained:
            assumption = assumption or "it was never trained on"
        checks += [admission.check_hash(batch), *resting_on(assumption, rules)]
    if Attempt(lambda: record.was_run).or_none() is False:
        return replace(own, checks=checks)
    if batch and batch.loser:
        return replace(own, checks=checks, not_checked=(_NOT_THE_WINNER, *own.not_checked))
    if depth == "documents":
        return replace(own, checks=checks, not_checked=(_NOT_REGRADED, *own.not_checked))
    grades = regrade(files, Regrading(grader, is_main_check=False))
    scope = own.scope
    if regraded := grades.sections["grades"]["regraded"]:
        scope = scope.replace(GRADES_CLAIMED, f"We regraded {count(regraded, 'published reply')}")
    sections = {**own.sections, **grades.sections}
    # A replay is what depth full is asked for, so it comes before the story of the round.
    own = replace(own, leads=depth != "full" or batch is None or files.asked.miner.is_named)
    return replace(
        own, checks=[*checks, *grades.checks], scope=scope, summary=[*own.summary, *grades.summary], sections=sections
    )


def _winners_adapter(batch: EntryBatch, weights: Weights) -> CheckpointSource:
    record, chain = batch.files.record, batch.files.chain
    lora_hash = batch.entry().row["lora_hash"]
    listed = [adapter for step in _steps(batch.files) for adapter in step.hint("loras", [])]
    files = next((adapter.get("files") for adapter in listed if adapter.get("lora_hash") == lora_hash), None)
    try:
        return weights.adapter(lora_hash, record.id, files)
    except CannotRunError as error:
        if not chain.steps_with(record.id):
            raise CannotRunError(f"{error}; it is not in the present head", absent=error.absent) from None
        raise


def _architecture(files: RoundFiles, weights: Weights) -> Architecture:
    raw = weights.needed_side_file(files.record["head_version_id"], "config.json")
    try:
        config = jsontext.parse(raw, "config.json")
        return read_architecture(config if isinstance(config, dict) else {}, "the head's config.json")
    except InputError as error:
        raise CannotRunError(str(error)) from None


def _steps(files: RoundFiles) -> list[Document]:
    """The folds that made this round's new head, and the later one that took in its winner, if that was deferred."""
    steps = Attempt(lambda: lineage.folds_in(files.chain, files.record)).or_none() or []
    return [*steps, *(step for step in files.chain.steps_with(files.record.id) if step not in steps)]


def _folds(files: RoundFiles, weights: Weights) -> list[Attempt[Fold]]:
    steps = _steps(files)
    if not steps and lineage.folds_in(files.chain, files.record) is None:
        new_head = files.record["new_head_version_id"]
        if new_head not in lineage.reverted_to(files.chain, files.record["head_version_id"]):
            raise CannotRunError(f"no step of the chain shows how {new_head[:12]} was folded")
    return [Attempt(partial(weights.fold, step)) for step in steps]


def round_series(choice: SiteChoice, first: str, last: str, asked: Asked, progress: Progress) -> Series:
    """Either end may be empty."""
    publisher = RoundsPublisher(choice.site(), asked.params)
    high = publisher.resolve(last or "latest")
    low = publisher.resolve(first) if first else min(publisher.rounds, default=1)
    if low > high:
        raise InputError(f"{first}..{last}: the range runs backwards; write the earlier round first")
    numbers: Sequence[int] = [number for number in publisher.rounds if low <= number <= high]
    if not numbers:
        span = f"from {ids.round_id(low)} to {ids.round_id(high)}"
        raise NotFoundError(f"no round {span} is published; check the range and --source")
    if not last:
        high = numbers[-1]

    def describe(number: int, options: Options) -> PublishedStep[Adaptation]:
        """Each round reads the site anew: a fold takes long enough for the links to change."""
        return describe_round(RoundsPublisher(choice.site(), asked.params), number, options, asked, progress)

    return Series(
        noun="round",
        number_name="round",
        source_key=[publisher.site.origin, "rounds", *(ids.digest(each.data) for each in asked.params)],
        range_key=[first, last],
        numbers=numbers,
        absent=sorted(set(range(low, min(high, numbers[-1] + 1) + 1)).difference(numbers)),
        unreadable=list(publisher.unreadable.values()),
        describe=describe,
        store=publisher.site.store,
        gaps=_gaps,
        remark=_remark,
    )


def _remark(report: Report) -> str:
    training = report.sections.get("training")
    if not training or training["cosine"] is None:
        return ""
    return f"training replayed: cosine {training['cosine']:.3f}, vouched for to within {training['room']:.0%}"


def _gaps(report: Report) -> list[str]:
    gaps = []
    grades = report.sections.get("grades")
    if grades and not grades["regraded"]:
        gaps.append("no reply could be regraded, so the grades are the publisher's claim")
    if any(each.id == "replay.kl" and each.status == "skipped" for each in report.checks):
        gaps.append("the winner's KL was not measured")
    return gaps
