"""The recipe that a turn declares, against what was signed or announced beforehand.

turn.json is written after the step and is not signed, so its recipe could have been chosen to fit
the result. There are two earlier witnesses. The manifests announce the trainer's values and the
gate's thresholds. A free file and its signed dispatch give the settings that the miner asked for.
"""

from typing import Any

from replay.findings import Findings, check, contrast
from replay.publishers.affine import real_run
from replay.publishers.affine.attestation import attest, self_declared
from replay.publishers.affine.gate.audit import threshold_values
from replay.publishers.affine.gate.records import Records
from replay.publishers.affine.manifest import announced_values
from replay.publishers.affine.turn.free_file import missing_settings
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.recipe import FIELDS, MINER_DEFAULTS, Stated, miner_settings
from replay.trust import Basis
from replay.wording import brief

_TRAINER_PATHS = {
    "kl": FIELDS["kl"],
    "token_budget": "training.microbatch.token_budget",
    "max_rows": "training.microbatch.max_rows",
}
"""Values that a manifest announces, and that are read from the turn rather than from our recipe."""
_SIZES_OF_STEP = ("lr", "tensor_cap", "norm_cap", "loss_scale", "max_gradient_norm")


@check("recipe.attested")
def recipe_attested(found: Findings, inputs: TurnInputs, gate: Records) -> str:
    """The declared recipe and thresholds agree with every witness that can be had."""
    turn = inputs.turn
    declared = _declared_values(inputs, gate)
    to_attest = dict(declared)
    if _applied_kl_was_announced(inputs):
        # The trainer's settings can be stale, which does no harm if the right value was applied.
        to_attest.pop("kl", None)
    if inputs.is_real and "top_k" in real_run.values_at(inputs.epoch) and "top_k" not in declared:
        found.note(Basis.INFERENCE, f"{turn.where('training.support_renorm')} is missing, against {real_run.TABLE}")

    attestation = attest(found, to_attest, gate)
    witnesses = attestation.witnesses
    settings_are_signed = _check_miner_settings(found, inputs, declared)
    inputs.recipe()  # Raises if the recipe is incomplete or unknown, so that it cannot pass.
    for name in _emptying_settings(inputs):
        if name in declared and name not in attestation.confirmed:
            setting = f"{declared[name].origin} is {brief(declared[name].value)}"
            found.note(Basis.UNEXPLAINED, f"{setting}, which nothing announced, and the step is empty")

    if not witnesses and not settings_are_signed:
        found.note(Basis.ODDITY, self_declared("the recipe is", inputs.epoch))
        return ""
    if not witnesses:
        return f"the miner's settings are those signed; {self_declared('the rest is', inputs.epoch)}"
    if settings_are_signed:
        witnesses = [*witnesses, "the signed dispatch"]
    return f"the recipe and thresholds agree with {' and '.join(witnesses)}"


def _emptying_settings(inputs: TurnInputs) -> list[str]:
    """The settings that may be why a step teaches nothing. A replay of such a step would confirm any batch."""
    turn = inputs.turn
    values = inputs.values
    names = [name for name in _SIZES_OF_STEP if values[name].value == 0]
    if turn.sgd.hint("projected_changed_elements") == 0 or turn.hint("candidate.id") == turn.hint("turn.head", ""):
        names += _SIZES_OF_STEP
        names += ["freeze"] if values["freeze"].value else []
    rows = turn.each("training.trajectories", optional=True)
    if inputs.recipe().loss.support and rows and not any(row.hint("support_logq_mean") for row in rows):
        # A token that is alone in its support has a log q of 0, and no gradient.
        names += ["top_k", "top_p", "temperature"]
    return names


def _declared_values(inputs: TurnInputs, gate: Records) -> dict[str, Stated]:
    """The recipe and the gate's thresholds, under the names by which manifests announce them."""
    turn = inputs.turn
    values = inputs.values | threshold_values(gate)
    # A manifest announces the trainer's own KL coefficient, which a miner may replace.
    values.pop("kl", None)
    for name, path in _TRAINER_PATHS.items():
        if turn.hint(path) is not None:
            values[name] = Stated(turn[path], turn.where(path))
    return values


def _applied_kl_was_announced(inputs: TurnInputs) -> bool:
    applied = inputs.values.get("kl")
    manifests = inputs.publisher.manifests_of(inputs.epoch)
    announced = [announced_values(manifest).get("kl") for manifest in manifests]
    if applied is None:
        return False
    return any(each is not None and each.value == applied.value for each in announced)


def _check_miner_settings(found: Findings, inputs: TurnInputs, declared: dict[str, Stated]) -> bool:
    """Whatever was applied must be what the miner asked for, or else the default.

    Returns whether the dispatch carries those settings and a signature.
    """
    turn = inputs.turn
    file = None
    signed = {}
    if turn.is_free_file:
        file = inputs.unverified_file.or_none()
        signed = miner_settings(turn.part("dispatch.train"))
    # The miner's own file outranks the dispatch's copy of it.
    asked = dict(signed)
    if file:
        asked |= miner_settings(file.part("train"))

    # A native miner can ask for nothing, so that request is known too.
    request_is_known = bool(signed or file or not turn.is_free_file)
    if request_is_known:
        defaults = {name: stated.value for name, stated in declared.items()} | MINER_DEFAULTS
        # A request with a setting left out may have asked for it.
        is_whole = bool(signed) and (file is not None or not missing_settings(turn.part("dispatch.train")))
        applied = miner_settings(turn.part("training.train_params"))
        recorded = miner_settings(turn.part("turn.train"))
        for settings in (signed, applied, recorded):
            _compare_with_request(found, settings, asked, defaults, is_signed=is_whole)
    _check_applied_kl(found, inputs, declared, is_signed=bool(signed))
    return bool(signed and turn.get("dispatch.signature"))


def _compare_with_request(
    found: Findings,
    settings: dict[str, Stated],
    asked: dict[str, Stated],
    defaults: dict[str, Any],
    *,
    is_signed: bool,
) -> None:
    """A setting that nobody asked for accuses only if the request was signed."""
    for name, stated in settings.items():
        if name in asked:
            witness = asked[name]
            if witness.value != stated.value:
                difference = contrast(stated.origin, witness.value, stated.value)
                found.note(Basis.RECORD, f"{difference}, by {witness.origin}")
        elif name in defaults and defaults[name] != stated.value:
            difference = contrast(stated.origin, defaults[name], stated.value)
            message = f"{difference}, which the miner did not ask for"
            found.note(Basis.RECORD if is_signed else Basis.UNEXPLAINED, message)


def _check_applied_kl(found: Findings, inputs: TurnInputs, declared: dict[str, Stated], *, is_signed: bool) -> None:
    """The KL coefficient that was applied is the miner's, or else the trainer's.

    The real run dropped the KL term on a known day. Elsewhere a dropped term is only a doubt,
    unless the turn overrides a signed request without saying so.
    """
    turn = inputs.turn
    params = turn.part("training.train_params")
    wanted = inputs.values.get("miner.kl") or declared.get("kl")
    applied = params.get("kl_applied")
    if wanted is None or applied is None or applied == wanted.value:
        return
    was_removed = applied == 0
    if was_removed and inputs.is_real and turn["decision.decided_at"] >= real_run.KL_REMOVED_AT:
        return
    admits_removal = params.has("kl_ignored")
    if was_removed and (admits_removal or not is_signed):
        found.field(params, "kl_applied", wanted.value, basis=Basis.UNEXPLAINED)
    else:
        found.field(params, "kl_applied", wanted.value)
