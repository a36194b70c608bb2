"""The models that a replay runs: the head that was trained on, and that head with an adapter folded in."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from replay.audit.adaptation import Route, Training, WantedHead
from replay.audit.adapter import saving
from replay.audit.adapter.folds import Folding
from replay.audit.adapter.kl import Measured
from replay.audit.adapter.opening import Opener
from replay.audit.adapter.products import Adapter
from replay.checkpoints.checkpoint import INDEX_FILE, Checkpoint
from replay.checkpoints.selection import CONFIG_FILE
from replay.engine.divergence import divergences
from replay.engine.engine import Engine
from replay.errors import HashMismatchError, InputError, SourceError
from replay.findings import Attempt
from replay.folding.adapter import InvalidFoldError, LowRank
from replay.models.model import Model
from replay.store.files import write_bytes
from replay.training.rows import TokenRow
from replay.trust import CannotRunError, is_absence


class Models:
    """What it folds lies in the store, and lasts as long as the stack."""

    def __init__(self, training: Training, opener: Opener, threads: int, stack: ExitStack) -> None:
        self._training = training
        self._opener = opener
        self._threads = threads
        self._stack = stack
        self.head = Attempt(self._open_head)

    def _open_head(self) -> Model:
        wanted = self._training.head()
        with _as_undecided(f"{wanted.head.name}, which the round trained on,"):
            if not isinstance(wanted.weights, Route):
                return Model.of(self._opener.checked(wanted.weights))
            folder = self._stack.enter_context(wanted.store.workspace())
            rebuilt = Folding(wanted.weights, self._opener, self._threads).rebuild([], wanted.head, folder)
            if rebuilt.wrong_shards:
                raise SourceError(
                    f"folding from {wanted.weights.start.name} does not give its {rebuilt.wrong_shards[0]}"
                )
            return _model_of(wanted, folder, rebuilt.files.head_files)

    @contextmanager
    def candidate(self, adapter: LowRank, engine: Engine) -> Iterator[Model]:
        """Folded into the master and rounded, as an entry is when it answers its tasks.

        The fast product may differ in a last bit, which matters only where every processor must give one figure.
        """
        wanted, route = self._training.head(), self._training.route.or_none()
        if route is None:
            lack = self._training.route.error
            reason = f"the KL needs the head's fp32 master, and {lack}; give one with --master"
            raise CannotRunError(reason, absent=is_absence(lack))
        with wanted.store.workspace() as folder:
            with _as_undecided("the folded candidate"):
                self._opener.checked(route.master)  # No published hash will show that the store's copy is sound.
                folding = Folding(route, self._opener, self._threads)
                folding.require_fit([adapter])
                exact = engine.settings.precision == "fp64"
                folded = folding.run([adapter], list(folding.shards), exact=exact, out=folder)
                model = _model_of(wanted, folder, folded.head_files)
            yield model

    @contextmanager
    def folded(self, adapter: Adapter, engine: Engine) -> Iterator[Model]:
        """The candidate of an adapter that we trained."""
        recipe = self._training.recipe()
        with engine.store.workspace() as folder:
            low_rank = saving.foldable(adapter, recipe.alpha / recipe.rank, folder)
            with self.candidate(low_rank, engine) as model:
                yield model

    def measure_kl(self, engine: Engine, candidate: Model, replies: Sequence[TokenRow]) -> Measured:
        """Of a candidate from the head."""
        head = self.head()
        if any(reply.tokens.max() >= head.layout.architecture.vocabulary for reply in replies):
            raise CannotRunError("a reply has a token that is outside the head's vocabulary")
        try:
            sums = divergences(engine, candidate, head, replies)
        except InputError:
            raise CannotRunError("the head or the folded candidate gives logits that are not finite") from None
        return Measured(engine.settings.precision, sums, sum(len(reply.targets) for reply in replies))


def _model_of(wanted: WantedHead, folder: Path, shards: Mapping[str, str]) -> Model:
    side_files = {name: sha for name, sha in wanted.head.files.items() if name in (CONFIG_FILE, INDEX_FILE)}
    for name in side_files:
        write_bytes(folder / name, wanted.side_file(name))
    return Model.of(Checkpoint(folder, {**shards, **side_files}))


@contextmanager
def _as_undecided(what: str) -> Iterator[None]:
    """Whose fault a bad file is, is for the fold's check to say."""
    try:
        yield
    except (HashMismatchError, SourceError, InputError, InvalidFoldError) as error:
        raise CannotRunError(f"{what} cannot be had: {error}") from None
