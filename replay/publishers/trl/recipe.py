"""The recipe that a record's config declares, under the rules of the TRL version that ran it.

It comes from the config and never from the trainer's attributes, since a difference between the two is the bug that
an audit is there to find. The versions at which the rules changed were read from TRL's source, 0.24.0 to 1.20.0.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from replay.document import Document
from replay.errors import UnknownRecipeError
from replay.publishers.trl.format import WEIGHTS_BEFORE
from replay.publishers.trl.record import Generation, MicroBatch, Record
from replay.training.advantages import GroupAdvantages
from replay.training.losses.grpo import Cispo, ClippedRatio, GrpoLoss, Sapo, Vespo
from replay.training.optimizers.adamw import AdamW
from replay.wording import brief, join_truncated

Version = tuple[int, ...]
OLDEST_KNOWN = (0, 24, 0)
NEWEST_KNOWN = (1, 20, 0)
LAST_READ_BEFORE_NEWEST = (1, 17, 1)
SKIPS_UNSCORED_FROM = (1, 6, 0)
COUNTS_AFTER_MASKING_FROM = (1, 9, 0)
RESCALES_TO_WINDOW_FROM = (1, 9, 1)
MASKS_LUSPO_FROM = (1, 10, 0)

LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "vespo", "sapo")
OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")
_UNDECAYED = re.compile(r"bias|layernorm|rmsnorm|(?:^|\.)norm(?:$|\.)|_norm(?:$|\.)")
"""The names that transformers' Trainer spares its weight decay."""

_PLAIN_LOSS = {
    "top_entropy_quantile": 1,
    "off_policy_mask_threshold": None,
    "entropy_coef": 0,
    "use_adaptive_entropy": False,
    "fp16": False,
}
_BESIDE_LOGPROBS = ("entropy_coef", "use_adaptive_entropy", "fp16")
"""With these, the slopes in the log-probs do not give the gradient."""
_PLAIN_LORA = {
    "peft_type": "LORA",
    "active_adapters": 1,
    "bias": "none",
    **dict.fromkeys(("use_dora", "lora_bias", "fan_in_fan_out", "use_qalora"), False),
    **dict.fromkeys(("modules_to_save", "alpha_pattern", "layer_replication", "trainable_token_indices"), None),
    **dict.fromkeys(("target_parameters", "alora_invocation_tokens", "arrow_config", "use_bdlora"), None),
}
_CHANGES_LOSS = ("tool_mask", "importance_sampling_ratio")
_CHANGES_LOGPROBS = ("pixel_values", "sampling_mask")


def unimplemented(options: Iterable[str]) -> None:
    """Raise, naming the options, if there are any."""
    if named := list(options):
        raise UnknownRecipeError(f"{join_truncated(named)} {'is' if len(named) == 1 else 'are'} not implemented")


def _unusual(settings: Document, plain: Mapping[str, Any]) -> list[str]:
    """The settings that do not have their plain value. Null, false, zero and empty are all off."""
    stated = {name: settings.get(name, usual) for name, usual in plain.items()}
    return [f"{name}={brief(value)}" for name, value in stated.items() if (value or None) != (plain[name] or None)]


