"""Each rule of admission, applied to a proposed batch."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from replay.audit.preview.rules import Rule, Ruling, Violation, apply_rule
from replay.publishers.affine_lora.batch import limits
from replay.publishers.affine_lora.batch.rewards import Grading
from replay.publishers.affine_lora.batch.rows import StageRows
from replay.publishers.affine_lora.batch.settings import trim_faults
from replay.publishers.affine_lora.params import READ_TRAINER, Params
from replay.publishers.affine_lora.preview import pool_rules
from replay.publishers.affine_lora.preview.batch import ProposedBatch
from replay.publishers.affine_lora.replies.graders import Grader
from replay.publishers.batch_shape import text_faults
from replay.publishers.submission import among_readable, hotkey_faults, require_whole
from replay.trust import Basis, CannotRunError, nothing_to_check

TokenRule = Callable[[list[StageRows], Params], Iterable[Violation]]

_OF_SIGNAL = ("group_size", "sft_weight")
"""The settings that decide which rows are trained on."""
OF_COST = ("steps", *_OF_SIGNAL)


def require_settings(batch: ProposedBatch, keys: Iterable[str]) -> None:
    """Raises CannotRunError if one of them is refused, so that a default stands in for it."""
    for fault in batch.sifted().faults:
        if fault.where.rpartition(".")[2] in keys:
            raise CannotRunError(f"it depends on {fault.where}, which is refused")


def admission_rulings(batch: ProposedBatch, hotkey: str | None, grader: Grader) -> list[Ruling]:
    rules = _Rules(batch)
    hotkey = hotkey or (batch.listed.row.hint("hotkey") if batch.listed else None)
    grades = partial(pool_rules.reward_faults, batch, Grading(batch, grader))
    table: list[tuple[str, str, Rule]] = [
        ("protocol", "the params and the trainer are of a kind that we know", rules.protocol),
        ("file", f"its {batch.size:,} bytes are UTF-8, and within the limit", rules.file),
        ("shape", f"it is a well-formed {batch.salvaged.version}", lambda: batch.shape_faults),
        ("hotkey", "the file has the miner's hotkey", partial(hotkey_faults, batch.salvaged, hotkey)),
        ("settings", "its stages and settings are within their bounds", rules.settings),
        ("trim", "something is left after the trim", rules.trim),
        ("text", "no text holds a control token or a lone surrogate", rules.text),
        ("lengths", "every output fits the cap and the context", partial(rules.on_rows, limits.length_faults)),
        ("reasoning", "enough of the text is reasoning", partial(rules.on_whole, limits.reasoning_faults)),
        ("answers", "no answer is repeated too often", rules.answers),
        ("sft", "every SFT output has tokens, and room to end", rules.sft),
        ("signal", "enough rows carry a signal, and some in each stage", rules.signal),
        ("cost", "it is within the budget", rules.cost),
        ("tasks", "enough prompts, and every SFT row's, are known tasks", partial(pool_rules.task_faults, batch)),
        ("rewards", "every known task's rewards are its grades", partial(rules.on_rows, grades)),
    ]
    params = batch.files.params.or_none()
    unknown = (params.unknown_trainer or params.unknown_rules) if params else None
    return [apply_rule(f"admission.{name}", holds, rule, unknown) for name, holds, rule in table]


class _Rules:
    """A rule on the batch as a whole is not tested while part of the file is unreadable, or it could be wrong."""

    def __init__(self, batch: ProposedBatch) -> None:
        self._batch = batch
        self._params = batch.files.params
        self._lost = batch.salvaged.lost

    def read(self, rule: TokenRule) -> list[Violation]:
        """What another reading of the tokens would excuse is only a doubt."""

        def is_broken(stages: list[StageRows]) -> bool:
            return any(each.refuses for each in rule(stages, self._params()))

        violations = list(rule(self._batch.rows(), self._params()))
        if any(each.refuses for each in violations) and (other := self._batch.excusing_reading(is_broken)):
            return [each.doubted(f"unless the trainer uses {other}") for each in violations]
        return violations

    def on_rows(self, rule: TokenRule) -> Iterator[Violation]:
        return among_readable(self.read(rule), self._lost)

    def on_whole(self, rule: TokenRule) -> list[Violation]:
        require_whole(self._lost)
        return self.read(rule)

    def protocol(self) -> Iterator[Violation]:
        params = self._params()
        if unknown := params.unknown_trainer or params.unknown_rules:
            yield Violation("", f"{unknown}, so there may be rules that were not tested", Basis.INFERENCE)
        elif self._batch.salvaged.is_staged and not params["recipe.code_digest"].startswith(READ_TRAINER):
            yield Violation("version", "has stages, which this earlier trainer may not have taken", Basis.INFERENCE)

    def file(self) -> Iterator[Violation]:
        yield from self._batch.submission.encoding_faults()
        yield from limits.size_faults(self._batch.size, self._params())

    def settings(self) -> Iterator[Violation]:
        sifted = self._batch.sifted()
        yield from sifted.faults
        yield from limits.norm_cap_faults(sifted.kept, self._params())

    def trim(self) -> Iterator[Violation]:
        if not self._batch.salvaged.groups:
            require_whole(self._lost)
        return trim_faults(self._batch.sifted().kept)

    def text(self) -> Iterator[Violation]:
        yield from text_faults(self._batch.kept().groups)
        require_whole(self._lost)

    def answers(self) -> Iterator[Violation]:
        require_whole(self._lost)
        return limits.answer_faults(self._batch.kept(), self._params())

    def sft(self) -> Iterator[Violation]:
        if all(group.rewards is not None for group in self._batch.kept().groups):
            raise nothing_to_check("it has no SFT row")
        return self.on_rows(limits.sft_faults)

    def signal(self) -> list[Violation]:
        if not self._params().has("min_signal_rollouts"):
            raise nothing_to_check("these params have no such rule")
        require_settings(self._batch, _OF_SIGNAL)
        return self.on_whole(limits.signal_faults)

    def cost(self) -> list[Violation]:
        if not self._params()["max_train_token_steps"]:
            raise nothing_to_check("these params set no budget")
        require_settings(self._batch, OF_COST)
        return self.on_whole(partial(limits.cost_faults, is_staged=self._batch.salvaged.is_staged))
