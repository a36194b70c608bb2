"""A trainer that runs the product's own engine. Only such a trainer can be replayed bit for bit on a large model."""

import tempfile
from contextlib import ExitStack

import numpy as np
import torch

from replay.checkpoints.folders import open_folder
from replay.engine.engine import Engine
from replay.engine.run import Run, Start
from replay.engine.settings import Settings
from replay.models.model import Model
from replay.progress import Progress
from replay.publishers.affine.turn.rewards import Overlong, Weighting
from replay.store.store import Store
from replay.training import rows as our
from replay.training.derail import Derail
from replay.training.losses.dual_clip import DualClipLoss, Support
from replay.training.optimizers.adamw import AdamW
from replay.training.plan import Plan, Stage, Weights
from simulator.trainer import Row, Tensors, Trainer
from simulator.wire import Json


class TwinTrainer(Trainer):
    def run(self, rows: list[Row], kl: float | None = None) -> tuple[list[Json], Tensors]:
        if rows is not self.rows or kl is not None:
            raise ValueError("the twin trains only on its whole batch")
        head = Model.of(open_folder(self.head, Progress()))
        start = Start(head, Model.of(open_folder(self.reference, Progress())))
        plan = self._plan()
        with tempfile.TemporaryDirectory() as cache, ExitStack() as stack:
            run = Run(Engine(Settings(self.precision), Store(cache), Progress()), plan, start)
            cut_rows = Derail(*self.rules.derail).find(plan.stages[0].rows, run)
            update = run.update(stack)
            records = [
                self._record(*each) for each in zip(cut_rows, update.scored.scores, update.scored.losses, strict=True)
            ]
            return records, {
                name: torch.from_numpy(update.gradient.read(name, 0, tensor.size)).float().view(tensor.shape)
                for name, tensor in head.tensors.items()
            }

    def _plan(self) -> Plan:
        """Only its gradient is used: the step is the simulator's own."""
        rules = self.rules
        overlong = Overlong(rules.overlong_start, rules.cap, penalty=0.5)
        weighting = Weighting(rules.loss_scale)
        rows = []
        for task in self.tasks:
            rewards = [overlong.reward(reply.score, len(reply.tokens)) for reply in task.replies]
            for reply, advantage in zip(task.replies, weighting.advantages(rewards), strict=True):
                tokens = our.TokenRow.of(np.array(task.prompt), np.array(reply.tokens))
                rows.append(our.Row(tokens, advantage, capped=reply.capped))
        loss = DualClipLoss(
            clip_ratio=0.2,
            dual_clip=3.0,
            kl=rules.applied_kl,
            support=Support(*rules.support) if rules.support else None,
            derail=Derail(*rules.derail),
            finds_derails=True,
        )
        weights = weighting.row_weights([len(row.tokens.targets) for row in rows])
        return Plan(Weights(), [Stage(rows, loss, AdamW(rules.lr), [list(enumerate(weights))])])

    def _record(self, row: our.Row, scores: our.Scores, loss: our.RowLoss) -> Json:
        record = {
            "loss": loss.loss,
            "loss_tokens": len(loss.dlogp_K),
            "derail_index": row.derail_index,
            "k3_kl_mean": loss.k3_mean,
            "actor_logprob_mean": our.mean(scores.logp_K),
        }
        if self.rules.support:
            record |= {"support_outside_tokens": loss.outside_tokens, "support_logq_mean": loss.logq_mean}
        return record
