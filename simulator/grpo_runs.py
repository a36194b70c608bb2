"""Honest runs of TRL that an audit must pass, and bugs to plant in a trainer that it must name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from simulator.grpo import LORA, GrpoRun

FP32 = {"bf16": False}
MOVING = {"learning_rate": 3e-3, "max_steps": 3}
"""Fast enough for ratios to reach the clip, and for the policy to leave its reference."""
OFF_POLICY = MOVING | {"num_iterations": 2, "beta": 0.04, "temperature": 0.8, "weight_decay": 0.1}
LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "vespo", "sapo")
FINER = GrpoRun({"beta": 0.04, "learning_rate": 1e-4, "max_steps": 3}, dtype="bfloat16")
"""FINER-SQL's: bf16 weights, a KL term, and the default loss."""

ON_EVERY_VERSION = {
    "defaults": GrpoRun(),
    "fp32": GrpoRun(FP32 | MOVING),
    "FINER-SQL's settings": FINER,
    "FINER-SQL's settings with LoRA": GrpoRun(FINER.settings, LORA, "bfloat16"),
    "LoRA with KL": GrpoRun(MOVING | {"beta": 0.04}, LORA),
    "rsLoRA in fp32": GrpoRun(FP32 | OFF_POLICY, LORA | {"use_rslora": True, "target_modules": ["q_proj", "up_proj"]}),
    "bf16 weights with no autocast": GrpoRun(FP32 | OFF_POLICY | {"optim": "adamw_torch"}, dtype="bfloat16"),
    "four steps to a generation": GrpoRun(
        MOVING | {"steps_per_generation": 4, "mask_truncated_completions": True, "warmup_steps": 1}
    ),
    "two generations to a step": GrpoRun(MOVING | {"steps_per_generation": 1, "lr_scheduler_type": "cosine"}),
    "sequence ratios": GrpoRun(
        OFF_POLICY
        | {"importance_sampling_level": "sequence", "epsilon": 0.03, "epsilon_high": 0.05, "delta": 1.1}
        | {"scale_rewards": "batch", "reward_weights": [2.0, -0.5], "max_grad_norm": 0.1}
    ),
    "unscored rollouts": GrpoRun(MOVING | {"scale_rewards": "none", "max_grad_norm": 0}, unscored=True),
    "a short last step": GrpoRun(
        MOVING | {"gradient_accumulation_steps": 3, "steps_per_generation": 4, "max_steps": 4}
    ),
} | {name: GrpoRun(OFF_POLICY | {"loss_type": name}) for name in LOSS_TYPES[:4]}
HONEST = ON_EVERY_VERSION | {
    "plain k3": GrpoRun(OFF_POLICY | {"use_bias_correction_kl": False}),
    "rewards normalised first": GrpoRun(
        MOVING | {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1.0, 0.3]}, unscored=True
    ),
    **{name: GrpoRun(OFF_POLICY | {"loss_type": name}) for name in LOSS_TYPES[4:]},
}

Plant = Callable[[Any], object]


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace one object's method by `wrapper(original, ...)`, as a subclass would."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _sets(**attributes: Any) -> Plant:
    return lambda trainer: trainer.__dict__.update(attributes)


def on_event(event: str, action: Plant) -> Plant:
    def plant(trainer: Any) -> None:
        import transformers

        callback = transformers.TrainerCallback()
        setattr(callback, event, lambda *_, **__: action(trainer) and None)
        trainer.add_callback(callback)

    return plant


def alters_batch(alter: Callable[[dict[str, Any]], object]) -> Plant:
    def generate(original: Any, inputs: Any) -> Any:
        batch = original(inputs)
        alter(batch)
        return batch

    return lambda trainer: around(trainer, "_generate_and_score_completions", generate)


def _alters_loss(wrapper: Callable[..., Any]) -> Plant:
    return lambda trainer: around(trainer, "_compute_loss", wrapper)


def rolls(key: str) -> Plant:
    """Moves one input of each micro-batch down by a row."""

    def prepare(original: Any, batch: Any) -> Any:
        inputs = original(batch)
        return inputs | {key: inputs[key].roll(1, dims=0)}

    return lambda trainer: around(trainer, "_prepare_inputs", prepare)


def _sets_groups(**settings: Any) -> Plant:
    return on_event(
        "on_train_begin", lambda trainer: [group.update(settings) for group in trainer.optimizer.param_groups]
    )


def _without_temperature(trainer: Any) -> None:
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(trainer.model, temperature=1.0, outputs=("log_probs", "entropy"))


def _drops_kl_in_the_loss(trainer: Any) -> None:
    def loss(original: Any, model: Any, inputs: Any) -> Any:
        beta = trainer.beta
        trainer.beta = 0.0
        result = original(model, inputs)
        trainer.beta = beta
        return result

    around(trainer, "_compute_loss", loss)


def _detaches_kl(trainer: Any) -> None:
    """From the second step, when the term is large enough to show in the loss's value."""
    complete = trainer._compute_loss
    _drops_kl_in_the_loss(trainer)

    def loss(without_kl: Any, model: Any, inputs: Any) -> Any:
        if not trainer.state.global_step:
            return complete(model, inputs)
        with torch.no_grad():
            value = complete(model, inputs)
        policy = without_kl(model, inputs)
        return policy + (value - policy.detach())

    around(trainer, "_compute_loss", loss)


