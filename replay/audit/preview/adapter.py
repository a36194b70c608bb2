"""A proposed batch trained into an adapter: its tokens outside the support, its size and its KL."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import astuple, replace
from itertools import chain

import numpy as np

from replay import jsontext
from replay.audit.adaptation import Training
from replay.audit.adapter import saving
from replay.audit.adapter.costs import replay_bytes
from replay.audit.adapter.kl import CLEAR, standing_of
from replay.audit.adapter.models import Models
from replay.audit.adapter.opening import Opener, download_bytes
from replay.audit.adapter.retraining import Replay, with_seeded_start
from replay.audit.disk import Disk, require_disk
from replay.audit.options import Options
from replay.audit.preview.effect import Effect, RowSupport, check_support
from replay.audit.preview.proposal import AdapterWork
from replay.engine.engine import Engine
from replay.engine.memory import waves
from replay.errors import SourceError
from replay.findings import Attempt, Findings, check
from replay.hashing import digest, sha256
from replay.models.config import read_architecture
from replay.store.files import write_bytes
from replay.training.losses.support_and_sft import SupportAndSft
from replay.training.plan import Stage
from replay.trust import Basis, CannotRunError, skipped
from replay.wording import count

SCORED_AT_ONCE = 2**18
"""Tokens whose top logits are held in memory together: 60 MB with the live top-k."""


def train_adapter(work: AdapterWork, engine: Engine, options: Options, stack: ExitStack) -> Effect:
    """This is what takes hours."""
    settings = replace(engine.settings, narrow_convolution=work.training.has_narrow_convolution)
    engine = replace(engine, settings=settings)
    effect = Effect()
    trained = Attempt(lambda: _Trained(work, engine, options, stack))
    effect.checks.append(_check_step(trained, work, options, effect))
    if trained.error:
        effect.checks += [skipped(each, trained.error) for each in ("preview.support", "preview.kl")]
    else:
        effect.checks += [check_support(trained().support, effect), _check_kl(trained(), work, effect)]
    return effect


def _require_disk(training: Training, options: Options) -> None:
    wanted = training.head()
    try:
        model = read_architecture(jsontext.parse(wanted.side_file("config.json"), "config.json"), "config.json")
    except SourceError as error:
        raise CannotRunError(str(error)) from None
    disk = Disk(download_bytes(training.sources()), replay_bytes(training, model, options, measures_kl=True))
    require_disk(disk, wanted.store)


class _Trained:
    """Making one runs every update."""

    def __init__(self, work: AdapterWork, engine: Engine, options: Options, stack: ExitStack) -> None:
        training = work.training
        self.engine = engine
        self.recipe = training.recipe()
        self.plan = training.schedules()[0]().plan
        if not self.plan.updates:
            raise CannotRunError("no row of the batch carries a signal, so it has no update")
        _require_disk(training, options)
        self.models = Models(training, Opener(stack, engine.progress), engine.settings.cpu_threads, stack)
        workspace = stack.enter_context(engine.store.workspace())
        self._start = with_seeded_start(self.models.head(), self.recipe, workspace)
        self.replay = Replay(engine, self.plan, self._start, self.recipe, {}, stack)
        self.support = dict(chain.from_iterable(map(self._support_of_stage, range(len(self.plan.stages)))))
        self.adapter = self.replay.adapter()

    def _support_of_stage(self, number: int) -> list[tuple[str, RowSupport]]:
        """It is noted in the store, since a resumed run no longer has the adapter that an earlier stage began with."""
        key = digest([self.engine.key(self._start), self.plan.key, number])
        note = self.engine.store.folder("support") / key
        if not note.exists():
            self.replay.history(self.plan.stage_starts[number])
            counts = {where: astuple(row) for where, row in self._scored(self.plan.stages[number])}
            write_bytes(note, json.dumps(counts).encode())
        return [(where, RowSupport(*row)) for where, row in jsontext.load(note).items()]

    def _scored(self, stage: Stage) -> Iterator[tuple[str, RowSupport]]:
        loss = stage.loss
        assert isinstance(loss, SupportAndSft)
        model = self._start.with_tensors(self.replay.course.point.weights)
        rewarded = [row for row in stage.rows if not row.is_imitated]
        for wave in waves([len(row.tokens.tokens) for row in rewarded], 0, SCORED_AT_ONCE):
            rows = rewarded[wave.start : wave.stop]
            scored = self.engine.score(model, [row.tokens for row in rows], loss.readout, "Finding the support")
            for row, scores in zip(rows, scored, strict=True):
                tokens = len(row.tokens.targets)
                uncut = replace(row, capped=False)
                inside, counted = (
                    int(np.isfinite(loss.old_policy(each, scores).logq_K).sum()) for each in (uncut, row)
                )
                yield row.origin, RowSupport(tokens, tokens - inside, counted)


@check("preview.step", advice=True)
def _check_step(
    found: Findings, attempt: Attempt[_Trained], work: AdapterWork, options: Options, effect: Effect
) -> str:
    trained = attempt()
    before_cap = trained.replay.norm_before_cap()
    norm = min(before_cap, trained.recipe.norm_cap)
    history = trained.replay.history(trained.plan.updates)
    weights = saving.weights_file(trained.adapter)
    norms = {"step_norm": norm, "norm_before_cap": before_cap}
    effect.figures |= norms | {"losses": list(history.losses), "gradient_norms": list(history.gradient_norms)}
    first = {"objective_loss": history.losses[0], "preclip_gradient_norm": history.gradient_norms[0]}
    effect.sections["replay"] = {"checkpoint": sha256(weights), **first, **norms}
    if options.out:
        saving.save_adapter(weights, work.training.config(), options.out)
        effect.summary.append(f"The adapter is in {options.out}.")
    capped = f", capped from {before_cap:.6g}" if before_cap > norm else ""
    text = f"after {count(trained.plan.updates, 'update')} the adapter's norm is {norm:.6g}{capped}"
    if not norm:
        found.note(Basis.ODDITY, f"{text}: it changes nothing")
    elif norm < work.bars().least_norm:
        found.note(Basis.ODDITY, f"{text}, under min_step_norm ({work.bars().least_norm:g})")
    return text


@check("preview.kl", advice=True)
def _check_kl(found: Findings, trained: _Trained, work: AdapterWork, effect: Effect) -> str:
    """The publisher measures in bf16, whose rounding adds to a KL, so it is taken in two precisions."""
    sample, bars, engine = work.kl_sample(), work.bars(), trained.engine
    engines = engine, engine.in_precision(engine.settings.second_precision)
    with trained.models.folded(trained.adapter, engine) as candidate:
        ours = [trained.models.measure_kl(each, candidate, sample.replies) for each in engines]
    standings = [standing_of(bars, each.per_token, each.per_reply) for each in ours]
    effect.figures["kl"] = {
        "measured": [each.section() | {"standing": word} for each, word in zip(ours, standings, strict=True)],
        "replies": sample.origin,
        "published": sample.published,
        "floor": bars.floor or None,
        "reply_floor": bars.reply_floor or None,
        "ceiling": bars.ceiling if bars.ceiling < float("inf") else None,
    }
    measured = " and ".join(f"{each.per_token:.3g} in {each.precision}" for each in ours)
    published = "" if sample.published is None else f" (published: {sample.published:.3g})"
    text = f"its KL from the head for each token is {measured}{published}, on {sample.origin}; "
    if standings[0] == standings[1]:
        text += f"that is {standings[0]}"
    else:
        text += " and ".join(f"in {each.precision} it is {word}" for each, word in zip(ours, standings, strict=True))
    if set(standings) != {CLEAR}:
        found.note(Basis.ODDITY, text)
    return text
