"""One model streamed over some packs, a block at a time: forward to scores, then backward to the gradient."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

from replay.bf16 import Array
from replay.engine import machine
from replay.engine.addends import Scattered
from replay.engine.blocks import FINAL_NORM, MATRIX, Block, Blocks, Piece
from replay.engine.contexts import Arithmetic, BlockInUse, PackContext
from replay.engine.gradient import Gradient
from replay.engine.loading import BlockSupply
from replay.engine.logits import PackLogits
from replay.engine.memory import MemoryPlan
from replay.engine.settings import Settings
from replay.engine.stash import Stash
from replay.engine.team import Team
from replay.engine.tiles import Pack, backward_order, padded
from replay.engine.workers import Workers
from replay.models.context import Pullback
from replay.models.costs import kept_values, layer_flops
from replay.models.layers import MLP_PREFIX, decoder_layer
from replay.models.model import Model
from replay.models.ops import rms_norm
from replay.progress import Progress
from replay.training.rows import Readout, RowLoss, Scores


class Stream:
    """In the stash, ("x", layer, pack) is a layer's input and ("dx", layer, pack) is its gradient."""

    def __init__(
        self,
        model: Model,
        blocks: Blocks,
        settings: Settings,
        plan: MemoryPlan,
        supply: BlockSupply,
        workers: Workers,
        stash: Stash,
        team: Team,
        progress: Progress,
    ) -> None:
        self._architecture = model.layout.architecture
        self._blocks = blocks
        self._plan = plan
        self._supply = supply
        self._prototype = machine.prototype(settings)
        arithmetic = Arithmetic.of(settings, self._architecture.hidden)
        self._tiling = arithmetic.tiling
        self._workers = workers
        self._stash = stash
        self._team = team
        self._progress = progress
        self._layers = blocks.layers_of(team.rank, team.size)
        self._uses = {
            block: BlockInUse(block, arithmetic, workers, stash) for block in blocks.owned(team.rank, team.size)
        }
        layers = blocks.layers[self._layers.start : self._layers.stop]
        self._next_forward = dict([*pairwise(layers), *pairwise(blocks.output)])
        self._next_backward = dict([*pairwise(layers[::-1]), *pairwise(blocks.output)])
        self._pullbacks: dict[tuple[int, Pack], Pullback] = {}
        self._logits: dict[Pack, PackLogits] = {}
        self._keep_bytes = plan.keep_bytes
        self._idle_mixers = _idle_mixers(blocks)

    def work(self, packs: Sequence[Pack]) -> float:
        """The progress that this rank will report for these packs."""
        return sum(
            (3 if pack.trains else 1)
            * (sum(self._flops(layer, pack) for layer in self._layers) + self._team.is_last * self._output_flops(pack))
            for pack in packs
        )

    def _flops(self, layer: int, pack: Pack) -> float:
        return sum(layer_flops(self._architecture, layer, tile.start, tile.stop) for tile in pack.tiles)

    def _output_flops(self, pack: Pack, block: Block | None = None) -> float:
        weights = block.size if block else self._architecture.vocabulary * self._architecture.hidden
        return 2.0 * len(pack.targets) * weights

    def start_wave(self) -> None:
        self._keep_bytes = self._plan.keep_bytes

    def forward(self, packs: Sequence[Pack], readout: Readout) -> dict[int, Scores]:
        """Each row's scores, on the rank that has the output layer."""
        if self._team.is_first:
            self._embed(packs)
        else:
            for pack in packs:
                self._stash.put(("x", self._layers.start, pack), self._receive(pack, self._team.rank - 1))
        for layers in self._layer_groups():
            self._layers_forward(layers, packs)
        if self._team.is_last:
            return self._score(packs, readout)
        for pack in packs:
            self._team.send(self._stash.pop(("x", self._layers.stop, pack)), self._team.rank + 1)
        return {}

    def backward(self, packs: Sequence[Pack], losses: Mapping[int, RowLoss], gradient: Gradient) -> None:
        ordered = backward_order(packs)
        sweep = partial(self._sweep, gradient, packs[-1].tiles[-1].row + 1)
        if self._team.is_last:
            scoring = [pack for pack in ordered if len(pack.targets)]
            for block in self._blocks.output:
                with sweep(block, scoring) as use:
                    self._workers.map(partial(self._slice_backward, block, use, losses), scoring)
            with sweep(self._blocks.final_norm, ordered) as use:
                self._workers.map(partial(self._norm_backward, use), ordered)
        else:
            for pack in ordered:
                self._stash.put(("dx", self._layers.stop, pack), self._receive(pack, self._team.rank + 1))
        for layers in reversed(self._layer_groups()):
            with ExitStack() as stack:
                uses = [stack.enter_context(sweep(self._blocks.layers[layer], ordered)) for layer in reversed(layers)]
                self._workers.map(self._pack_backward, product(reversed(layers), ordered))
            for use in uses:
                self._drop_carries(use, ordered)
        for block in self._blocks.embedding:
            if self._team.is_first and block.trained:
                with sweep(block, ordered) as use:
                    self._workers.map(partial(self._embedding_backward, block.pieces[0], use), ordered)
        for pack in ordered:
            dx_TD = self._stash.pop(("dx", self._layers.start, pack))
            if not self._team.is_first:
                self._team.send(dx_TD, self._team.rank - 1)

    def _layer_groups(self) -> list[range]:
        """The layers that are in use at one time. No thread starts on a group until all have finished the last."""
        if self._plan.overlaps_layers:
            return [self._layers]
        return [range(layer, layer + 1) for layer in self._layers]

    def _receive(self, pack: Pack, rank: int) -> Tensor:
        return self._team.receive(self._prototype.new_empty(len(pack), self._architecture.hidden), rank)

    @contextmanager
    def _using(self, block: Block, following: Block | None = None) -> Iterator[BlockInUse]:
        use = self._uses[block]
        if not use.weights and block not in self._blocks.embedding:
            use.weights = self._supply.ready(block)
        if following:
            self._supply.read_ahead(following)
        yield use
        if not self._supply.stays_ready(block):
            use.weights = {}

    @contextmanager
    def _sweep(self, gradient: Gradient, rows_after: int, block: Block, packs: Sequence[Pack]) -> Iterator[BlockInUse]:
        """A block ready for a backward pass. One in which nothing trains gets no accumulator."""
        with self._using(block, self._next_backward.get(block)) as use, ExitStack() as stack:
            if block.trained:
                tiles = [tile for pack in packs for tile in pack.tiles]
                use.accumulator = stack.enter_context(gradient.open(block, rows_after, self._plan.home(block)))
                use.tickets = dict(zip(tiles, use.accumulator.queue([tile.row for tile in tiles]), strict=True))
            yield use
            use.accumulator = None

    def _admit(self, packs: Sequence[Pack], values_per_token: int) -> set[Pack]:
        """The packs whose activations there is room to keep."""
        admitted = set()
        for pack in packs:
            tokens = sum(padded(len(tile), self._tiling) for tile in pack.tiles)
            needed = tokens * values_per_token * self._prototype.element_size()
            if pack.trains and needed <= self._keep_bytes:
                self._keep_bytes -= needed
                admitted.add(pack)
        return admitted

    def _drop_carries(self, use: BlockInUse, packs: Sequence[Pack]) -> None:
        rows = {tile.row for pack in packs for tile in pack.tiles}
        self._stash.discard_where(lambda key: key[0] == use.block.key and key[1] in rows)

    def _embed(self, packs: Sequence[Pack]) -> None:
        blocks, loader = self._blocks.embedding, self._supply.loader
        slices = [self._supply.held(block)[MATRIX] for block in blocks] if self._supply.is_resident(blocks[0]) else None
        for pack in packs:
            x_TD = loader.as_activations(_looked_up(slices, pack.inputs)) if slices else loader.embeddings(pack.inputs)
            self._stash.put(("x", 0, pack), x_TD)

    def _layer(self, layer: int, pack: Pack, x_TD: Tensor, *, pulls_back: bool) -> tuple[Tensor, Pullback]:
        ctx = PackContext(self._uses[self._blocks.layers[layer]], pack.tiles, pack.cuts, pulls_back=pulls_back)
        return decoder_layer(ctx, self._architecture, layer, x_TD, stops_at_mlp=layer < self._idle_mixers)

    def _layers_forward(self, layers: range, packs: Sequence[Pack]) -> None:
        kept = {
            layer: self._admit(packs, kept_values(self._architecture, layer, self._tiling.delta_chunk))
            for layer in layers
        }

        def run(task: tuple[int, Pack]) -> None:
            layer, pack = task
            take = self._stash.get if pack.trains and pack not in kept[layer] else self._stash.pop
            y_TD, back = self._layer(layer, pack, take(("x", layer, pack)), pulls_back=pack in kept[layer])
            if pack in kept[layer]:
                self._pullbacks[layer, pack] = back
            self._stash.put(("x", layer + 1, pack), y_TD)
            self._progress.advance(self._flops(layer, pack))

        with ExitStack() as stack:
            blocks = self._blocks.layers[layers.start : layers.stop]
            uses = [stack.enter_context(self._using(block, self._next_forward.get(block))) for block in blocks]
            self._workers.map(run, product(layers, packs))
        for use in uses:
            self._drop_carries(use, [pack for pack in packs if not pack.trains])

    def _pack_backward(self, task: tuple[int, Pack]) -> None:
        layer, pack = task
        back = self._pullbacks.pop(task, None)
        if back is None:
            _, back = self._layer(layer, pack, self._stash.pop(("x", layer, pack)), pulls_back=True)
        self._stash.put(("dx", layer, pack), back(self._stash.pop(("dx", layer + 1, pack))))
        self._progress.advance(2 * self._flops(layer, pack))

    def _final_norm(self, use: BlockInUse, pack: Pack, x_TD: Tensor) -> tuple[Tensor, Pullback]:
        x_KD = torch.cat([x_TD[cut] for cut in pack.scoring_cuts])
        model = self._architecture
        return rms_norm(_on_targets(use, pack), FINAL_NORM, x_KD, model.eps, model.zero_centred_norm)

    def _score(self, packs: Sequence[Pack], readout: Readout) -> dict[int, Scores]:
        def normalise(pack: Pack) -> None:
            x_TD = (self._stash.get if pack.trains else self._stash.pop)(("x", self._layers.stop, pack))
            if len(pack.targets):
                self._stash.put(("normed", pack), self._final_norm(use, pack, x_TD)[0])
                self._logits[pack] = PackLogits(pack.targets, readout, self._prototype)

        def run(block: Block, kept: set[Pack], pack: Pack) -> None:
            x_KD = self._stash.get(("normed", pack))
            self._logits[pack].forward(_on_targets(use, pack), block.pieces[0].first_row, x_KD, keep=pack in kept)
            self._progress.advance(self._output_flops(pack, block))

        with self._using(self._blocks.final_norm) as use:
            self._workers.map(normalise, packs)
        scoring = [pack for pack in packs if len(pack.targets)]
        if readout.only_states:
            return self._states(scoring)
        for block in self._blocks.output:
            with self._using(block, self._next_forward.get(block)) as use:
                self._workers.map(partial(run, block, self._admit(scoring, block.pieces[0].shape[0])), scoring)
        parts = defaultdict(list)
        for pack in scoring:
            scores = self._logits[pack].scores()
            for tile, cut in zip(pack.tiles, pack.scored_cuts, strict=True):
                parts[tile.row].append(scores.part(cut))
            if not pack.trains:
                del self._logits[pack]
                self._stash.discard(("normed", pack))
        return {row: Scores.join(each) for row, each in parts.items()}

    def _states(self, packs: Sequence[Pack]) -> dict[int, Scores]:
        self._logits.clear()
        parts = defaultdict(list)
        for pack in packs:
            states_KD = self._stash.pop(("normed", pack)).cpu().numpy()
            for tile, cut in zip(pack.tiles, pack.scored_cuts, strict=True):
                parts[tile.row].append(states_KD[cut])
        return {row: Scores.of_states(np.concatenate(each)) for row, each in parts.items()}

    def _slice_backward(self, block: Block, use: BlockInUse, losses: Mapping[int, RowLoss], pack: Pack) -> None:
        first_id = block.pieces[0].first_row
        dlogp_K = np.concatenate([losses[tile.row].dlogp_K[tile.scored] for tile in pack.tiles])
        dtop_KN = np.concatenate([losses[tile.row].dtop_KN[tile.scored] for tile in pack.tiles])
        x_KD = self._stash.get(("normed", pack))
        dx_KD = self._logits[pack].backward(_on_targets(use, pack), first_id, x_KD, dlogp_K, dtop_KN)
        self._stash.put(("dnormed", pack), dx_KD.add_(self._stash.pop(("dnormed", pack))) if first_id else dx_KD)
        self._progress.advance(2 * self._output_flops(pack, block))

    def _norm_backward(self, use: BlockInUse, pack: Pack) -> None:
        x_TD, ctx = self._stash.pop(("x", self._layers.stop, pack)), _on_targets(use, pack)
        dx_TD = torch.zeros_like(x_TD)
        if len(pack.targets):
            del self._logits[pack]
            self._stash.discard(("normed", pack))
            _, back = self._final_norm(use, pack, x_TD)
            dx_KD = back(ctx.round(self._stash.pop(("dnormed", pack))))
            for tokens, targets in zip(pack.scoring_cuts, pack.scored_cuts, strict=True):
                dx_TD[tokens] = dx_KD[targets]
        else:
            ctx.add_sum(FINAL_NORM, dx_TD[:0])  # It has nothing to add, but must take its turn.
        self._stash.put(("dx", self._layers.stop, pack), dx_TD)

    def _embedding_backward(self, piece: Piece, use: BlockInUse, pack: Pack) -> None:
        ctx = PackContext(use, pack.tiles, pack.cuts)

        def dx_of(cut: slice) -> Tensor:
            return self._stash.get(("dx", 0, pack))[cut]

        for tile, cut in zip(pack.tiles, pack.cuts, strict=True):
            rows_T = np.where(tile.inputs == self._architecture.pad_token, -1, tile.inputs - piece.first_row)
            ctx.add(MATRIX, tile, Scattered(rows_T, partial(dx_of, cut), self._prototype, piece.shape[1]))


def _on_targets(use: BlockInUse, pack: Pack) -> PackContext:
    """For tensors that hold only the tokens that predict a target."""
    return PackContext(use, pack.tiles, pack.scored_cuts)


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
