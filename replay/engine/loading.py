"""Weights brought from their files to the replay's device and number type, and kept between passes if there is room.

A piece is first *fetched*: read, and put on the device in its file's type. That can be done ahead, by another thread.
It is then made *ready*: put in the type that the layers take.
"""

from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from replay.bf16 import Array
from replay.checkpoints.tensors import StoredTensor
from replay.engine import machine
from replay.engine.blocks import Block, Piece
from replay.engine.settings import Settings
from replay.engine.workers import Workers
from replay.models.model import Model

PieceKey = tuple[StoredTensor, int, int, torch.dtype | None, bool, str]


class Loader:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._prototype = machine.prototype(settings)
        self._multiplies_in_bf16 = machine.multiplies_in_bf16(settings)
        self._copy_stream = torch.cuda.Stream(settings.device) if settings.on_gpu else None
        self.holds_ready = not settings.on_gpu
        """A GPU widens a block in no time, and is short of memory, so it holds resident weights as fetched."""

    def key(self, piece: Piece) -> PieceKey:
        """All that decides what is held for a piece. A tensor that has trained is in another file."""
        stored = self._model.tensors[piece.tensor]
        if not self.holds_ready:
            return stored, piece.start, piece.size, None, False, self._settings.device
        is_rounded = self._is_rounded(piece.shape) and stored.dtype != "BF16"
        return stored, piece.start, piece.size, self._ready_type(piece.shape), is_rounded, self._settings.device

    def held_bytes(self, block: Block) -> int:
        """What a resident block takes."""
        if self.holds_ready:
            return sum(piece.size * self._ready_type(piece.shape).itemsize for piece in block.pieces)
        return sum(piece.size * (2 if _is_bf16(self._model.tensors[piece.tensor]) else 4) for piece in block.pieces)

    def _is_rounded(self, shape: Sequence[int]) -> bool:
        """Autocast narrows a matrix for each product, and leaves vectors."""
        return self._settings.precision == "bf16" and len(shape) > 1

    def _ready_type(self, shape: Sequence[int]) -> torch.dtype:
        return torch.bfloat16 if self._multiplies_in_bf16 and len(shape) == 2 else self._prototype.dtype

    def fetch(self, piece: Piece) -> Tensor:
        stored = self._model.tensors[piece.tensor]
        return self._on_device(stored, stored.bits(piece.start, piece.start + piece.size)).view(piece.shape)

    def ready(self, fetched: Tensor) -> Tensor:
        narrowed = fetched.bfloat16() if self._is_rounded(fetched.shape) else fetched
        dtype = self._ready_type(fetched.shape)
        if narrowed.dtype == dtype:
            return narrowed
        return machine.large_tensor(fetched.numel(), dtype, fetched.device).view(fetched.shape).copy_(narrowed)

    def piece(self, piece: Piece) -> Tensor:
        return self.ready(self.fetch(piece))

    def embeddings(self, ids: Array) -> Tensor:
        """Only the rows that are asked for are read."""
        matrix = self._model.tensors[self._model.layout.embedding]
        distinct, places = np.unique(ids, return_inverse=True)
        return self.as_activations(self._on_device(matrix, matrix.row_bits(distinct)[places]))

    def as_activations(self, rows_TD: Tensor) -> Tensor:
        """Rows of the embedding, whether fetched or ready."""
        return self.ready(rows_TD).to(self._prototype.dtype)

    def _on_device(self, stored: StoredTensor, bits: Array) -> Tensor:
        if _is_bf16(stored):
            values = torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16)
        else:
            values = torch.from_numpy(stored.decode(bits))
        if self._copy_stream is None:
            return values
        # From pinned memory and on a stream of its own, the copy runs beside the layers' kernels.
        device = self._prototype.device
        pinned = torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values)
        working_stream = torch.cuda.current_stream(device)
        with torch.cuda.stream(self._copy_stream):
            values = pinned.to(device, non_blocking=True)
        self._copy_stream.synchronize()
        values.record_stream(working_stream)
        return values


def _is_bf16(stored: StoredTensor) -> bool:
    return stored.dtype == "BF16" and stored.held_as is None


class LoadedWeights(dict[PieceKey, Tensor]):
    """The resident weights of one process. They outlive a pass, so that the next need not read them again."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.values())

    def keep_only(self, keys: Collection[PieceKey]) -> None:
        for key in [key for key in self if key not in keys]:
            del self[key]


class BlockSupply:
    """One pass's weights, a block at a time: resident, or read while the block before them is at work."""

    def __init__(self, loader: Loader, loaded: LoadedWeights, resident: Collection[Block], workers: Workers) -> None:
        self.loader = loader
        self._loaded = loaded
        self._resident = {block.key for block in resident}
        self._workers = workers
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[Piece, Future[Tensor]] = {}
        loaded.keep_only({loader.key(piece) for block in resident for piece in block.pieces})

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def is_resident(self, block: Block) -> bool:
        return block.key in self._resident

    def stays_ready(self, block: Block) -> bool:
        """Whether keeping a block's ready weights takes no more memory than was planned."""
        return self.is_resident(block) and self.loader.holds_ready

    def read_ahead(self, block: Block) -> None:
        """Start to fetch the block that will be asked for next."""
        for piece in self._missing(block):
            if piece not in self._ahead:
                self._ahead[piece] = self._reader.submit(self.loader.fetch, piece)

    def held(self, block: Block) -> dict[str, Tensor]:
        """A block's weights in the form in which they would be resident."""
        missing = self._missing(block)
        read = dict(zip(missing, self._workers.map(self._read, missing), strict=True))
        weights = {piece.name: read[piece] if piece in read else self._held(piece) for piece in block.pieces}
        if self.is_resident(block):
            self._loaded.update((self.loader.key(piece), weight) for piece, weight in read.items())
        return weights

    def ready(self, block: Block) -> dict[str, Tensor]:
        """A block's weights as the layers take them."""
        weights = self.held(block)
        if self.loader.holds_ready:
            return weights
        return {name: self.loader.ready(weight) for name, weight in weights.items()}

    def _missing(self, block: Block) -> list[Piece]:
        return [piece for piece in block.pieces if self.loader.key(piece) not in self._loaded]

    def _held(self, piece: Piece) -> Tensor:
        return self._loaded[self.loader.key(piece)]

    def _read(self, piece: Piece) -> Tensor:
        ahead = self._ahead.pop(piece, None)
        # A piece that the reader has not begun is fetched sooner by a worker, which would only wait for it.
        fetched = self.loader.fetch(piece) if ahead is None or ahead.cancel() else ahead.result()
        return self.loader.ready(fetched) if self.loader.holds_ready else fetched
