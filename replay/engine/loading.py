"""Weights brought from their files into the replay's number type, and kept between passes where there is room."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from replay.bf16 import Array
from replay.checkpoints.tensors import StoredTensor
from replay.engine import machine
from replay.engine.blocks import Piece
from replay.engine.settings import Settings
from replay.models.model import Model

PieceKey = tuple[StoredTensor, int, int, str, str]


class Loader:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._prototype = machine.prototype(settings)

    def key(self, piece: Piece) -> PieceKey:
        """All that decides what `piece` gives. A tensor that has trained is in another file, so it has another key."""
        stored = self._model.tensors[piece.tensor]
        precision = self._settings.precision
        if precision == "bf16" and stored.dtype == "BF16":
            precision = "fp32"
        return stored, piece.start, piece.size, precision, self._settings.device

    def piece(self, piece: Piece) -> Tensor:
        stored = self._model.tensors[piece.tensor]
        return self._widen(stored, stored.bits(piece.start, piece.start + piece.size)).view(piece.shape)

    def embeddings(self, ids: Array) -> Tensor:
        """Only the rows that are asked for are read."""
        matrix = self._model.tensors[self._model.layout.embedding]
        distinct, places = np.unique(ids, return_inverse=True)
        return self._widen(matrix, matrix.row_bits(distinct)[places])

    def _widen(self, stored: StoredTensor, bits: Array) -> Tensor:
        if stored.dtype == "BF16" and stored.held_as is None:
            values = torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16)
        else:
            values = torch.from_numpy(stored.decode(bits))
        if self._settings.precision == "bf16" and len(stored.shape) > 1:
            values = values.to(torch.bfloat16)  # Autocast narrows a matrix for each product, and leaves vectors.
        return values.to(self._prototype.device).to(self._prototype.dtype)


class LoadedWeights(dict[PieceKey, Tensor]):
    """The resident weights of one process. They outlive a pass, so that the next need not read them again."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.values())

    def keep_only(self, keys: Collection[PieceKey]) -> None:
        for key in [key for key in self if key not in keys]:
            del self[key]
