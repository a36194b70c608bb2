"""Whole runs for tests. Each takes `Run`'s options, and calls `after_round(run)` after every round that it closes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from simulator.rounds.conduct import Lie
from simulator.rounds.ids import round_name
from simulator.rounds.lies import LIES
from simulator.rounds.plans import Plan, entrants
from simulator.rounds.pool import PoolShape
from simulator.rounds.run import Run
from simulator.wire import Json

AfterRound = Callable[[Run], object] | None

PLAIN = (
    Plan(entrants("anchor_veto", "wins", "weak")),
    Plan(entrants("weak", "kl_floor", "cap_rate")),
    Plan(entrants("runner_up", "kl_ceiling", "wins"), stopped_at_limit=True, batch_format="v3"),
    Plan(entrants("wins", "duplicate", "errors"), retest="fails", batch_format="v4", stacked_manifest=True),
    Plan(entrants("weak", "recitation_veto")),
    Plan(entrants("weak", "weak"), failed_box=True),
)
LEFT_OPEN = Plan(entrants("weak", "weak"))
DEFERRED = (
    PLAIN[0],
    Plan(entrants("not_trained", "wins"), batch_format="v1"),
    replace(PLAIN[2], stopped_at_limit=False),
    PLAIN[3],
    PLAIN[4],
)
KING_PARAMS = {
    "crown_gate": None,
    "z_bar": 1.0,
    "z_crown": None,
    "eval_chunk_tasks": 12,
    "null_samples_per_task": None,
    "train_seed_scope": None,
    "confirm_next_round": None,
    "null_prune_from_round": None,
    "anchor_n": None,
    "anchor_min_scored": None,
    "min_kl_tok": None,
    "max_kl_tok": None,
    "recite_max_share": None,
    "irt_draw_rule": "fisher",
}
REAL_SIZE_PARAMS = {
    "n_tasks": 2000,
    "anchor_n": 300,
    "rotation_active_size": 10_000,
    "min_scored_tasks": 100,
    "anchor_min_scored": None,
    "eval_chunk_tasks": 500,
    "kl_rollouts": 128,
}


def _start(folder: Path, params: Json, options: Json) -> Run:
    """The caller's params overlay the history's."""
    overlaid: Json = {"params": params | (options.get("params") or {})}
    return Run(folder, **(options | overlaid))


def _play(run: Run, plans: Sequence[Plan], after_round: AfterRound, lie: Lie | str | None = None) -> Run:
    told = LIES[lie] if isinstance(lie, str) else lie
    for plan in plans:
        is_told = told is not None and told.is_told_in(round_name(len(run.rounds) + 1))
        run.publish(replace(plan, lie=told) if is_told else plan)
        if after_round:
            after_round(run)
    return run


def plain(folder: Path, lie: Lie | str | None = None, *, after_round: AfterRound = None, **options: Any) -> Run:
    """Winners in rounds 1, 3 and 4, of which 3 is not confirmed; null rounds 2 and 5; a failed box; an open round."""
    run = _play(Run(folder, **options), PLAIN, after_round, lie)
    run.open_round(LEFT_OPEN)
    return run


def deferred(folder: Path, lie: Lie | str | None = None, *, after_round: AfterRound = None, **options: Any) -> Run:
    """Under merge_after_confirm, with winners in rounds 1 to 4 and a null round 5.

    Round 3's winner fails its retest and never enters the head. Those of rounds 1 and 2 are merged in rounds that
    have winners of their own, so round 2's adapter is folded onto a head that it was not trained on.
    """
    return _play(_start(folder, {"merge_after_confirm": True}, options), DEFERRED, after_round, lie)


def reverted(folder: Path, *, after_round: AfterRound = None, **options: Any) -> Run:
    """`plain`, with a return to round 3's head before round 6. Round 4's winner stays paid."""
    run = _play(Run(folder, **options), PLAIN[:5], after_round)
    run.revert("r000003")
    _play(run, PLAIN[5:], after_round)
    run.open_round(LEFT_OPEN)
    return run


def old_gates(folder: Path, *, after_round: AfterRound = None, **options: Any) -> Run:
    """A `king` round in the old file shape, then a `field_median` round. Only the second's params stay published."""
    run = _start(folder, KING_PARAMS, options)
    _play(run, [Plan(entrants("dropped_early", "wins", "weak"), batch_format="v1", old_shape=True)], after_round)
    run.change_params(crown_gate="field_median", z_bar=1.5, train_seed_scope="round")
    return _play(run, [Plan(entrants("weak", "dropped_early", "wins", "weak"))], after_round)


def real_size(folder: Path, *, after_round: AfterRound = None, **options: Any) -> Run:
    """Two won rounds with the live counts of tasks, anchors and entries, on the tiny model and without reply files."""
    run = _start(folder, REAL_SIZE_PARAMS, {"pool_shape": PoolShape(retired=3000, preamble_words=33)} | options)
    plan = Plan(entrants("weak", "runner_up", "anchor_veto", "wins", "kl_floor", "weak"), replies=False)
    return _play(run, [plan, plan], after_round)


def long_run(folder: Path, rounds: int, win_every: int = 10) -> Run:
    """Rounds of one entry and no reply files, which are quick to make. None is taken down."""
    run = Run(folder)
    for number in range(1, rounds + 1):
        run.publish(Plan(entrants("wins" if number % win_every == 0 else "weak"), replies=False))
    return run