def _clears_between_micro_batches(trainer: Any) -> None:
    on_event("on_substep_end", lambda _: trainer.model.zero_grad())(trainer)


def _loses_a_tensors_gradient(trainer: Any) -> None:
    trainer.model.model.layers[1].self_attn.v_proj.weight.register_hook(torch.zeros_like)


def _never_clips(trainer: Any) -> None:
    around(trainer.accelerator, "clip_grad_norm_", lambda original, parameters, _: original(parameters, torch.inf))


def _steps_twice(trainer: Any) -> None:
    trainer.optimizer.optimizer.step()


def _nudges_a_weight(trainer: Any) -> None:
    trainer.model.model.norm.weight.data[3] += 1e-3


@dataclass(frozen=True)
class Bug:
    stage: str
    plant: Plant
    settings: dict[str, Any]
    """Besides TRL's defaults, which include bf16 autocast."""
    words: str
    """What the report must say."""


KL = {"beta": 0.04}
BUGS = {
    "advantages not scaled": Bug("advantages", _sets(scale_rewards="none"), {}, "scale_rewards=none"),
    "reward weights ignored": Bug(
        "advantages", _sets(reward_weights=torch.ones(2)), {"reward_weights": [1.0, 0.5]}, "reward_weights ignored"
    ),
    "one advantage flipped": Bug("advantages", alters_batch(lambda batch: batch["advantages"][5].neg_()), {}, "row 5"),
    "completions shuffled apart from their advantages": Bug("loss", rolls("completion_ids"), {}, "that was rewarded"),
    "never sampling again": Bug("loss", _sets(num_iterations=3), {}, "lets a generation serve 1 step"),
    "beta halved": Bug("loss", _sets(beta=0.02), KL, "a factor of 0.5 on the KL term"),
    "KL left out, with no reference scored": Bug("loss", _sets(beta=0.0), KL, "the KL term left out"),
    "KL left out of the loss alone": Bug("loss", _drops_kl_in_the_loss, KL, "the KL term left out"),
    "the reference follows the policy": Bug(
        "loss", lambda trainer: setattr(trainer, "ref_model", trainer.model), KL | MOVING, "the policy itself"
    ),
    "bnpo in place of dapo": Bug("loss", _sets(loss_type="bnpo"), {}, "loss_type=bnpo"),
    "no temperature": Bug("loss", _without_temperature, {"temperature": 0.8}, "no temperature"),
    "padding counted": Bug(
        "loss",
        _alters_loss(
            lambda loss, model, inputs: loss(model, inputs | {"completion_mask": inputs["completion_mask"] * 0 + 1})
        ),
        {},
        "padding counted",
    ),
    "loss divided by the accumulation twice": Bug(
        "loss", _alters_loss(lambda loss, *arguments: loss(*arguments) / 2), {}, "a factor of 0.5"
    ),
    "epsilon_high ignored": Bug(
        "loss", _sets(epsilon_high=0.2), MOVING | {"num_iterations": 2, "epsilon_high": 0.28}, "epsilon_high ignored"
    ),
    "old log-probs dropped": Bug(
        "loss", alters_batch(lambda batch: batch.pop("old_per_token_logps")), {"num_iterations": 2}, "no old log-probs"
    ),
    "KL detached": Bug("gradient", _detaches_kl, KL | MOVING, "the KL term left out in the backward pass"),
    "loss doubled in backward": Bug(
        "gradient",
        lambda trainer: around(trainer.accelerator, "backward", lambda backward, loss: backward(2 * loss)),
        {},
        "a factor of 2",
    ),
    "gradient cleared between micro-batches": Bug(
        "gradient", _clears_between_micro_batches, {}, "micro-batch 0 counted"
    ),
    "gradient never cleared": Bug(
        "gradient", lambda trainer: setattr(trainer.model, "zero_grad", lambda: None), {}, "the gradient of step 1"
    ),
    "one tensor gets no gradient": Bug("gradient", _loses_a_tensors_gradient, {}, "1.self_attn.v_proj.weight has no"),
    "no clipping": Bug("gradient", _never_clips, {"max_grad_norm": 0.1}, "no clipping"),
    "adam_epsilon doubled": Bug("optimizer", _sets_groups(eps=2e-8), {}, "adam_epsilon expected 1e-08, found 2e-08"),
    "weight decay ignored": Bug("optimizer", _sets_groups(weight_decay=0.0), {"weight_decay": 0.1}, "weight_decay"),
    "the schedule never advances": Bug(
        "optimizer",
        on_event("on_train_begin", lambda t: setattr(t.lr_scheduler, "step", lambda: None)),
        {},
        "learning rate",
    ),
    "the optimizer steps twice": Bug("optimizer", on_event("on_optimizer_step", _steps_twice), {}, "change expected"),
    "moments reset after each step": Bug(
        "continuity", on_event("on_step_end", lambda trainer: trainer.optimizer.state.clear()), {}, "moments were lost"
    ),
    "a weight edited between steps": Bug(
        "continuity", on_event("on_step_end", _nudges_a_weight), {}, "model.norm.weight[3]"
    ),
}
