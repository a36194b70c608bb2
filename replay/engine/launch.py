"""Running under torchrun: rank 0 audits, and the other ranks run their layers of each job that it sends."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

from replay.engine.settings import Settings, local_ranks
from replay.errors import InputError
from replay.progress import Progress

PATIENCE = timedelta(days=30)
"""Ranks wait while rank 0 downloads, and while another rank works through a wave."""


def rank_settings(settings: Settings) -> Settings:
    """Each rank of a machine takes its own GPU, since NCCL refuses two on one."""
    if settings.device == "cuda":
        return replace(settings, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    if settings.on_gpu and local_ranks() > 1:
        raise InputError(
            f"--device: {settings.device} would put {local_ranks()} ranks on one GPU; "
            "use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    return settings


@contextmanager
def leading(settings: Settings) -> Iterator[Settings | None]:
    """The leader's settings. Any other rank serves until the leader is done, and then gets None."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield settings
        return
    import torch
    from torch import distributed

    from replay.engine import machine, team
    from replay.engine.loading import LoadedWeights
    from replay.models import fused

    settings = rank_settings(settings)
    device = machine.prototype(settings).device
    if settings.on_gpu:
        torch.cuda.set_device(device)
        fused.choose(settings.device)  # On this thread, whose current GPU is the rank's own.
    distributed.init_process_group("cpu:gloo,cuda:nccl" if settings.on_gpu else "gloo", timeout=PATIENCE)
    ranks = team.DistributedTeam()
    reset = team.CURRENT.set(ranks)
    loaded = LoadedWeights()
    try:
        while not ranks.is_first and (job := ranks.broadcast(None)):
            replace(job, settings=replace(job.settings, device=settings.device)).run(ranks, loaded, Progress())
        yield settings if ranks.is_first else None
    finally:
        team.CURRENT.reset(reset)
        if not ranks.is_busy:
            if ranks.is_first:
                ranks.broadcast(None)
            distributed.destroy_process_group()
