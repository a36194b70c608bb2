"""The public functions. Each imports its audit when called, so that `import replay` stays quick."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from replay.report import Report

Place = str | os.PathLike[str]


def audit_turn(
    epoch: int | str,
    source: Place | None = None,
    *,
    depth: str = "full",
    head: Place | None = None,
    reference: Place | None = None,
    candidate: Place | None = None,
    master: Place | None = None,
    batch: Place | None = None,
    out: Place | None = None,
    sample: int | None = None,
    seed: int | None = None,
    overrides: Mapping[str, float] | None = None,
    precision: str = "fp32",
    device: str = "cpu",
    threads: int | None = None,
    max_memory: int | None = None,
    authority: str | None = None,
    offline: bool = False,
    require: Iterable[str] = (),
) -> Report:
    """What `replay turn` does, with its flags as arguments. Raises ReplayError where the command exits with 2."""
    from replay.audit import audit
    from replay.audit.options import Options, given_places
    from replay.audit.reporting import finished
    from replay.engine.settings import Settings
    from replay.progress import Progress
    from replay.publishers.affine.source import Source
    from replay.publishers.affine.turn.recipe import parse_overrides
    from replay.publishers.affine.turn.step import describe_turn

    options = Options(
        depth,
        given_places(head=head, reference=reference, candidate=candidate, master=master),
        None if batch is None else Path(batch),
        None if out is None else Path(out),
        sample,
        seed,
        parse_overrides(overrides or {}),
        Settings(precision, device, threads, max_memory),
    )
    publisher = Source(source, authority, offline).open()
    step = describe_turn(publisher, publisher.resolve(epoch), options)
    return finished(audit.audit_step(step, options, Progress()), require)


def verify_gate(
    epoch: int | Place,
    source: Place | None = None,
    *,
    block_hash: str | None = None,
    authority: str | None = None,
    offline: bool = False,
    require: Iterable[str] = (),
) -> Report:
    """What `verify gate-reveal` does. `epoch` may also be the path of a reveal or of a round's file."""
    from replay.audit.reporting import finished
    from replay.publishers.affine.gate.audit import audit_target
    from replay.publishers.affine.source import Source

    target = str(epoch) if isinstance(epoch, int) else os.fspath(epoch)
    return finished(audit_target(target, Source(source, authority, offline), block_hash), require)
