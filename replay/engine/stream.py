"""One model streamed over some tiles, a block at a time: forward to scores, then backward to the gradient."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby, product

import numpy as np
import torch
from torch import Tensor

from replay.bf16 import Array
from replay.engine import machine
from replay.engine.blocks import FINAL_NORM, MATRIX, Block, Blocks, Piece
from replay.engine.gradient import Gradient
from replay.engine.loading import LoadedWeights, Loader
from replay.engine.logits import TileLogits
from replay.engine.memory import MemoryPlan
from replay.engine.settings import Settings
from replay.engine.stash import Stash
from replay.engine.team import Team
from replay.engine.tiles import BlockInUse, Tile, TileContext, backward_order
from replay.engine.workers import Workers
from replay.models.costs import kept_values, layer_flops
from replay.models.layers import MLP_PREFIX, decoder_layer
from replay.models.model import Model
from replay.models.ops import Pullback, rms_norm
from replay.progress import Progress
from replay.training.rows import Readout, RowLoss, Scores


class Stream:
    """In the stash, ("x", layer, tile) is a layer's input and ("dx", layer, tile) is its gradient."""

    def __init__(
        self,
        model: Model,
        blocks: Blocks,
        settings: Settings,
        plan: MemoryPlan,
        loaded: LoadedWeights,
        workers: Workers,
        stash: Stash,
        team: Team,
        progress: Progress,
    ) -> None:
        self._architecture = model.layout.architecture
        self._blocks = blocks
        self._plan = plan
        self._loader = Loader(model, settings)
        self._loaded = loaded
        self._prototype = machine.prototype(settings)
        self._workers = workers
        self._stash = stash
        self._team = team
        self._progress = progress
        self._layers = blocks.layers_of(team.rank, team.size)
        owned = blocks.owned(team.rank, team.size)
        rounds = settings.precision == "bf16"
        self._uses = {
            block.key: BlockInUse(block, rounds, rounds and settings.narrow_convolution, workers, stash)
            for block in owned
        }
        self._pullbacks: dict[tuple[int, Tile], Pullback] = {}
        self._logits: dict[Tile, TileLogits] = {}
        self._keep_bytes = plan.keep_bytes
        self._idle_mixers = _idle_mixers(blocks)
        resident = [block for block in owned if block.key in plan.resident_weights]
        loaded.keep_only({self._loader.key(piece) for block in resident for piece in block.pieces})

    def work(self, tiles: Sequence[Tile]) -> float:
        """The progress that this rank will report for these tiles."""
        return sum(
            (3 if tile.trains else 1)
            * (sum(self._flops(layer, tile) for layer in self._layers) + self._team.is_last * self._output_flops(tile))
            for tile in tiles
        )

    def _flops(self, layer: int, tile: Tile) -> float:
        return layer_flops(self._architecture, layer, tile.start, tile.stop)

    def _output_flops(self, tile: Tile, block: Block | None = None) -> float:
        return (
            2.0
            * len(tile.targets)
            * (block.size if block else self._architecture.vocabulary * self._architecture.hidden)
        )

    def start_wave(self) -> None:
        self._keep_bytes = self._plan.keep_bytes

    def forward(self, tiles: Sequence[Tile], readout: Readout) -> dict[int, Scores]:
        """Each row's scores, on the rank that has the output layer."""
        if self._team.is_first:
            self._embed(tiles)
        else:
            for tile in tiles:
                self._stash.put(("x", self._layers.start, tile), self._receive(tile, self._team.rank - 1))
        for layers in self._layer_groups():
            self._layers_forward(layers, tiles)
        if self._team.is_last:
            return self._score(tiles, readout)
        for tile in tiles:
            self._team.send(self._stash.pop(("x", self._layers.stop, tile)), self._team.rank + 1)
        return {}

    def backward(self, tiles: Sequence[Tile], losses: Mapping[int, RowLoss], gradient: Gradient) -> None:
        ordered = backward_order(tiles)
        sweep = partial(self._sweep, gradient, tiles[-1].row + 1)
        if self._team.is_last:
            scoring = [tile for tile in ordered if len(tile.targets)]
            for block in self._blocks.output:
                with sweep(block, scoring) as use:
                    self._workers.map(partial(self._slice_backward, block, use, losses), scoring)
            with sweep(self._blocks.final_norm, ordered) as use:
                self._workers.map(partial(self._norm_backward, use), ordered)
        else:
            for tile in ordered:
                self._stash.put(("dx", self._layers.stop, tile), self._receive(tile, self._team.rank + 1))
        for layers in reversed(self._layer_groups()):
            with ExitStack() as stack:
                uses = {layer: stack.enter_context(sweep(self._blocks.layers[layer], ordered)) for layer in layers}
                self._workers.map(self._tile_backward, product(reversed(layers), ordered))
            for use in uses.values():
                self._drop_carries(use, ordered)
        for block in self._blocks.embedding:
            if self._team.is_first and block.trained:
                with sweep(block, ordered) as use:
                    self._workers.map(partial(self._embedding_backward, block.pieces[0], use), ordered)
        for tile in ordered:
            dx_TD = self._stash.pop(("dx", self._layers.start, tile))
            if not self._team.is_first:
                self._team.send(dx_TD, self._team.rank - 1)

    def _layer_groups(self) -> list[range]:
        """The layers that are in use at one time. No thread starts on a group until all have finished the last."""
        if self._plan.overlaps_layers:
            return [self._layers]
        return [range(layer, layer + 1) for layer in self._layers]

    def _receive(self, tile: Tile, rank: int) -> Tensor:
        return self._team.receive(self._prototype.new_empty(len(tile), self._architecture.hidden), rank)

    def _load(self, block: Block) -> dict[str, Tensor]:
        keys = {piece: self._loader.key(piece) for piece in block.pieces}
        missing = [piece for piece, key in keys.items() if key not in self._loaded]
        read = dict(zip(missing, self._workers.map(self._loader.piece, missing), strict=True))
        if block.key in self._plan.resident_weights:
            self._loaded.update((keys[piece], weight) for piece, weight in read.items())
        return {piece.name: read[piece] if piece in read else self._loaded[key] for piece, key in keys.items()}

    @contextmanager
    def _using(self, block: Block) -> Iterator[BlockInUse]:
        use = self._uses[block.key]
        if not use.weights and block not in self._blocks.embedding:
            use.weights = self._load(block)
        yield use
        if block.key not in self._plan.resident_weights:
            use.weights = {}

    @contextmanager
    def _sweep(self, gradient: Gradient, rows_after: int, block: Block, tiles: Sequence[Tile]) -> Iterator[BlockInUse]:
        """A block ready for a backward pass. One in which nothing trains gets no accumulator."""
        with self._using(block) as use, ExitStack() as stack:
            if block.trained:
                resident = block.key in self._plan.resident_gradients
                use.accumulator = stack.enter_context(gradient.open(block, rows_after, resident=resident))
                use.tickets = dict(zip(tiles, use.accumulator.queue([tile.row for tile in tiles]), strict=True))
            yield use
            use.accumulator = None

    def _admit(self, tiles: Sequence[Tile], values_per_token: int) -> set[Tile]:
        """The tiles whose activations there is room to keep."""
        admitted = set()
        for tile in tiles:
            needed = len(tile) * values_per_token * self._prototype.element_size()
            if tile.trains and needed <= self._keep_bytes:
                self._keep_bytes -= needed
                admitted.add(tile)
        return admitted

    def _drop_carries(self, use: BlockInUse, tiles: Sequence[Tile]) -> None:
        rows = {tile.row for tile in tiles}
        self._stash.discard_where(lambda key: key[0] == use.block.key and key[1] in rows)

    def _embed(self, tiles: Sequence[Tile]) -> None:
        blocks = self._blocks.embedding
        is_resident = blocks[0].key in self._plan.resident_weights
        slices = [self._load(block)[MATRIX] for block in blocks] if is_resident else None
        for tile in tiles:
            x_TD = _looked_up(slices, tile.inputs) if slices else self._loader.embeddings(tile.inputs)
            self._stash.put(("x", 0, tile), x_TD)

    def _layer(self, layer: int, tile: Tile, x_TD: Tensor) -> tuple[Tensor, Pullback]:
        ctx = TileContext(self._uses[self._blocks.layers[layer].key], tile)
        return decoder_layer(ctx, self._architecture, layer, x_TD, stops_at_mlp=layer < self._idle_mixers)

    def _layers_forward(self, layers: range, tiles: Sequence[Tile]) -> None:
        kept = {layer: self._admit(tiles, kept_values(self._architecture, layer)) for layer in layers}

        def run(task: tuple[int, Tile]) -> None:
            layer, tile = task
            take = self._stash.get if tile.trains and tile not in kept[layer] else self._stash.pop
            y_TD, back = self._layer(layer, tile, take(("x", layer, tile)))
            if tile in kept[layer]:
                self._pullbacks[layer, tile] = back
            self._stash.put(("x", layer + 1, tile), y_TD)
            self._progress.advance(self._flops(layer, tile))

        with ExitStack() as stack:
            uses = [stack.enter_context(self._using(self._blocks.layers[layer])) for layer in layers]
            self._workers.map(run, product(layers, tiles))
        for use in uses:
            self._drop_carries(use, [tile for tile in tiles if not tile.trains])

    def _tile_backward(self, task: tuple[int, Tile]) -> None:
        layer, tile = task
        back = self._pullbacks.pop(task, None)
        if back is None:
            _, back = self._layer(layer, tile, self._stash.pop(("x", layer, tile)))
        self._stash.put(("dx", layer, tile), back(self._stash.pop(("dx", layer + 1, tile))))
        self._progress.advance(2 * self._flops(layer, tile))

    def _final_norm(self, use: BlockInUse, tile: Tile, x_TD: Tensor) -> tuple[Tensor, Pullback]:
        x_KD = x_TD[len(tile) - len(tile.targets) :]
        return rms_norm(
            TileContext(use, tile), FINAL_NORM, x_KD, self._architecture.eps, self._architecture.zero_centred_norm
        )

    def _score(self, tiles: Sequence[Tile], readout: Readout) -> dict[int, Scores]:
        def normalise(tile: Tile) -> None:
            x_TD = (self._stash.get if tile.trains else self._stash.pop)(("x", self._layers.stop, tile))
            if len(tile.targets):
                self._stash.put(("normed", tile), self._final_norm(use, tile, x_TD)[0])
                self._logits[tile] = TileLogits(tile.targets, readout, self._prototype)

        def run(block: Block, kept: set[Tile], tile: Tile) -> None:
            x_KD = self._stash.get(("normed", tile))
            self._logits[tile].forward(TileContext(use, tile), block.pieces[0].first_row, x_KD, keep=tile in kept)
            self._progress.advance(self._output_flops(tile, block))

        with self._using(self._blocks.final_norm) as use:
            self._workers.map(normalise, tiles)
        scoring = [tile for tile in tiles if len(tile.targets)]
        if readout.only_states:
            return self._states(scoring)
        for block in self._blocks.output:
            with self._using(block) as use:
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

    def _states(self, tiles: Sequence[Tile]) -> dict[int, Scores]:
        self._logits.clear()
        return {
            row: Scores.of_states(torch.cat([self._stash.pop(("normed", tile)) for tile in members]).cpu().numpy())
            for row, members in groupby(tiles, key=lambda tile: tile.row)
        }

    def _slice_backward(self, block: Block, use: BlockInUse, losses: Mapping[int, RowLoss], tile: Tile) -> None:
        first_id, loss = block.pieces[0].first_row, losses[tile.row]
        slopes = loss.dlogp_K[tile.scored], loss.dtop_KN[tile.scored]
        x_KD = self._stash.get(("normed", tile))
        dx_KD = self._logits[tile].backward(TileContext(use, tile), first_id, x_KD, *slopes)
        self._stash.put(("dnormed", tile), dx_KD.add_(self._stash.pop(("dnormed", tile))) if first_id else dx_KD)
        self._progress.advance(2 * self._output_flops(tile, block))

    def _norm_backward(self, use: BlockInUse, tile: Tile) -> None:
        x_TD, ctx = self._stash.pop(("x", self._layers.stop, tile)), TileContext(use, tile)
        dx_TD = torch.zeros_like(x_TD)
        if len(tile.targets):
            del self._logits[tile]
            self._stash.discard(("normed", tile))
            _, back = self._final_norm(use, tile, x_TD)
            dx_TD[len(tile) - len(tile.targets) :] = back(ctx.round(self._stash.pop(("dnormed", tile))))
        else:
            ctx.accumulate(FINAL_NORM, lambda *_: None)
        self._stash.put(("dx", self._layers.stop, tile), dx_TD)

    def _embedding_backward(self, piece: Piece, use: BlockInUse, tile: Tile) -> None:
        ids = tile.inputs - piece.first_row
        has_gradient = tile.inputs != self._architecture.pad_token

        def add(values: Tensor, rows: slice) -> None:
            places = np.flatnonzero(has_gradient & (ids >= rows.start) & (ids < rows.stop))
            if len(places):
                source, target = (torch.from_numpy(x).to(values.device) for x in (places, ids[places] - rows.start))
                values.index_add_(0, target, self._stash.get(("dx", 0, tile))[source])

        TileContext(use, tile).accumulate(MATRIX, add)


def _idle_mixers(blocks: Blocks) -> int:
    """How many of the first layers have nothing that trains in their mixer, or below it."""
    if any(block.trained for block in blocks.embedding):
        return 0
    for layer, block in enumerate(blocks.layers):
        if block.trained:
            return layer + all(piece.name.startswith(MLP_PREFIX) for piece in block.trained)
    return len(blocks.layers)


def _looked_up(slices: Sequence[Tensor], ids: Array) -> Tensor:
    """Rows of a matrix that is held in consecutive slices of one length."""
    first = slices[0]
    rows = first.new_empty(len(ids), first.shape[1])
    homes, places = np.divmod(ids, len(first))
    for home in np.unique(homes):
        wanted = np.flatnonzero(homes == home)
        rows[torch.from_numpy(wanted)] = slices[home][torch.from_numpy(places[wanted])]
    return rows
