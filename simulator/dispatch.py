"""A batch as the coordinator admits it: miner documents for a native turn, or one free file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from simulator.batches import Task
from simulator.contract import ENVIRONMENT, Contract
from simulator.trainer import Rules
from simulator.wire import Json, Signer, compact, hashed, named

CONTRACT = {"version": "simulated-groups"}
CLASSES = {"correct": "positive", "wrong": "negative", "unresolved": "neutral"}
KNOBS: Json = {
    "adam_eps": 1e-8,
    "weight_decay": 0.01,
    "adv_center": "mean",
    "adv_clip": None,
    "clamp_mode": "per_tensor",
    "global_norm_cap": 1.0,
    "loss_agg": "seq_mean",
    **{f"lr_scale_{part}": 1.0 for part in ("attn", "mlp", "embed", "lm_head", "early", "late")},
}


@dataclass(frozen=True)
class Admitted:
    fields: Json
    """The parts of turn.json that depend on the kind of batch."""
    groups: list[Json]
    """The trainer's input."""
    files: dict[str, bytes]


def _group(task: Task, task_id: str, admission: str, with_rewards: bool) -> Json:
    rows = [
        {
            "nonce": nonce,
            "tokens": reply.tokens,
            "outcome": reply.outcome,
            "stop": "max_tokens" if reply.capped else "eos",
        }
        | ({"reward": reply.score} if with_rewards else {})
        for nonce, reply in enumerate(task.replies)
    ]
    return {"task_id": task_id, "prompt": task.prompt, "admission_sha256": admission, "trajectories": rows}


def native(
    tasks: list[Task], epoch: int, header: Json, signer: Signer, miner: str, contract: Contract | None = None
) -> Admitted:
    """Without a sampling contract, the documents have no receipts."""
    selected, groups, files = [], [], {}
    bound = {"epoch": header["epoch"], "checkpoint": header["checkpoint"]}
    for slot, task in enumerate(tasks):
        about = ENVIRONMENT | {"task_hash": hashed(task.text)}
        rollouts, results = [], []
        for nonce, reply in enumerate(task.replies):
            grade = {"classification": CLASSES[reply.outcome], "stop_reason": "budget" if reply.capped else "eos"}
            rollouts.append(
                {"seed": nonce, "turns": [grade | {"prompt": task.prompt, "output": reply.tokens, "text": reply.text}]}
            )
            result = grade | {"nonce": nonce, "reward": reply.score, "output_sha256": named(reply.tokens)}
            results.append(
                result | {"native_classification": grade["classification"], "done": True, "observations": []}
            )
        batch = bound | about | {"index": task.index, "rollouts": rollouts}
        document = bound | {"slot": slot, "miner": miner, "batch": batch}
        if contract:
            contract.stamp(document)
        raw = compact(document)
        url = f"/k1/turns/{epoch}/docs/{slot}-{hashed(raw)[:12]}.json"
        files[url[1:]] = raw
        selected.append(
            {"index": task.index, "miner": miner, "batch_sha256": named(batch)}
            | {"document": {"slot": slot, "sha256": hashed(raw), "url": url, "received_at": 1.0 + slot / len(tasks)}}
            | {"native_grades": {"task_hash": about["task_hash"], "prompt": task.prompt, "results": results}}
        )
        shared = {"prompt": task.prompt, "task_hash": about["task_hash"]}
        admission = bound | {
            "version": "affine-mimo-native-training-projection-v1",
            "document_sha256": hashed(raw),
            "contract_sha256": named(contract.group_contract if contract else CONTRACT),
            "trusted_prompt": task.prompt,
            "task": about | {"index": task.index},
            "native_results": [r | shared | {"output": x.tokens} for r, x in zip(results, task.replies, strict=True)],
        }
        groups.append(_group(task, named(about), named(admission), False))
    dispatch = {"header": header, "selected": selected, "signer": signer.public}
    return Admitted(
        {"dispatch": dispatch, "task_indices": sorted(task.index for task in tasks), "turn": {}}, groups, files
    )


