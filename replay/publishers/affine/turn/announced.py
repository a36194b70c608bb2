"""The recipe that a turn declares, against what was signed or announced beforehand."""

from replay.findings import Findings, check, contrast
from replay.publishers.affine import real_run
from replay.publishers.affine.attestation import attest, self_declared
from replay.publishers.affine.gate.audit import threshold_values
from replay.publishers.affine.gate.records import Records
from replay.publishers.affine.manifest import announced_values
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.recipe import FIELDS, MINER_DEFAULTS, Stated, miner_settings


@check("recipe.attested")
def recipe_attested(found: Findings, case: TurnInputs, gate: Records) -> str:
    turn, values = case.turn, case.values | threshold_values(gate)
    # A manifest announces the trainer's own KL coefficient, which a miner may replace.
    paths = {"kl": FIELDS["kl"], **{name: f"training.microbatch.{name}" for name in ("token_budget", "max_rows")}}
    values.pop("kl", None)
    values |= {name: Stated(turn[path], turn.where(path)) for name, path in paths.items() if turn.get(path) is not None}
    applied = case.values.get("kl")
    announced = [announced_values(each).get("kl") for each in case.publisher.manifests_of(case.epoch)]
    is_applied = applied is not None and any(each and each.value == applied.value for each in announced)
    if case.is_real and "top_k" in real_run.values_at(case.epoch) and "top_k" not in values:
        found.doubts.append(f"{turn.where('training.support_renorm')} is missing, against {real_run.TABLE}")
    attested = {name: stated for name, stated in values.items() if name != "kl" or not is_applied}
    witnesses = attest(found, attested, case.publisher, case.epoch, turn.run_id)
    signed = _miner_settings(found, case, values)
    if not witnesses and not signed:
        found.warnings.append(self_declared("the recipe is", case.epoch))
    case.recipe()
    if not witnesses:
        return f"the miner's settings are those signed; {self_declared('the rest is', case.epoch)}"
    return f"the recipe and thresholds agree with {' and '.join(witnesses + ['the signed dispatch'] * signed)}"


def _miner_settings(found: Findings, case: TurnInputs, trainer: dict[str, Stated]) -> bool:
    """Whatever was applied must be what the miner asked for, or else the default. Returns whether that was signed."""
    turn = case.turn
    file = case.miner_file.or_none() if turn.is_free_file else None
    signed = miner_settings(turn.part("dispatch.train")) if turn.is_free_file else {}
    asked = miner_settings(file.part("train")) if file else {}
    defaults = {name: stated.value for name, stated in trainer.items()} | MINER_DEFAULTS
    is_known = bool(signed or file or not turn.is_free_file)
    applied = turn.part("training.train_params")
    for settings in (signed, miner_settings(applied), miner_settings(turn.part("turn.train"))):
        for name, stated in settings.items() if is_known else ():
            if witness := asked.get(name) or signed.get(name):
                if witness.value != stated.value:
                    found.failures.append(
                        f"{contrast(stated.origin, witness.value, stated.value)}, by {witness.origin}"
                    )
            elif name in defaults and defaults[name] != stated.value:
                unasked = f"{contrast(stated.origin, defaults[name], stated.value)}, which the miner did not ask for"
                (found.failures if signed else found.doubts).append(unasked)
    wanted = case.values.get("miner.kl") or trainer.get("kl")
    if wanted and applied.get("kl_applied", wanted.value) != wanted.value:
        removed = applied["kl_applied"] == 0
        if not (removed and case.is_real and turn.get("decision.decided_at", 0) >= real_run.KL_REMOVED_AT):
            declared = removed and (applied.get("kl_ignored") is not None or not signed)
            found.field(applied, "kl_applied", wanted.value, into=found.doubts if declared else None)
    return bool(signed and turn.get("dispatch.signature"))
