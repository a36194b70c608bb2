"""What a replay of one entry's training needs: its head, its schedule and what was published of the result."""

from contextlib import suppress
from functools import partial

from replay.audit.adaptation import Route, Training, WantedHead
from replay.errors import ReplayError
from replay.findings import Attempt
from replay.hashing import digest
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.batch.entered import EntryBatch
from replay.publishers.affine_lora.replies.kl import kl_claim
from replay.publishers.affine_lora.schedule import schedules_of
from replay.publishers.affine_lora.training import recipe_of
from replay.publishers.affine_lora.weights import Weights
from replay.trust import CannotRunError, is_absence, nothing_to_check


def training_of(batch: EntryBatch, weights: Weights, assumption: str | None) -> Training:
    """Nothing is read now."""
    route = Attempt(lambda: weights.route(batch.files.record["head_version_id"]))
    return Training(
        recipe=Attempt(partial(recipe_of, batch)),
        head=Attempt(partial(_trained_head, batch, weights, route)),
        route=route,
        schedules=Attempt(partial(schedules_of, batch)),
        stated_norms=Attempt(partial(_stated_norms, batch)),
        kl=Attempt(lambda: kl_claim(batch.files, batch.entry(), batch.encoder)),
        config=partial(_config, batch, weights),
        has_narrow_convolution=True,
        assumption=assumption,
    )


def _trained_head(batch: EntryBatch, weights: Weights, route: Attempt[Route]) -> WantedHead:
    """The master is needed for the fold and the KL anyway, so folding it again beats downloading the head too."""
    head = weights.head(batch.files.record["head_version_id"])
    wanted = partial(WantedHead, head, side_file=partial(weights.side_file, head), store=weights.site.store)
    if given := weights.given_head(head):
        return wanted(given)
    with suppress(ReplayError):
        source = weights.source(head.files)
        if not source.download_bytes or route.error:
            return wanted(source)
    if route.error:
        weights.refuse_other_given_head(head)
        reason = f"{route.error}; give it with --head, or a master with --master"
        raise CannotRunError(reason, absent=is_absence(route.error))
    return wanted(route())


def _stated_norms(batch: EntryBatch) -> dict[str, float]:
    row = batch.entry().row
    norms = {key: row[key] for key in ("step_norm", "norm_before_cap") if row.has(key)}
    if not norms and not batch.was_trained:
        raise nothing_to_check("this entry was never trained, so nothing is published to compare a replay with")
    if not norms:
        raise CannotRunError(f"{row.where('step_norm')} is missing")
    return norms


def _config(batch: EntryBatch, weights: Weights) -> bytes:
    shape = batch.kept().shape
    head = weights.head(batch.files.record["head_version_id"])
    return ids.canonical(
        {
            "base_model_name_or_path": digest(dict(head.files)),
            "bias": "none",
            "inference_mode": True,
            "lora_alpha": float(shape.alpha),
            "lora_dropout": 0.0,
            "peft_type": "LORA",
            "r": shape.rank,
            "target_modules": shape.target_modules,
            "task_type": "CAUSAL_LM",
        }
    )
