"""A submission read as a free file: what is kept of it, its tokens, its advantages and its plan."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from replay.audit.options import Options
from replay.bf16 import Array
from replay.document import Document
from replay.errors import SourceError
from replay.findings import Attempt
from replay.progress import Progress
from replay.publishers.affine.preview.settings import setting_faults
from replay.publishers.affine.preview.terms import TurnTerms
from replay.publishers.affine.turn.free_file import PROMPT_TEMPLATE, Encoder
from replay.publishers.affine.turn.recipe import Stated, build_recipe
from replay.publishers.affine.turn.tokenizer import find_tokenizer
from replay.publishers.batch_shape import Group, countable, group_place
from replay.publishers.submission import Submission, require_whole
from replay.training.plan import Plan, Stage, Weights
from replay.training.rows import Row, TokenRow
from replay.trust import CannotRunError

VERSIONS = ("affine-batch-v1", "affine-batch-v2")


class RewardOverflowError(CannotRunError):
    """Any finite reward is admitted, but the trainer takes advantages in fp32."""


@dataclass(frozen=True, eq=False)
class Tokenised:
    """No output has an end token yet."""

    group: Group
    prompt: Array
    outputs: list[Array]


class ProposedFile:
    def __init__(self, submission: Submission, terms: TurnTerms, options: Options, progress: Progress) -> None:
        self.submission = submission
        self.terms = terms
        self._options = options
        self._progress = progress
        self.is_published = terms.at is not None and terms.model.hint("turn.file_sha256") == submission.sha256
        """It is the very file that the turn trained on."""
        self.stated, self.shape_faults = submission.salvage(VERSIONS)
        self.kept, self.maybe_kept = self._trimmed()
        """The second are groups that we trim by a cap which the site does not state."""
        self.dropped = self._dropped_places()
        self.lost = frozenset(place for place in self.stated.lost if group_place(place) not in self.dropped)
        self.setting_faults = dict(setting_faults(self.stated.train))
        usable = {key: value for key, value in self.stated.train.items() if key not in self.setting_faults}
        self.settings = Document(submission.name, {"train": usable})
        self.values = terms.values(self.settings, options.overrides)
        self.recipe = Attempt(lambda: build_recipe(terms.blank, self.values))
        self.encoder = Attempt(self._encoder)
        self.tokenised = Attempt(lambda: self.tokenise(self.kept))
        self.rows = Attempt(self._rows)

    def _trimmed(self) -> tuple[list[Group], list[Group]]:
        groups, caps = self.stated.groups, self.terms.caps
        if self.is_published and (tasks := self.terms.model.hint("turn.tasks")):
            return groups[:tasks], []
        totals = list(accumulate(len(group.outputs) for group in groups))
        fitting = bisect_right(totals, caps.rollouts)
        kept = min(fitting, caps.prompts)
        return groups[:kept], groups[kept : fitting if caps.states_rollouts else None]

    def _dropped_places(self) -> set[str]:
        """Every group from the first that is trimmed, whether or not it could be read."""
        if len(self.kept) == len(self.stated.groups):
            return set()
        places = [f"groups[{place}]" for place in range(len(self.submission.data["groups"]))]
        return set(places[places.index(self.stated.groups[len(self.kept)].where) :])

    def output_cap(self) -> Stated:
        if "overlong_end" not in self.values:
            raise CannotRunError("no turn or manifest gives the output cap; give it with --set overlong_end=N")
        return self.values["overlong_end"]

    def _encoder(self) -> Encoder:
        if self.terms.head_id is None:
            raise CannotRunError("no file of the source names the head, so its tokenizer is not known")
        try:
            raw = find_tokenizer(self.terms.publisher, self.terms.blank, self._options.given.get("head"))
        except SourceError as error:
            raise CannotRunError(f"{error}; give --head") from None
        return Encoder(raw, "the head's tokenizer.json")

    def tokenise(self, stated: list[Group]) -> list[Tokenised]:
        if not self.kept:
            raise CannotRunError("no rollout is left to test")
        encoder = self.encoder()
        self._progress.start("Tokenising", len(stated))
        groups = []
        for group in stated:
            texts = [countable(text) for text in (PROMPT_TEMPLATE.format(group.prompt), *group.outputs)]
            encoded = encoder.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            prompt, *outputs = (np.array(each.ids, np.int32) for each in encoded)
            groups.append(Tokenised(group, prompt, outputs))
            self._progress.advance(1)
        return groups

    def _rows(self) -> list[Row]:
        require_whole(self.lost)
        if fault := next(iter(self.setting_faults.values()), None):
            raise CannotRunError(f"the recipe depends on {fault.where}, which {fault.complaint}")
        recipe, end = self.recipe(), self.encoder().end
        also_capped = self._options.overrides.get("also_capped")
        rows = []
        for number, each in enumerate(self.tokenised()):
            capped = [len(ids) >= recipe.overlong.end or 0 < len(ids) == also_capped for ids in each.outputs]
            targets = [ids if is_cut else np.append(ids, end) for ids, is_cut in zip(each.outputs, capped, strict=True)]
            rewards = list(map(recipe.overlong.reward, each.group.rewards or (), map(len, targets)))
            with np.errstate(over="ignore", invalid="ignore"):
                advantages = recipe.weighting.advantages(rewards)
            if not np.isfinite(advantages).all():
                raise RewardOverflowError(f"the rewards of {each.group.where} overflow fp32, so the batch has no step")
            for place, advantage in enumerate(advantages):
                tokens = TokenRow.of(each.prompt, targets[place])
                rows.append(Row(tokens, advantage, each.group.where_is(place), group=number, capped=capped[place]))
        return rows

    def plan(self) -> Plan:
        """No trainer has cut its derailed rows, so the loss finds them."""
        rows, recipe = self.rows(), self.recipe()
        weights = recipe.weighting.row_weights([len(row.tokens.targets) for row in rows])
        loss = replace(recipe.loss, finds_derails=True)
        return Plan(Weights(), [Stage(rows, loss, recipe.optimizer, minibatches=[list(enumerate(weights))])])
