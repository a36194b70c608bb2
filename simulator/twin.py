"""A trainer that runs the product's own engine. Only such a trainer can be replayed bit for bit on a large model."""

import tempfile

import numpy as np
import torch

from replay.checkpoints.folders import open_folder
from replay.engine.engine import Engine
from replay.engine.replay import Replay
from replay.engine.settings import Settings
from replay.models.layout import trainables
from replay.progress import Progress
from replay.store.store import Store
from replay.training import batch, recipe
from simulator.trainer import Row, Tensors, Trainer
from simulator.wire import Json


class TwinTrainer(Trainer):
    def run(self, rows: list[Row], kl: float | None = None) -> tuple[list[Json], Tensors]:
        if rows is not self.rows or kl is not None:
            raise ValueError("the twin trains only on its whole batch")
        rules, head = self.rules, open_folder(self.head, Progress())
        groups = tuple(
            tuple(batch.Rollout(np.array(task.prompt), np.array(r.tokens), r.score, r.capped) for r in task.replies)
            for task in self.tasks
        )
        support = recipe.Support(*rules.support) if rules.support else None
        stated = recipe.Recipe(
            recipe.Overlong(rules.overlong_start, rules.cap, 0.5),
            recipe.Derail(*rules.derail),
            recipe.Objective(rules.loss_scale, rules.applied_kl, 0.2, 3.0, support),
            recipe.Update(rules.lr, 1e-8, 0.01, rules.tensor_cap, rules.norm_cap, rules.max_gradient_norm),
            None,
        )
        with tempfile.TemporaryDirectory() as cache:
            engine = Engine(Settings(self.precision), Store(cache), Progress())
            reference = open_folder(self.reference, Progress()) if rules.applied_kl else None
            replay = Replay(engine, head, reference, batch.Batch(groups), stated)
            with replay.backward(cuts := replay.derail_cuts()) as (scored, gradient):
                records = [
                    {"loss": its.loss, "loss_tokens": len(its.dlogp_K), "derail_index": cut, "k3_kl_mean": its.k3_mean}
                    | {"actor_logprob_mean": its.logp_mean}
                    | (
                        {"support_outside_tokens": its.outside_tokens, "support_logq_mean": its.logq_mean}
                        if support
                        else {}
                    )
                    for its, cut in zip(scored.losses, cuts, strict=True)
                ]
                return records, {
                    name: torch.from_numpy(gradient.read(name, 0, tensor.size)).float().view(tensor.shape)
                    for name, tensor in trainables(head).items()
                }