@dataclass(frozen=True)
class Recipe:
    """Its fields are what a near miss varies."""

    record: Record
    settings: Document
    version: Version
    micro_batches: Sequence[MicroBatch]
    counts_padding: bool = False

    @classmethod
    def of(cls, record: Record) -> "Recipe":
        """A record that names no version of TRL, as another trainer's does, has the newest rules."""
        match = re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", record.index.get("versions.trl", ""))
        version = tuple(map(int, match.groups())) if match else NEWEST_KNOWN
        return cls(record, record.settings, version, record.micro_batches)

    def but(self, **settings: Any) -> "Recipe":
        return replace(self, settings=replace(self.settings, data=self.settings.data | settings))

    @property
    def assumption(self) -> str | None:
        """Why the trainer may have rules that we do not know."""
        stated = self.record.index.get("versions.trl")
        is_release = stated is None or stated.partition("+")[0] == ".".join(map(str, self.version))
        is_read = OLDEST_KNOWN <= self.version <= LAST_READ_BEFORE_NEWEST or self.version[:2] == NEWEST_KNOWN[:2]
        if not (is_release and is_read):
            return f"the rules of trl {brief(stated)} are not known to this release"
        if extra := self.record.index.get("extra_settings"):
            return f"the config has settings of its own, which are not implemented: {join_truncated(map(brief, extra))}"
        return None

    def advantages(self, generation: Generation) -> GroupAdvantages:
        settings = self.settings
        aggregation = settings.get("multi_objective_aggregation", "sum_then_normalize")
        if aggregation not in ("sum_then_normalize", "normalize_then_sum"):
            unimplemented([f"multi_objective_aggregation={brief(aggregation)}"])
        if settings["scale_rewards"] not in ("group", "batch", "none"):
            unimplemented([f"scale_rewards={brief(settings['scale_rewards'])}"])
        rollouts, functions = generation.rewards_NF.shape
        weights = settings.get("reward_weights")
        if rollouts % settings["num_generations"] or (weights is not None and len(weights) != functions):
            unimplemented(
                [f"a table of {rollouts} by {functions} rewards, with these num_generations and reward_weights,"]
            )
        return GroupAdvantages(
            group_size=settings["num_generations"],
            reward_weights=weights,
            scale=settings["scale_rewards"],
            normalises_first=aggregation == "normalize_then_sum",
            skips_unscored=self.version >= SKIPS_UNSCORED_FROM,
        )

    def _has_input(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if any(name in each.other_inputs for each in self.micro_batches)]

    def unknown_in_model(self) -> list[str]:
        """The options that keep us from computing the trainer's log-probs."""
        config = self.record.index.part("model.config")
        text = config.part("text_config") if config.get("text_config") else config
        lora = self.record.index.part("lora")
        options = _unusual(self.settings, {"neftune_noise_alpha": None, "fp16": False})
        options += _unusual(text, {"attention_dropout": 0}) + self._has_input(_CHANGES_LOGPROBS)
        if "F16" in self.record.weight_types:
            options.append("a model held in float16")
        if config.get("quantization_config"):
            options.append("quantization_config")
        if lora.data:
            options += _unusual(lora, _PLAIN_LORA)
            if not self.settings.get("disable_dropout"):
                options += [f"{each} without disable_dropout=True" for each in _unusual(lora, {"lora_dropout": 0})]
        return options

    @property
    def model_doubt(self) -> str | None:
        """Why the trainer's library may run another model than the config's, through no fault of the trainer."""
        is_hybrid = str(self.record.index.get("model.config.model_type")).startswith("qwen3_5")
        if is_hybrid and any(len(each.mask_BT) == 1 and not each.prompt_mask_BP.all() for each in self.micro_batches):
            return (
                "with per_device_train_batch_size=1, some versions of transformers let a prompt's padding into "
                "Qwen3.5's linear attention; use 2 or more"
            )
        return None

    @property
    def slopes_give_gradient(self) -> bool:
        return not _unusual(self.settings, {name: _PLAIN_LOSS[name] for name in _BESIDE_LOGPROBS})

    def loss(self) -> GrpoLoss:
        settings = self.settings
        self._require_known_loss()
        level = settings.get("importance_sampling_level", "token")
        kl_ratio = "none"
        if settings.get("use_bias_correction_kl"):
            kl_ratio = "token" if self.version >= NEWEST_KNOWN else level
        return GrpoLoss(
            policy=self._policy(),
            ratio_level="token" if settings["loss_type"] == "vespo" else level,
            beta=settings["beta"],
            kl_ratio=kl_ratio,  # type: ignore[arg-type]
            temperature=settings["temperature"],
        )

    def _require_known_loss(self) -> None:
        settings = self.settings
        loss_type = settings["loss_type"]
        level = settings.get("importance_sampling_level", "token")
        options = _unusual(settings, _PLAIN_LOSS) + self._has_input(_CHANGES_LOSS)
        if loss_type not in LOSS_TYPES:
            options.append(f"loss_type={brief(loss_type)}")
        if level not in ("token", "sequence"):
            options.append(f"importance_sampling_level={brief(level)}")
        if settings.get("use_vllm"):
            options += _unusual(settings, {"vllm_importance_sampling_correction": False})
        if any(each.logp_BT is None for each in self.micro_batches):
            options += _unusual(settings, {"use_liger_kernel": False, "use_liger_loss": False})
        if loss_type == "luspo" and self.version < MASKS_LUSPO_FROM and (level == "token" or settings["beta"]):
            options.append("luspo's mean over padding, before trl 1.10,")
        if loss_type == "dr_grpo" and not settings.get("max_completion_length"):
            options.append("dr_grpo with no max_completion_length")
        if any(each.advantages.ndim > 1 for each in self.micro_batches):
            options.append("an advantage for each token")
        unimplemented(options)

    def _policy(self) -> ClippedRatio | Cispo | Sapo | Vespo:
        settings = self.settings
        high = float(settings.get("epsilon_high", settings["epsilon"]))
        match settings["loss_type"]:
            case "cispo":
                return Cispo(cap=high)
            case "sapo":
                return Sapo(settings["sapo_temperature_pos"], settings["sapo_temperature_neg"])
            case "vespo":
                return Vespo(*(settings[f"vespo_{name}"] for name in ("k_pos", "lambda_pos", "k_neg", "lambda_neg")))
        return ClippedRatio(low=settings["epsilon"], high=high, delta=float(settings.get("delta", math.inf)))

    def declared_lengths(self, generation: Generation) -> list[int]:
        """How many tokens of each rollout count."""
        masks = self.settings.get("mask_truncated_completions")
        pairs = zip(generation.lengths_N.tolist(), generation.truncated_N, strict=True)
        return [0 if masks and is_truncated else length for length, is_truncated in pairs]

    def row_weights(self, micro_batch: MicroBatch) -> list[float]:
        """What multiplies the sum of each row's token losses. Gradients are averaged over the processes."""
        processes = self.record.index["processes"]
        # The last step of an epoch may have fewer micro-batches than the config says.
        accumulated = Counter(each.process for each in self.micro_batches)[micro_batch.process]
        rows, columns = micro_batch.mask_BT.shape
        lengths = [columns] * rows if self.counts_padding else micro_batch.mask_BT.sum(axis=1).tolist()
        match self.settings["loss_type"]:
            case "grpo" | "sapo":
                divisors = [max(length, 1) * rows * accumulated for length in lengths]
            case "bnpo":
                divisors = [max(sum(lengths), 1) * accumulated] * rows
            case "dr_grpo":
                divisors = [self.settings["max_completion_length"] * rows * accumulated] * rows
            case "luspo":
                divisors = [rows * accumulated] * rows
            case _:
                window = accumulated / self.settings["steps_per_generation"]
                share = window if self.version >= RESCALES_TO_WINDOW_FROM else 1
                divisors = [max(self._generation_tokens(micro_batch), 1) / processes * share] * rows
        return [1 / (divisor * processes) for divisor in divisors]

    def _generation_tokens(self, micro_batch: MicroBatch) -> float:
        generation = micro_batch.generation
        if generation is None:
            if micro_batch.items_in_batch is None:
                unimplemented([f"{self.settings['loss_type']} with neither a generation nor num_items_in_batch"])
            return micro_batch.items_in_batch or 0
        if self.counts_padding:
            return len(generation.lengths_N) * int(generation.lengths_N.max())
        if self.version >= COUNTS_AFTER_MASKING_FROM:
            return sum(self.declared_lengths(generation))
        return int(generation.lengths_N.sum())

    @property
    def max_gradient_norm(self) -> float:
        stated = float(self.settings.get("max_grad_norm", 0))
        return stated if stated > 0 else math.inf

    def optimizer(self, names: Iterable[str], lr: float) -> AdamW:
        settings = self.settings
        if settings["optim"] not in OPTIMIZERS:
            unimplemented([f"optim={brief(settings['optim'])}"])
        unimplemented(_unusual(settings, {"fp16": False}))
        if any(tensor.dtype == "F16" for tensor in self.record.headers(WEIGHTS_BEFORE).values()):
            unimplemented(["AdamW in float16"])
        return AdamW(
            lr=lr,
            beta1=settings["adam_beta1"],
            beta2=settings["adam_beta2"],
            eps=settings["adam_epsilon"],
            weight_decay=settings["weight_decay"],
            undecayed=frozenset(name for name in names if _UNDECAYED.search(name.lower())),
            max_gradient_norm=self.max_gradient_norm,
        )

    def near_misses(self) -> dict[str, "Recipe"]:
        """Recipes that differ from this one in one way that trainers get wrong, each under what to call it."""
        settings = self.settings
        other_level = "token" if settings.get("importance_sampling_level") == "sequence" else "sequence"
        is_corrected = bool(settings.get("use_bias_correction_kl"))
        misses = {
            "the KL term left out": self.but(beta=0),
            f"use_bias_correction_kl={not is_corrected}": self.but(use_bias_correction_kl=not is_corrected),
            "the KL term's sign reversed": self.but(beta=-settings["beta"]),
            "padding counted in the divisor": replace(self, counts_padding=True),
            f"importance_sampling_level={other_level}": self.but(importance_sampling_level=other_level),
            "epsilon_high ignored": self.but(epsilon_high=None),
            "epsilon_high=0.28": self.but(epsilon_high=0.28),
            "delta ignored": self.but(delta=None),
            "no clipping": self.but(epsilon=math.inf, epsilon_high=math.inf, delta=None),
        }
        unmasked = [replace(each, mask_BT=np.ones_like(each.mask_BT)) for each in self.micro_batches]
        misses["padding counted as tokens"] = replace(self, micro_batches=unmasked)
        misses["padding counted throughout"] = replace(self, micro_batches=unmasked, counts_padding=True)
        if self.version >= RESCALES_TO_WINDOW_FROM:
            misses["the rules of trl before 1.9"] = replace(self, version=OLDEST_KNOWN)
        else:
            misses["the rules of trl 1.20"] = replace(self, version=NEWEST_KNOWN)
        return misses | {f"loss_type={name}": self.but(loss_type=name) for name in LOSS_TYPES}
