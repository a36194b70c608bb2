"""The rules of a run, at toy size, and their hashes."""

from simulator.models import VOCABULARY
from simulator.wire import Json, hashed, named

SYSTEM_TEXT = (
    "Solve the math problem. Reason step by step in plain text, then end your response with the final answer in "
    "`\\boxed{}`. Emit exactly one `\\boxed{}` block and nothing after it."
)
DEFAULT_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
LINEAR_ATTENTION_TARGETS = ("in_proj_qkv", "in_proj_z", "out_proj")
TARGET_CHOICES = DEFAULT_TARGETS + LINEAR_ATTENTION_TARGETS
OUTPUT_CAP = 112
CONTEXT_CAP = 1024


def _bound(key: str, low: float, high: float, *, integer: bool = False, choices: tuple[str, ...] = ()) -> Json:
    return {
        "key": key,
        "low": float(low),
        "high": float(high),
        "integer": integer,
        "choices": list(choices),
        "decided": True,
    }


def _recipe() -> Json:
    return {
        "method": "grpo-lora",
        "code_digest": "cac896e4" + hashed("simulated trainer")[8:],
        "image_digests": [hashed("simulated image")],
        "rank": 16,
        "alpha": 32.0,
        "dropout": 0.0,
        "kl": 0.0,
        "target_modules": list(DEFAULT_TARGETS),
        "lora_lr": 1e-5,
        "steps": 1,
        "group_size": 0,
        "sample_temperature": 1.0,
        "sft_weight": 1.0,
        "max_grad_norm": 1.0,
        "global_norm_cap": 1e6,
        "ppo_clip": 0.2,
        "dual_clip": 3.0,
        # A random model is near uniform, so a narrower support would leave most tokens without a gradient.
        "support_top_k": VOCABULARY,
        "support_top_p": 0.9999,
        "derail_window": 32,
        "derail_threshold": -3.0,
        "derail_tail": 64,
        "train_max_output_tokens": OUTPUT_CAP,
        "train_max_context_tokens": CONTEXT_CAP,
        "miner_bounds": [
            _bound("lora_lr", 1e-6, 1e-2),
            _bound("adam_eps", 1e-10, 1e-4),
            _bound("steps", 1, 64, integer=True),
            _bound("minibatches", 1, 2000, integer=True),
            _bound("group_size", 2, 64, integer=True),
            _bound("sample_temperature", 0.5, 1.5),
            _bound("rank", 8, 64, integer=True),
            _bound("alpha", 8, 128),
            _bound("target_modules", 0, 0, choices=TARGET_CHOICES),
            _bound("global_norm_cap", 0.01, 1e6),
            _bound("sft_weight", 0, 1),
        ],
    }


JUDGING: Json = {
    "n_tasks": 48,
    "min_scored_tasks": 20,
    "eval_chunk_tasks": 15,
    "samples_per_task": 1,
    "null_samples_per_task": 2,
    "crown_gate": "argmax_symmetric",
    "z_bar": 0.5,
    "z_crown": 1.5,
    "z_field_bar": 0.0,
    "looks": [0.25, 0.5, 1.0],
    "drop_alpha": 0.05,
    "cap_hit_floor": 0.33,
    "cap_hit_margin": 0.02,
    "min_cover": 0.95,
    "anchor_n": 12,
    "anchor_min_scored": 8,
    "min_kl_tok": 1e-8,
    "max_kl_tok": 0.25,
    "kl_rollouts": 4,
    "kl_max_tokens": 64,
    "min_step_norm": 0.0,
    "recite_max_share": 0.05,
    "confirm_next_round": True,
    "kings_window": 10,
    "null_prune_from_round": "r000002",
    "irt_draw_rule": "sqrt_fisher",
    "irt_explore_frac": 0.1,
    "rotation_active_size": 120,
    "rotation_enabled": True,
    "rotation_rule": "info",
}
ADMISSION: Json = {
    "max_batch_bytes": 2**20,
    "max_prompts": 100,
    "max_rollouts": 400,
    "max_stages": 5,
    "max_output_tokens": OUTPUT_CAP,
    "max_context_tokens": CONTEXT_CAP,
    "min_reasoning_tokens": 16,
    "max_answer_only_frac": 0.05,
    "reasoning_token_share": 0.5,
    "max_answer_repeat_count": 32,
    "max_answer_repeat_frac": 0.1,
    "min_signal_rollouts": 1,
    "max_train_token_steps": 7000,
    "reward_tolerance": 0.0,
    "min_pool_prompt_frac": 0.0,
    "train_seed_scope": "round",
}
# Hashed with the rest, and otherwise without effect here.
OPERATIONS: Json = {
    "apply_max_attempts": 3,
    "apply_retry_s": 60,
    "batch_cap": 6,
    "budget_usd_per_hour": 20.0,
    "burn_uid": 0,
    "calibration_tol": 0.01,
    "dedup_cos_own_seed": 0.01,
    "dedup_cos_shared_seed": 0.2,
    "dedup_enabled": True,
    "dedup_rollout_overlap": 0.5,
    "dtype": "bfloat16",
    "env": "math",
    "env_pin": "",
    "eval_merged": True,
    "eval_time_budget_s": 3000,
    "fold_every_k": 1,
    "irt_middle_band": [0.25, 0.75],
    "kv_cache_dtype": "auto",
    "lease_timeout_s": 7000,
    "max_infra_attempts": 2,
    "max_loras_per_box": 8,
    "max_num_seqs": 16,
    "n_gpus": 1,
    "n_min_start": 1,
    "netuid": 120,
    "promote_reserve_s": 400,
    "round_time_limit_s": 6600,
    "squat_age_factor": 3.0,
    "squat_min_wait_s": 7200,
    "temperature": 1.0,
    "top_k": 20,
    "top_p": 0.95,
    "train_time_budget_s": 1800,
    "weights_cadence_s": 3600,
    "weights_rate_limit_blocks": 100,
}
# Overlays: the live sampling support, admission that lets a large batch through, and no KL rule.
LIVE_SUPPORT: Json = {"support_top_k": 20, "support_top_p": 0.95}
ROOMY_ADMISSION: Json = {
    "max_batch_bytes": 2**29,
    "max_prompts": 20_000,
    "max_rollouts": 20_000,
    "max_train_token_steps": 22_130_000,
}
NO_KL_RULE: Json = {"min_kl_tok": None, "max_kl_tok": None}


def default_params() -> Json:
    return JUDGING | ADMISSION | OPERATIONS | {"recipe": _recipe()}


def changed(params: Json, values: Json) -> Json:
    """A value of None removes its key. `recipe` is changed key by key, in the same way."""
    result = {key: value for key, value in (params | values).items() if value is not None}
    if "recipe" in values:
        result["recipe"] = changed(params["recipe"], values["recipe"])
    return result


def _without_default(values: Json, key: str, default: float) -> Json:
    return {name: value for name, value in values.items() if (name, value) != (key, default)}


def recipe_id(params: Json) -> str:
    return named(_without_default(params["recipe"], "sft_weight", 1.0))


def params_hash(params: Json) -> str:
    recipe = _without_default(params["recipe"], "sft_weight", 1.0)
    return named(_without_default(params, "max_stages", 5) | {"recipe": recipe})
