"""Depth `full` of a step that trains an adapter: the first update, then the rest, the comparison and the KL."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from replay.audit.adaptation import Training
from replay.audit.adapter import figures, saving
from replay.audit.adapter.agreement import Agreement, compare, what_it_vouches_for
from replay.audit.adapter.kl import Measured, compare_kl
from replay.audit.adapter.models import Models
from replay.audit.adapter.opening import Opener
from replay.audit.adapter.products import Published
from replay.audit.adapter.readings import Readings
from replay.audit.adapter.retraining import Replay, Retraining
from replay.audit.adapter.sections import training_sections
from replay.audit.options import Options
from replay.engine import machine
from replay.engine.engine import Engine
from replay.findings import CANNOT_RUN, Attempt, Findings, check
from replay.hashing import sha256
from replay.models.model import Model
from replay.store.store import Store
from replay.trust import CannotRunError, Check, resting_on
from replay.wording import count, sentence


@dataclass
class Result:
    checks: list[Check] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    sections: dict[str, Any] = field(default_factory=dict)
    is_reproduced: bool = False


class TrainingAudit:
    """`published` is None for an entry whose adapter is private."""

    def __init__(
        self,
        training: Training,
        published: Attempt[Published] | None,
        options: Options,
        store: Store,
        opener: Opener,
        stack: ExitStack,
    ) -> None:
        settings = replace(options.settings, narrow_convolution=training.has_narrow_convolution)
        machine.prototype(settings)  # A device that is not there is the user's slip, and ends the audit now.
        self._training = training
        self._published = published
        self._options = options
        self._engine = Engine(settings, store, opener.progress)
        self._models = Models(training, opener, settings.cpu_threads, stack)
        self._claims = winner.claims if published and (winner := published.or_none()) else None
        self._readings = Attempt(lambda: Readings(training, self._models.head(), self._claims, self._engine, stack))
        self._run: Retraining | None = None
        self._agreement: Agreement | None = None
        self._result = Result()

    def judge(self) -> Result:
        """This is what takes hours."""
        result = self._result
        if self._published:
            main = check("replay.training")(self._compare_adapters)()
        else:
            main = check("replay.step_norm")(self._compare_norms)()
        if self._options.out:
            self._save()
        if run := self._run:
            advice = [
                figures.check_first_update(run, self._claims),
                figures.check_gradient_norms(run, self._claims, max(run.first.reached, 1)),
            ]
            result.checks += advice if self._published else []
        kl = check("replay.kl")(self._compare_kl)()
        result.checks += resting_on(self._training.assumption, [main, kl])
        result.summary += [sentence(kl.detail)] if kl.status == "pass" else []
        if run:
            ours = training_sections(run, self._claims, self._agreement)
            if ours and "replay" in result.sections:
                ours["replay"] |= result.sections["replay"]
            result.sections |= ours
        return result

    def _whole(self, run: Retraining) -> Retraining:
        """Raises CannotRunError, once the updates asked for are done, if they are not all."""
        self._run = run
        wanted, total = self._options.updates, run.plan.updates
        if wanted is not None and wanted < total:
            run.first.history(wanted)
            self._result.summary.append(figures.first_update_news(run, self._claims))
            raise CannotRunError(
                f"stopped after {wanted:,} of {total:,} updates, and only a whole replay can be compared; "
                "leave out --updates to go on from here"
            )
        weights = saving.weights_file(run.first.adapter())
        norm = run.first.norm_before_cap()
        norms = {"norm_before_cap": norm, "step_norm": min(norm, run.recipe.norm_cap)}
        self._result.sections["replay"] = {"checkpoint": sha256(weights), **norms}
        return run

    def _compare_adapters(self, found: Findings) -> str:
        """The winner's adapter is the one that its batch gives."""
        assert self._published is not None
        published = self._published()
        tried: list[tuple[Agreement, Findings, Retraining]] = []
        for run in self._readings():
            findings = Findings()
            tried.append((compare(findings, self._whole(run), published.adapter), findings, run))
            # Only a reading that brings us nearer can excuse what another accuses of.
            agreement, findings, run = min(tried, key=lambda each: each[0].found.whole.distance)
            if not findings.contradictions:
                break
        if run is not self._run:
            self._whole(run)
        self._agreement = agreement
        reading = "" if run is self._readings().likeliest else f"with {run.schedule.reading}, "
        found.take(findings, reading)
        text = f"{reading}after {count(run.plan.updates, 'update')}, {agreement.figures}"
        if not found.all:
            news = f"The winner's adapter follows from its batch: {text}. B·A is its change to the weights."
            self._result.summary += [news, what_it_vouches_for(run, agreement)]
            self._result.is_reproduced = self._result.sections["replay"]["checkpoint"] == published.weights_sha256
        return text

    def _compare_norms(self, found: Findings) -> str:
        """A private adapter has the published size."""
        self._training.stated_norms()
        # A norm hardly depends on the tokens, so another reading would not change it.
        text = figures.compare_step_norm(found, self._whole(self._readings().likeliest), self._training)
        if not found.all:
            self._result.summary.append(f"{sentence(text)} That tests the rate and the updates, not the rows.")
        return text

    def _save(self) -> None:
        """An adapter that is lost or private can be replayed all the same."""
        out = self._options.out
        assert out is not None
        try:
            run = self._run or self._whole(self._readings().likeliest)
            saving.save_adapter(saving.weights_file(run.first.adapter()), self._training.config(), out)
        except CANNOT_RUN as error:
            self._result.summary.append(f"Nothing was written to {out}: {error}.")
        else:
            self._result.summary.append(f"Our {run.first.precision} replay's adapter is in {out}.")

    def _compare_kl(self, found: Findings) -> str:
        """The published KL is that of the adapter on its own replies."""
        claim = self._training.kl()
        with ExitStack() as stack:
            measures = self._of_winner(stack) if self._published else self._of_replays()
            text, ours = compare_kl(found, claim, measures, is_own_adapter=bool(self._published))
        self._result.sections["kl"] = {"published": claim.per_token, "measured": [each.section() for each in ours]}
        return text

    def _of_winner(self, stack: ExitStack) -> list[Callable[[], Measured]]:
        assert self._published is not None
        candidate = stack.enter_context(self._models.candidate(self._published().low_rank, self._engine))
        engines = self._engine, self._engine.in_precision(self._engine.settings.second_precision)
        return [partial(self._measure, engine, candidate) for engine in engines]

    def _of_replays(self) -> list[Callable[[], Measured]]:
        """Each replay's adapter is measured in its own precision."""
        run = self._run
        if run is None or run.first.reached < run.plan.updates:
            raise CannotRunError("the entry's adapter is private, and only a whole replay can stand in for it")

        def measure(replay: Replay) -> Measured:
            with self._models.folded(replay.adapter(), self._engine) as candidate:
                return self._measure(replay.engine, candidate)

        return [lambda: measure(run.first), lambda: measure(run.second())]

    def _measure(self, engine: Engine, candidate: Model) -> Measured:
        return self._models.measure_kl(engine, candidate, self._training.kl().replies)
