"""An adapter's three files."""

from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors.torch import save

from simulator.rounds.arithmetic import Arithmetic
from simulator.rounds.conduct import Lie
from simulator.rounds.filesets import FileSet
from simulator.rounds.jobs import Job
from simulator.rounds.network import Factors
from simulator.rounds.training import Trained, step_norm, train
from simulator.wire import Json, compact

DEFAULT_EPS = 1e-8


@dataclass(frozen=True)
class Adapter:
    files: FileSet
    factors: Factors
    rank: int
    alpha: float
    report: Json


def _shape(job: Job) -> Json:
    return {
        "rank": job.rank,
        "alpha": job.alpha,
        "max_grad_norm": job.objective.max_grad_norm,
        "global_norm_cap": job.norm_cap,
    }


def _flat_fields(job: Job, trained: Trained) -> Json:
    values = asdict(job.stages[0].settings) | _shape(job)
    del values["sft_weight"]
    if values["minibatches"] == 1:
        del values["minibatches"]
    if values["adam_eps"] == DEFAULT_EPS:
        del values["adam_eps"]
    return {"recipe_values": values, "trained_tokens": trained.tokens[0]}


def _staged_fields(job: Job, trained: Trained) -> Json:
    stages: list[Json] = [
        {
            "index": index,
            "seed": stage.seed,
            "rows": len(stage.rows),
            "steps": stage.settings.steps,
            "updates": len(updates),
            "trained_tokens": updates[-1].tokens,
            "recipe": asdict(stage.settings),
        }
        for index, (stage, updates) in enumerate(zip(job.stages, trained.updates, strict=True))
    ]
    return {
        "stages": stages,
        "recipe_values": {"top_level_shape": _shape(job), "stages": [stage["recipe"] for stage in stages]},
        "trained_tokens": stages[-1]["trained_tokens"],
    }


def _report(job: Job, trained: Trained, norm_before_cap: float) -> Json:
    updates = [update for stage in trained.updates for update in stage]
    rows = [row for stage in job.stages for row in stage.rows]
    eps = "eps 1e-8" if job.stages[0].settings.adam_eps == DEFAULT_EPS else "eps from recipe (default 1e-8)"
    return (_staged_fields if job.staged else _flat_fields)(job, trained) | {
        "seed": job.seed,
        "losses": [update.loss for update in updates],
        "grad_norms": [update.grad_norm for update in updates],
        "rows": len(rows),
        "truncated_rows": sum(row.truncated for row in rows),
        "dropped_rows": 0,
        "step_norm_before_cap": norm_before_cap,
        "step_norm": norm_before_cap if job.norm_cap is None else min(norm_before_cap, job.norm_cap),
        "optimizer": f"adam, fresh per LoRA, betas 0.9/0.999, {eps}, weight decay 0",
    }


def _config(job: Job, base_hash: str) -> Json:
    return {
        "base_model_name_or_path": base_hash,
        "bias": "none",
        "inference_mode": True,
        "lora_alpha": job.alpha,
        "lora_dropout": 0.0,
        "peft_type": "LORA",
        "r": job.rank,
        "target_modules": list(job.targets),
        "task_type": "CAUSAL_LM",
    }


def make_adapter(head_folder: Path, base_hash: str, job: Job, arithmetic: Arithmetic, lie: Lie) -> Adapter:
    """Train and pack. Whatever the lie does to training, the report is the honest run's, with the true norms."""
    honest = train(head_folder, base_hash, job, arithmetic)
    job_run = lie.job(job)
    trained = train(head_folder, base_hash, job_run, arithmetic)
    factors = lie.factors(trained.factors, job)
    norm = trained.norm_before_cap
    if factors is not trained.factors:
        norm = step_norm(factors, job_run.alpha / job_run.rank)
    tensors = {}
    for name, (a, b) in factors.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = a
        tensors[f"base_model.model.{name}.lora_B.weight"] = b
    report = lie.report(_report(job, honest, norm))
    contents = {
        "adapter_model.safetensors": save(tensors),
        "adapter_config.json": compact(lie.config(_config(job_run, base_hash))),
        "train_report.json": compact(report),
    }
    return Adapter(FileSet(contents), factors, job_run.rank, job_run.alpha, report)
