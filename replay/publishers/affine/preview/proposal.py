"""A submission as a `Proposal` for a turn."""

from collections.abc import Callable, Mapping
from functools import partial

from replay.audit.options import Options
from replay.audit.preview.proposal import Cost, CountedRow, Kept, Proposal, StepWork, Terms
from replay.audit.step import Role
from replay.checkpoints.sources import CheckpointSource
from replay.errors import InputError, NotFoundError, SourceError
from replay.findings import Attempt
from replay.progress import Progress
from replay.publishers.affine.locate import find_checkpoint
from replay.publishers.affine.preview.admission import admission_rulings, check_signal
from replay.publishers.affine.preview.batch import ProposedFile
from replay.publishers.affine.preview.terms import TurnTerms
from replay.publishers.affine.provenance import with_source
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.turn import masters
from replay.publishers.submission import Submission, row_places
from replay.training.rows import Row
from replay.trust import CannotRunError

_PRIVATE = "whether the hotkey still has a turn, and any limit on the file's size, which no file that we know states"


def propose_turn(
    publisher: AffinePublisher,
    submission: Submission,
    at: str | None,
    options: Options,
    hotkey: str | None,
    progress: Progress,
) -> Proposal:
    """Admission is decided now. No weights are fetched."""
    terms = TurnTerms(publisher, at)
    file = ProposedFile(submission, terms, options, progress)
    sources = Attempt(partial(_sources, file, options))
    recipe = {name: {"value": each.value, "origin": each.origin} for name, each in file.values.items()}
    caps = f"the caps are taken as {terms.caps.prompts:,} prompts and {terms.caps.rollouts:,} rollouts"
    kept = Kept(len(file.kept), len(row_places(file.kept)), "as the turn did" if file.is_published else caps)
    return Proposal(
        name=submission.name,
        sha256=submission.sha256,
        terms=Terms("turns", terms.name, terms.at, terms.head_id, recipe),
        rulings=admission_rulings(file, hotkey),
        advice=[check_signal(file)],
        places=row_places(file.stated.groups),
        prompts=len(file.stated.groups),
        kept=Attempt(lambda: kept),
        rows=Attempt(lambda: list(map(_counted, file.rows()))),
        cost=Attempt(lambda: Cost(sum(len(row.tokens.tokens) for row in file.rows()), "token", None, updates=1)),
        work=StepWork(Attempt(file.plan), sources),
        training_notes=lambda: _training_notes(file, has_master=Role.MASTER in sources()),
        published_norm=_published_norm(file),
        not_checked=[_PRIVATE],
        store=publisher.site.store,
        with_source=partial(with_source, publisher=publisher),
    )


def _counted(row: Row) -> CountedRow:
    """Its output is counted without the end token."""
    output_tokens = len(row.tokens.targets) - (0 if row.capped else 1)
    silence = None if row.advantage else "the advantage is 0"
    return CountedRow(row.origin, row.tokens.prompt_length, output_tokens, row.capped, row.advantage, silence)


def _published_norm(file: ProposedFile) -> float | None:
    """A step that its miner resized states its norm apart from the default step's."""
    if not file.is_published:
        return None
    model = file.terms.model
    resized = model.part("training.train_params.step")
    holder = resized if resized.has("raw_update_norm") else model.sgd
    recipe, raw_norm = file.recipe.or_none(), holder.hint("raw_update_norm")
    if recipe is None or raw_norm is None or (holder is not resized and getattr(recipe.optimizer, "sizing", None)):
        return model.sgd.hint("fp32_master.update_norm_master")
    return min(raw_norm, recipe.optimizer.overall_cap)


def _sources(file: ProposedFile, options: Options) -> Mapping[Role, CheckpointSource]:
    terms, recipe, given = file.terms, file.recipe(), options.given
    head_id = terms.blank.head_id

    def found(role: Role, find: Callable[[str | None], CheckpointSource]) -> CheckpointSource:
        try:
            return find(given.get(role))
        except SourceError as error:
            if role in given:
                raise InputError(f"--{role}: {error}") from None
            raise CannotRunError(f"no {role}: {error}; supply it with --{role}") from error

    sources = {Role.HEAD: found(Role.HEAD, partial(find_checkpoint, terms.publisher, head_id))}
    if recipe.reference_id:
        sources[Role.REFERENCE] = found(Role.REFERENCE, partial(find_checkpoint, terms.publisher, recipe.reference_id))
    if _carries_master(file):
        try:
            sources[Role.MASTER] = found(Role.MASTER, partial(masters.find_master, terms.publisher, head_id))
        except CannotRunError as error:
            if not isinstance(error.__cause__, NotFoundError):
                raise
    return sources


def _carries_master(file: ProposedFile) -> bool:
    return file.recipe().has_master and (file.terms.at is None or masters.is_carried(file.terms.model))


def _training_notes(file: ProposedFile, *, has_master: bool) -> list[str]:
    notes = []
    model = file.terms.model
    if file.terms.at is None:
        notes.append(f"What the manifest does not announce of the recipe is that of turn {model.epoch}.")
        if model.hint("promoted") and model.hint("candidate.id") != file.terms.head_id:
            notes.append(f"We trained on the head that the site names, which is not what turn {model.epoch} promoted.")
    if _carries_master(file) and not has_master:
        notes.append(
            "The head's fp32 master is not on offer, so we stepped from the head itself. That hardly changes the "
            "step's norm, but other weights will cross a rounding boundary; give the master with --master."
        )
    return notes
