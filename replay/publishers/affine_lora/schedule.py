"""An entry's batch as a plan: its stages, their rows in tokens, and the rows of each update."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from replay.audit.adaptation import Schedule
from replay.findings import Attempt
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.batch import rows as counted
from replay.publishers.affine_lora.batch.entered import EntryBatch
from replay.publishers.affine_lora.batch.settings import Stage as KeptStage
from replay.publishers.affine_lora.batch.settings import StageSettings
from replay.publishers.affine_lora.batch.tokens import Reading, chat_prompt
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.training import job_seed, recipe_of
from replay.training.derail import Derail
from replay.training.lora import dealt_passes
from replay.training.losses.dual_clip import Support
from replay.training.losses.support_and_sft import SupportAndSft
from replay.training.plan import Lora, Minibatch, Plan, Stage
from replay.training.rows import Row, TokenRow


def schedules_of(batch: EntryBatch) -> list[Attempt[Schedule]]:
    """One for each reading of the batch, the likeliest first."""
    return [Attempt(partial(_schedule, batch, reading)) for reading in batch.readings()]


def _schedule(batch: EntryBatch, read: Callable[[], Reading]) -> Schedule:
    kept, params, reading = batch.kept(), batch.files.params(), read()
    seed = job_seed(batch)
    stages = []
    row_numbers: dict[Row, int] = {}
    rows_before = 0
    by_stage = zip(kept.stages, counted.rows_of(kept, reading, params), recipe_of(batch).runs, strict=True)
    for index, (stage, its_rows, run) in enumerate(by_stage):
        active = dict(_active_rows(stage, its_rows, reading))
        row_numbers |= {row: rows_before + place for place, row in active.items()}
        rows_before += len(its_rows.rows)
        rows = list(active.values())
        minibatches = _minibatches(ids.stage_seed(seed, index) if kept.is_staged else seed, rows, stage.settings)
        stages.append(Stage(rows, _loss(params, stage.settings), run.adam, minibatches))
    return Schedule(reading.name, Plan(Lora(), stages), row_numbers)


def _active_rows(stage: KeptStage, its_rows: counted.StageRows, reading: Reading) -> Iterator[tuple[int, Row]]:
    """Each by its place in the stage. No other row is ever run, so no other is tokenised."""
    texts = [(group.prompt, output) for group in stage.groups for output in group.outputs]
    places = [place for place, row in enumerate(its_rows.rows) if row.is_active]
    problems = list(dict.fromkeys(texts[place][0] for place in places))
    chats = [chat_prompt(problem, system_turn=reading.has_system_turn) for problem in problems]
    prompts = dict(zip(problems, reading.encoder.ids(chats), strict=True))
    for place, output in zip(places, reading.encoder.ids([texts[place][1] for place in places]), strict=True):
        row = its_rows.rows[place]
        target = np.append(output, reading.encoder.end_of_turn())[: row.target.tokens]
        yield (
            place,
            Row(
                TokenRow.of(prompts[texts[place][0]], target),
                advantage=row.advantage or 0.0,
                origin=row.where,
                capped=row.target.is_capped,
                is_imitated=row.advantage is None,
            ),
        )


def _minibatches(seed: int, rows: list[Row], settings: StageSettings) -> list[Minibatch]:
    lengths = [len(row.tokens.targets) for row in rows]
    if settings.minibatches == 1:
        # A shuffle would only order the sum of rows of equal length.
        passes = [[sorted(range(len(rows)), key=lambda row: -lengths[row])]] * settings.steps if rows else []
    else:
        passes = list(islice(dealt_passes(seed, lengths, settings.minibatches), settings.steps))
    return [[(row, 1 / len(update)) for row in update] for updates in passes for update in updates]


def _loss(params: Params, settings: StageSettings) -> SupportAndSft:
    recipe = params.part("recipe")
    return SupportAndSft(
        clip_ratio=recipe["ppo_clip"],
        dual_clip=recipe["dual_clip"],
        support=Support(settings.sample_temperature, recipe["support_top_k"], recipe["support_top_p"]),
        derail=Derail(recipe["derail_window"], recipe["derail_threshold"], recipe["derail_tail"]),
        sft_weight=settings.sft_weight,
    )
