"""A record's weights: the trainer's state before and after the step, and the models to replay it on."""

import math
from functools import cache, cached_property
from pathlib import Path

from replay.audit.step import TrainerState
from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.tensors import WEIGHT_TYPES, Tensors
from replay.document import Document
from replay.errors import InputError, SourceError, UnknownRecipeError
from replay.models.config import Architecture, read_architecture
from replay.models.layout import fit_layout
from replay.models.model import DOWN, Model, adapted_module
from replay.progress import Progress
from replay.publishers.trl import format as files
from replay.publishers.trl import pins
from replay.publishers.trl.recipe import Recipe, unimplemented
from replay.publishers.trl.record import Record
from replay.training.optimizers.adamw import AdamW
from replay.training.plan import Lora, Weights
from replay.trust import CannotRunError
from replay.wording import brief


class BaseModels:
    """Finds the weights that records pin. Each is hashed once, however many steps name it."""

    def __init__(self, given: str | None, progress: Progress, *, offline: bool) -> None:
        self._given = given
        self._progress = progress
        self._offline = offline
        self._open = cache(self._open_checkpoint)
        self._found: dict[tuple[Path, str], Tensors] = {}

    def _open_checkpoint(self, place: str) -> Checkpoint:
        return pins.open_checkpoint(place, self._progress, offline=self._offline)

    def tensors(self, record: Record, pin: Document) -> Tensors:
        """The user's own copy is tried first, and then the place that the record names."""
        stated = pin["source"]
        if not stated.startswith("hf://"):
            stated = str((record.folder / stated).resolve())
        reasons = []
        for place in filter(None, (self._given, stated)):
            try:
                checkpoint = self._open(place)
                key = checkpoint.folder, repr(pin["tensors"])
                if key not in self._found:
                    self._found[key] = pins.pinned_tensors(checkpoint, pin["tensors"], self._progress)
                return self._found[key]
            except (SourceError, InputError) as error:
                reasons.append(str(error).partition("; ")[0])
        raise InputError(
            f"{pin.where('source')}: the run's base model cannot be found ({reasons[0]}); "
            "give --base the folder or hf://repo@revision that the run started from"
        )


def trainer_state(record: Record, weights_file: str, moments_file: str) -> TrainerState:
    """Every file of a step must hold the tensors of weights-before.safetensors, in their shapes."""
    weights = record.tensors(weights_file)
    first = record.tensors(files.WEIGHTS_BEFORE)
    if not first or weights.keys() != first.keys():
        raise record.fault(weights_file, "must hold every tensor that trains")
    _require_shapes(record, weights_file, weights)
    stored = record.tensors(moments_file)
    moments = {}
    updates_done = {}
    for name in weights:
        keys = [f"{name}.{key}" for key in (*AdamW.moments, files.UPDATE_COUNT)]
        if not any(key in stored for key in keys):
            continue
        if not all(key in stored for key in keys) or stored[keys[-1]].size != 1:
            raise record.fault(moments_file, f"{brief(name, 120)} must have both moments and one step")
        moments[name] = [stored[key] for key in keys[:-1]]
        for each in moments[name]:
            _require_shapes(record, moments_file, {name: each})
        done = float(stored[keys[-1]].whole().ravel()[0])
        if not 0 <= done < math.inf:
            raise record.fault(moments_file, f"{brief(keys[-1], 120)} is {done}, expected a count")
        updates_done[name] = int(done)
    return TrainerState(weights, moments, updates_done)


def gradient(record: Record) -> Tensors:
    tensors = record.tensors(files.GRADIENT)
    _require_shapes(record, files.GRADIENT, tensors)
    return tensors


def _require_shapes(record: Record, file: str, tensors: Tensors) -> None:
    weights = record.tensors(files.WEIGHTS_BEFORE)
    for name, tensor in tensors.items():
        if name not in weights or tensor.shape != weights[name].shape or not tensor.size:
            raise record.fault(file, f"{brief(tensor.name, 120)} has the shape of no tensor that trains")
        if tensor.dtype not in WEIGHT_TYPES:
            raise record.fault(file, f"{brief(tensor.name, 120)} is {tensor.dtype}, expected BF16, F16 or F32")


def architecture(recipe: Recipe, config: Document) -> Architecture:
    """Raises UnknownRecipeError, naming the option, for a model that we cannot run as the trainer did."""
    unimplemented(recipe.unknown_in_model())
    try:
        return read_architecture(config.data, "the model's config")
    except InputError as error:
        raise UnknownRecipeError(str(error)) from None


class RecordedModels:
    def __init__(self, recipe: Recipe, bases: BaseModels) -> None:
        self._recipe = recipe
        self._record = recipe.record
        self._stated = recipe.record.index.part("model")
        self._lora = recipe.record.index.part("lora")
        self._bases = bases

    @property
    def trainables(self) -> Weights | Lora:
        return Lora() if self._lora.data else Weights(frozenset(self._stated.get("frozen.tensors", {})))

    @cached_property
    def _frozen(self) -> Tensors:
        pin = self._stated.part("frozen")
        return self._bases.tensors(self._record, pin) if pin.data else {}

    def _assemble(self, shape: Architecture, tensors: Tensors) -> Model:
        origin = str(self._record.folder)
        factors = {name: tensor for name, tensor in tensors.items() if adapted_module(name)}
        weights = {name: tensor for name, tensor in tensors.items() if name not in factors}
        try:
            model = Model(fit_layout(shape, weights, origin), weights, origin)
            return model.with_adapter(factors, self._scales(factors))
        except InputError as error:
            # The record is whole, so the trainer's model had a part that ours has not.
            raise UnknownRecipeError(
                f"a model like this is not implemented: {str(error).rpartition('; ')[0]}"
            ) from None

    def _scales(self, factors: Tensors) -> dict[str, float]:
        scales = {}
        for name in factors:
            module = str(adapted_module(name))
            down = factors.get(f"{module}.{DOWN}")
            rank = down.shape[0] if down and down.shape else 1
            scales[module] = self._lora["lora_alpha"] / (math.sqrt(rank) if self._lora.get("use_rslora") else rank)
        return scales

    def policy(self) -> Model:
        """As it was when the step began."""
        shape = architecture(self._recipe, self._stated.part("config"))
        trained = trainer_state(self._record, files.WEIGHTS_BEFORE, files.MOMENTS_BEFORE).weights
        if self._lora.data and not all(map(adapted_module, trained)):
            unimplemented(["training other weights beside a LoRA adapter"])
        return self._assemble(shape, {**self._frozen, **trained})

    def reference(self) -> Model:
        """A pinned model or, under LoRA, the frozen one with any adapter that the run started from."""
        settings = self._recipe.settings
        if settings.get("sync_ref_model") and self._record.step > settings.get("ref_model_sync_steps", 0):
            unimplemented(["sync_ref_model=True"])
        pin = self._stated.part("reference")
        shape = architecture(self._recipe, pin.part("config") if pin.get("config") else self._stated.part("config"))
        if pin.data:
            return self._assemble(shape, self._bases.tensors(self._record, pin))
        if not self._lora.data:
            raise CannotRunError(f"{self._stated.where('reference')} is missing")
        adapter = self._record.tensors(files.REFERENCE_ADAPTER) if self._record.has(files.REFERENCE_ADAPTER) else {}
        base = {name: tensor for name, tensor in self._frozen.items() if not adapted_module(name)}
        return self._assemble(shape, {**base, **adapter})
