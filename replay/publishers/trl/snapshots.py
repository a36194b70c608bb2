"""What the recorder reads from a live trainer. Nothing here changes it, or draws a random number."""

import dataclasses
import hashlib
import importlib.metadata
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from replay.errors import ReplayError
from replay.models.config import read_architecture
from replay.models.layout import is_unused
from replay.progress import Progress
from replay.publishers.trl import pins
from replay.publishers.trl.format import UPDATE_COUNT, plain_tensor_name
from replay.sources import hub
from replay.training.optimizers.adamw import AdamW
from replay.wording import redact

DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
PACKAGES = ("trl", "transformers", "accelerate", "peft", "torch")
REFERENCE_ADAPTER_NAME = "ref"
"""Under which TRL keeps a copy of a pretrained adapter."""
_SECRET = re.compile(r"(?:^|_)(?:token|key|secret|password)$", re.IGNORECASE)
_FACTOR = re.compile(r"(.+\.lora_\w+)\.([^.]+)")


def as_json(value: Any) -> Any:
    """Settings as plain JSON, without secrets. An object that is not data is given by its type."""
    if isinstance(value, Enum):
        return as_json(value.value)
    if isinstance(value, Mapping):
        return {
            str(key): "<hidden>" if isinstance(each, str) and _SECRET.search(str(key)) else as_json(each)
            for key, each in value.items()
        }
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str | Path | torch.dtype):
        return redact(str(value))
    if value is None or isinstance(value, bool | int | float):
        return value
    return f"<{type(value).__name__}>"


def versions() -> dict[str, str]:
    found = {}
    for package in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def allows_tf32(device: torch.device) -> bool:
    """Whether fp32 products may be taken with fewer digits."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return getattr(getattr(backend, "matmul", None), "fp32_precision", "none") not in ("none", "ieee")


def extra_settings(args: Any) -> list[str]:
    """The fields that a subclass of GRPOConfig adds, but for those that are off."""
    from trl import GRPOConfig

    known = {field.name for field in dataclasses.fields(GRPOConfig)}
    added = {field.name for field in dataclasses.fields(args)} - known
    return sorted(name for name in added if as_json(getattr(args, name)))


def lora_config(model: Any) -> dict[str, Any] | None:
    """Of the adapter that trains, if there is one."""
    if not getattr(model, "peft_config", None):
        return None
    active = _active_adapters(model)
    return as_json(model.peft_config[active[0]].to_dict()) | {"active_adapters": len(active)}


def model_config(model: Any) -> dict[str, Any]:
    """config.json as the model really is. TRL sets pad_token_id afterwards, which the embedding never learns of."""
    config = as_json(model.config.to_dict())
    embedding = model.get_input_embeddings()
    config.get("text_config", config)["pad_token_id"] = getattr(embedding, "padding_idx", None)
    config["tie_word_embeddings"] = model.get_output_embeddings().weight is embedding.weight
    return config


@dataclasses.dataclass(frozen=True)
class Parameters:
    """A model's parameters under their names in a record."""

    trained: dict[str, Tensor]
    frozen: dict[str, Tensor]
    reference_adapter: dict[str, Tensor]

    @classmethod
    def of(cls, model: Any) -> "Parameters":
        found = cls({}, {}, {})
        for full_name, parameter in model.named_parameters():
            name = plain_tensor_name(full_name)
            if is_unused(name):
                continue
            factor = _FACTOR.fullmatch(name.removesuffix(".weight").removesuffix(".bias"))
            if factor is None:
                (found.trained if parameter.requires_grad else found.frozen)[name] = parameter
                continue
            module, adapter = factor.groups()
            name = name.replace(f"{module}.{adapter}", module)
            if parameter.requires_grad:
                found.trained[name] = parameter
            elif adapter == REFERENCE_ADAPTER_NAME:
                found.reference_adapter[name] = parameter
            elif adapter in _active_adapters(model):
                found.frozen[name] = parameter
        return found


def _active_adapters(model: Any) -> list[str]:
    """A property of peft's models, and a method of transformers'."""
    active = model.active_adapters
    return list(active() if callable(active) else active)


def moments(optimizer: Any, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Adam's state, of each tensor that has any."""
    found: dict[str, Tensor] = {}
    for name, parameter in trained.items():
        state = optimizer.state.get(parameter, {})
        if all(key in state for key in (*AdamW.moments, UPDATE_COUNT)):
            found |= {f"{name}.{key}": state[key] for key in AdamW.moments}
            found[f"{name}.{UPDATE_COUNT}"] = torch.tensor(int(state[UPDATE_COUNT]))
    return found


def optimizer_groups(optimizer: Any, trained: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """The settings that the optimizer is about to use, whatever the config says."""
    names = {id(parameter): name for name, parameter in trained.items()}
    groups = []
    for group in optimizer.param_groups:
        settings = {key: float(group[key]) for key in ("lr", "eps", "weight_decay") if _is_number(group.get(key))}
        if len(group.get("betas", ())) == 2:
            settings |= {"beta1": float(group["betas"][0]), "beta2": float(group["betas"][1])}
        groups.append(settings | {"tensors": [names[id(each)] for each in group["params"] if id(each) in names]})
    return groups


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | Tensor) and math.isfinite(value)


def save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Copies are made, since the library refuses tensors that share memory, as gradients in a bucket do."""
    save_file({name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}, path)


def can_replay(config: dict[str, Any], tensors: Mapping[str, Tensor]) -> bool:
    """Whether we have the layers and number types to run these weights. If not, pinning them would be wasted."""
    try:
        read_architecture(config, "config.json")
    except ReplayError:
        return False
    return all(tensor.dtype in DTYPES for tensor in tensors.values())


def pins_of(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, str]]:
    def pin(tensor: Tensor) -> dict[str, str]:
        raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return {"dtype": DTYPES[tensor.dtype], "sha256": hashlib.sha256(raw.data).hexdigest()}

    return {name: pin(tensor) for name, tensor in tensors.items()}


def source_of(model: Any, pinned: pins.Pins) -> str | None:
    """The folder or Hub revision that the model was loaded from, if it still holds these very tensors."""
    name = model.config.name_or_path
    if not name:
        return None
    revision = getattr(model.config, "_commit_hash", None)
    is_folder = Path(name).is_dir()
    try:
        place = str(Path(name).resolve()) if is_folder else str(hub.HubRepository(name, revision))
        checkpoint = pins.open_checkpoint(place, Progress(), offline=True)
        pins.pinned_tensors(checkpoint, pinned, Progress())
    except ReplayError:
        return None
    # A snapshot's folder in the Hub's cache is named for its commit.
    return place if is_folder else str(hub.HubRepository(name, checkpoint.folder.name))
