"""mining.json, and the signed chain from it to the head's files."""

from pathlib import Path

from simulator import dispatch, gates, report
from simulator.contract import Contract
from simulator.trainer import Rules
from simulator.wire import Json, Signer, compact, folder_hashes, named, write

RUN_ID = "simulated-run"
MAX_ROLLOUTS = 2000
DEADLINE = 900.0


def announcement(epoch: int, head: str, step: int, rules: Rules, last_rules: Rules, reference: str, era: str) -> Json:
    """As in the real run, the loss's scale is the turn before's, and the first gate's thresholds stay."""
    gate: Json = {"z_min": 0.0, "cap_hit_max": gates.CAP_MAX, "min_tasks": gates.MIN_TASKS}
    if era in "CD":
        gate |= {"cap_hit_max": 0.2, "min_tasks": 200}
        gate["heldout"] = {"from_epoch": epoch, "bar_z": 1.0, "z_inclusive": False}
    training = {
        "epoch_index": epoch,
        "head": {"checkpoint": head, "optimizer_step": step},
        "k1": {"caps": {"max_rollouts": MAX_ROLLOUTS, "min_tasks": 1, "rollouts_per_task": [1, 64]}},
        "loss": report.loss_settings(rules, reference) | {"loss_scale": last_rules.loss_scale},
        "optimizer": {
            "learning_rate": rules.lr,
            "tensor_relative_cap": rules.tensor_cap,
            "eps": 1e-8,
            "weight_decay": 0.01,
            "global_update_norm_cap": rules.norm_cap,
            "max_gradient_norm": rules.max_gradient_norm,
        },
        "promotion_gate": gate,
    }
    return {
        "run_id": RUN_ID,
        "current_url": "/open/current.json",
        "deadline": DEADLINE,
        "max_batches": MAX_ROLLOUTS,
        "max_output_tokens": rules.cap,
        "group_contract": dispatch.CONTRACT,
        "training": training,
    }


def with_contract(announced: Json, contract: Contract) -> Json:
    terms = {key: contract.opening()[key] for key in ("epoch", "max_batches", "sampling_contract", "group_contract")}
    return announced | terms | {"training": announced["training"] | {"sampling": contract.settings}}


def write_chain(
    site: Path, signer: Signer, folder: Path, parent: str, urls: Json, terms: Json, *, later_shape: bool
) -> None:
    """`terms` go into the opening. `later_shape` chooses the second form of the head's authorization."""
    head = {"id": folder.name, "files": folder_hashes(folder)}
    authorization = signer.envelope({"run_id": RUN_ID, "checkpoint": head, "input_checkpoint": parent})
    if later_shape:
        authorization = signer.hex_envelope({"run_id": RUN_ID, "checkpoint_id": folder.name})
    payload = terms | {"checkpoint": head | {"read_urls": urls}, "mimo_checkpoint_authorization": authorization}
    opening = signer.envelope(payload)
    write(site / "open/opening.json", compact(opening))
    current = {"checkpoint": folder.name, "manifest_url": "/open/opening.json", "manifest_sha256": named(opening)}
    current |= {"epoch": terms["epoch"]} if terms else {}
    write(site / "open/current.json", signer.envelope(current))