def free_file(
    tasks: list[Task], epoch: int, header: Json, signer: Signer, seat: Json, rules: Rules, *, odd: bool = False
) -> Admitted:
    """An `odd` file is one that the validator only just accepts."""
    train = rules.miner
    kind, hotkey = "affine-batch-v2" if train else "affine-batch-v1", seat["hotkey"]
    texts = [{"prompt": t.text, "rollouts": [{"output": r.text, "reward": r.score} for r in t.replies]} for t in tasks]
    dropped = [{"prompt": "One too many.", "rollouts": [{"output": "?", "reward": 1e300}]}] if odd else []
    content = {"version": kind, "hotkey": hotkey, "groups": texts + dropped}
    raw = json.dumps(content | ({"train": dict(train)} if train else {})).encode()
    if odd:
        raw = raw.replace(b'"reward": ', b'"reward": 7, "reward": ', 1)
    counts = {"selected_task_count": len(tasks), "selected_rollout_count": sum(len(task.replies) for task in tasks)}
    header = (
        header | counts | {"version": "sn120-ff-dispatch-v1", "format": kind, "manifest_sha256": hashed(str(epoch))}
    )
    selected, groups = [], []
    for index, task in enumerate(tasks):
        about = {"epoch": header["epoch"], "hotkey": hotkey, "group_index": index, "prompt_sha256": hashed(task.text)}
        rows = [
            {"tokens": r.tokens, "reward": r.score, "stop": "max_tokens" if r.capped else "eos"} for r in task.replies
        ]
        document = about | {"version": "sn120-ff-group-v1", "checkpoint": header["checkpoint"]}
        sha = named(document | {"prompt_tokens": task.prompt, "rollouts": rows})
        pinned = {"key": f"docs/{sha}.json", "sha256": sha, "size": len(compact(rows))}
        selected.append({"index": index, "prompt_sha256": hashed(task.text), "rollouts": len(rows), "document": pinned})
        groups.append(_group(task, named(about | {"ff": "sn120-ff-dispatch-v1"}), sha, True))
    shown: Json = {"selected": selected} | ({"train": _signed_settings(rules)} if train else {})
    hidden = {
        "hotkey": hotkey,
        "uid": seat["uid"],
        "file_sha256": hashed(raw),
        "training_requires_sampling_audit": False,
    }
    envelope = signer.envelope(
        header | shown | hidden | {"snapshot_key": f"private/ff/v1/turns/{header['epoch']}/{hotkey}.json"}
    )
    shown |= {"header": header, "signer": signer.public, "signature": envelope["signature"]}
    url = f"/k1/turns/{epoch}/batch.json"
    fields = {"format": kind, "dispatch": shown | {"envelope_file_sha256": named(envelope)}}
    fields |= {"batch": {"published": True, "url": url}, "turn": {"file_sha256": hashed(raw), "file_bytes": len(raw)}}
    return Admitted(fields, groups, {url[1:]: raw})


def _signed_settings(rules: Rules) -> Json:
    """Every setting, with the defaults filled in."""
    defaults = {"kl": rules.kl, "lr": rules.lr, "step_mult": 1}
    return nested(defaults | KNOBS | dict(rules.miner)) | {"defaults": defaults, "given": sorted(rules.miner)}


def nested(train: Mapping[str, Any]) -> Json:
    top = {name: train[name] for name in ("kl", "lr", "step_mult") if name in train}
    return top | {"knobs": {name: value for name, value in train.items() if name not in top}}


def withhold(turn: Json) -> None:
    """What a RED free-file turn leaves out."""
    turn["batch"] = {"published": False}
    for key in ("selected", "signature", "train"):
        turn["dispatch"].pop(key, None)
    for key in ("trajectories", "admitted_groups", "input_documents_sha256", "data_sha256", "train_params"):
        turn["training"].pop(key, None)
