"""One checkpoint streamed over some tiles, a block at a time: forward to scores, then backward to the gradient."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from replay.bf16 import Array
from replay.checkpoints.checkpoint import Checkpoint
from replay.engine.blocks import FINAL_NORM, MATRIX, Block, Blocks, Piece
from replay.engine.gradient import Gradient
from replay.engine.logits import TileLogits
from replay.engine.memory import MemoryPlan
from replay.engine.stash import Stash
from replay.engine.team import Team
from replay.engine.tiles import Stage, Tile, TileContext, backward_order
from replay.engine.workers import Workers
from replay.models.costs import kept_values, layer_flops
from replay.models.layers import decoder_layer
from replay.models.layout import Layout
from replay.models.ops import Pullback, rms_norm
from replay.progress import Progress
from replay.training.batch import Scores
from replay.training.objective import RowLoss


class Stream:
    """In the stash, ("x", layer, tile) is a layer's input and ("dx", tile) the gradient on its way down."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        layout: Layout,
        blocks: Blocks,
        plan: MemoryPlan,
        prototype: Tensor,
        rounds: bool,
        workers: Workers,
        stash: Stash,
        team: Team,
        progress: Progress,
    ) -> None:
        self._checkpoint, self._layout, self._model, self._blocks = checkpoint, layout, layout.architecture, blocks
        self._plan, self._prototype, self._workers, self._stash = plan, prototype, workers, stash
        self._team, self._progress = team, progress
        self._layers = blocks.layers_of(team.rank, team.size)
        self._stages = {block.key: Stage(block.key, rounds, workers, stash) for block in blocks.owned()}
        self._pullbacks: dict[tuple[int, Tile], Pullback] = {}
        self._logits: dict[Tile, TileLogits] = {}
        self._keep_bytes = plan.keep_bytes

    def work(self, tiles: Sequence[Tile]) -> float:
        """The progress that this rank will report for these tiles."""
        return sum(
            (3 if tile.trains else 1)
            * (sum(self._flops(layer, tile) for layer in self._layers) + self._team.is_last * self._output_flops(tile))
            for tile in tiles
        )

    def _flops(self, layer: int, tile: Tile) -> float:
        return layer_flops(self._model, layer, tile.start, tile.stop)

    def _output_flops(self, tile: Tile, block: Block | None = None) -> float:
        return 2.0 * len(tile.targets) * (block.size if block else self._model.vocabulary * self._model.hidden)

    def start_wave(self) -> None:
        self._keep_bytes = self._plan.keep_bytes

    def forward(self, tiles: Sequence[Tile], top_k: int) -> dict[int, Scores]:
        """Each row's scores, on the rank that has the output layer."""
        if self._team.is_first:
            self._embed(tiles)
        else:
            for tile in tiles:
                self._stash.put(("x", self._layers.start, tile), self._receive(tile, self._team.rank - 1))
        for layer in self._layers:
            self._layer_forward(layer, tiles)
        if self._team.is_last:
            return self._score(tiles, top_k)
        for tile in tiles:
            self._team.send(self._stash.pop(("x", self._layers.stop, tile)), self._team.rank + 1)
        return {}

    def backward(self, tiles: Sequence[Tile], losses: Mapping[int, RowLoss], gradient: Gradient) -> None:
        ordered = backward_order(tiles)
        sweep = partial(self._sweep, gradient, tiles[-1].row + 1)
        if self._team.is_last:
            scoring = [tile for tile in ordered if len(tile.targets)]
            for block in self._blocks.output:
                with sweep(block, scoring) as stage:
                    self._workers.map(partial(self._slice_backward, block, stage, losses), scoring)
            with sweep(self._blocks.final_norm, ordered) as stage:
                self._workers.map(partial(self._norm_backward, stage), ordered)
        else:
            for tile in ordered:
                self._stash.put(("dx", tile), self._receive(tile, self._team.rank + 1))
        for layer in reversed(self._layers):
            with sweep(self._blocks.layers[layer], ordered) as stage:
                self._workers.map(partial(self._tile_backward, layer, stage), ordered)
            self._drop_carries(stage, ordered)
        for block in self._blocks.embedding if self._team.is_first else ():
            with sweep(block, ordered) as stage:
                self._workers.map(partial(self._embedding_backward, block.pieces[0], stage), ordered)
        for tile in ordered:
            dx_TD = self._stash.pop(("dx", tile))
            if not self._team.is_first:
                self._team.send(dx_TD, self._team.rank - 1)

    def _receive(self, tile: Tile, rank: int) -> Tensor:
        return self._team.receive(self._prototype.new_empty(len(tile), self._model.hidden), rank)

    def _widen(self, bits: Array) -> Tensor:
        stored = torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16)
        return stored.to(self._prototype.device).to(self._prototype.dtype)

    @contextmanager
    def _loaded(self, block: Block) -> Iterator[Stage]:
        def load(piece: Piece) -> tuple[str, Tensor]:
            bits = self._checkpoint.tensors[piece.tensor].bits(piece.start, piece.start + piece.size)
            return piece.name, self._widen(bits).view(piece.shape)

        stage = self._stages[block.key]
        if not stage.weights and block not in self._blocks.embedding:
            stage.weights = dict(self._workers.map(load, block.pieces))
        yield stage
        if block.key not in self._plan.resident_weights:
            stage.weights = {}

    @contextmanager
    def _sweep(self, gradient: Gradient, rows_after: int, block: Block, tiles: Sequence[Tile]) -> Iterator[Stage]:
        resident = block.key in self._plan.resident_gradients
        with self._loaded(block) as stage, gradient.open(block, rows_after, resident=resident) as accumulator:
            stage.accumulator = accumulator
            stage.tickets = dict(zip(tiles, accumulator.queue([tile.row for tile in tiles]), strict=True))
            yield stage
            stage.accumulator = None

    def _admit(self, tiles: Sequence[Tile], values_per_token: int) -> set[Tile]:
        """The tiles whose activations there is room to keep."""
        admitted = set()
        for tile in tiles:
            needed = len(tile) * values_per_token * self._prototype.element_size()
            if tile.trains and needed <= self._keep_bytes:
                self._keep_bytes -= needed
                admitted.add(tile)
        return admitted

    def _drop_carries(self, stage: Stage, tiles: Sequence[Tile]) -> None:
        rows = {tile.row for tile in tiles}
        self._stash.discard_where(lambda key: key[0] == stage.key and key[1] in rows)

    def _embed(self, tiles: Sequence[Tile]) -> None:
        matrix = self._checkpoint.tensors[self._layout.embedding]
        for tile in tiles:
            ids, places = np.unique(tile.inputs, return_inverse=True)
            self._stash.put(("x", 0, tile), self._widen(matrix.rows(ids)[places]))

    def _layer_forward(self, layer: int, tiles: Sequence[Tile]) -> None:
        kept = self._admit(tiles, kept_values(self._model, layer))

        def run(tile: Tile) -> None:
            take = self._stash.get if tile.trains and tile not in kept else self._stash.pop
            y_TD, back = decoder_layer(TileContext(stage, tile), self._model, layer, take(("x", layer, tile)))
            if tile in kept:
                self._pullbacks[layer, tile] = back
            self._stash.put(("x", layer + 1, tile), y_TD)
            self._progress.advance(self._flops(layer, tile))

        with self._loaded(self._blocks.layers[layer]) as stage:
            self._workers.map(run, tiles)
        self._drop_carries(stage, [tile for tile in tiles if not tile.trains])

    def _tile_backward(self, layer: int, stage: Stage, tile: Tile) -> None:
        back = self._pullbacks.pop((layer, tile), None)
        if back is None:
            _, back = decoder_layer(TileContext(stage, tile), self._model, layer, self._stash.pop(("x", layer, tile)))
        self._stash.put(("dx", tile), back(self._stash.pop(("dx", tile))))
        self._progress.advance(2 * self._flops(layer, tile))

    def _final_norm(self, stage: Stage, tile: Tile, x_TD: Tensor) -> tuple[Tensor, Pullback]:
        x_KD = x_TD[len(tile) - len(tile.targets) :]
        return rms_norm(TileContext(stage, tile), FINAL_NORM, x_KD, self._model.eps, self._model.zero_centred_norm)

    def _score(self, tiles: Sequence[Tile], top_k: int) -> dict[int, Scores]:
        def normalise(tile: Tile) -> None:
            x_TD = (self._stash.get if tile.trains else self._stash.pop)(("x", self._layers.stop, tile))
            if len(tile.targets):
                self._stash.put(("normed", tile), self._final_norm(stage, tile, x_TD)[0])
                self._logits[tile] = TileLogits(tile.targets, top_k, self._prototype)

        def run(block: Block, kept: set[Tile], tile: Tile) -> None:
            x_KD = self._stash.get(("normed", tile))
            self._logits[tile].forward(TileContext(stage, tile), block.pieces[0].first_row, x_KD, keep=tile in kept)
            self._progress.advance(self._output_flops(tile, block))

        with self._loaded(self._blocks.final_norm) as stage:
            self._workers.map(normalise, tiles)
        scoring = [tile for tile in tiles if len(tile.targets)]
        for block in self._blocks.output:
            with self._loaded(block) as stage:
                self._workers.map(partial(run, block, self._admit(scoring, block.pieces[0].shape[0])), scoring)
        scores = {
            row: Scores.join([self._logits[tile].scores() for tile in members])
            for row, members in groupby(scoring, key=lambda tile: tile.row)
        }
        for tile in scoring:
            if not tile.trains:
                del self._logits[tile]
                self._stash.discard(("normed", tile))
        return scores

    def _slice_backward(self, block: Block, stage: Stage, losses: Mapping[int, RowLoss], tile: Tile) -> None:
        first_id, loss = block.pieces[0].first_row, losses[tile.row]
        slopes = loss.dlogp_K[tile.scored], loss.dtop_KN[tile.scored]
        x_KD = self._stash.get(("normed", tile))
        dx_KD = self._logits[tile].backward(TileContext(stage, tile), first_id, x_KD, *slopes)
        self._stash.put(("dnormed", tile), dx_KD.add_(self._stash.pop(("dnormed", tile))) if first_id else dx_KD)
        self._progress.advance(2 * self._output_flops(tile, block))

    def _norm_backward(self, stage: Stage, tile: Tile) -> None:
        x_TD, ctx = self._stash.pop(("x", self._layers.stop, tile)), TileContext(stage, tile)
        dx_TD = torch.zeros_like(x_TD)
        if len(tile.targets):
            del self._logits[tile]
            self._stash.discard(("normed", tile))
            _, back = self._final_norm(stage, tile, x_TD)
            dx_TD[len(tile) - len(tile.targets) :] = back(ctx.round(self._stash.pop(("dnormed", tile))))
        else:
            ctx.accumulate(FINAL_NORM, lambda *_: None)
        self._stash.put(("dx", tile), dx_TD)

    def _embedding_backward(self, piece: Piece, stage: Stage, tile: Tile) -> None:
        ids = tile.inputs - piece.first_row

        def add(values: Tensor, rows: slice) -> None:
            places = np.flatnonzero((ids >= rows.start) & (ids < rows.stop))
            if len(places):
                source, target = (torch.from_numpy(x).to(values.device) for x in (places, ids[places] - rows.start))
                values.index_add_(0, target, self._stash.get(("dx", tile))[source])

        TileContext(stage, tile).accumulate(MATRIX, add)
