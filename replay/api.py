"""The public functions. Each imports its audit when called, so that `import replay` stays quick."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from replay.errors import ReplayError, explain, require_extra
from replay.progress import Progress
from replay.report import Report
from replay.wording import redact

Place = str | os.PathLike[str]


@contextmanager
def _only_replay_errors() -> Iterator[None]:
    """Whatever makes a command exit with 2 is a ReplayError here, with the first error as its cause."""
    try:
        yield
    except ReplayError:
        raise
    except Exception as error:
        raise ReplayError(redact(explain(error))) from error


@_only_replay_errors()
def audit_turn(
    epoch: int | str | None = None,
    source: Place | None = None,
    *,
    hotkey: str | None = None,
    uid: int | None = None,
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
    from replay.publishers.affine.source import Source
    from replay.publishers.affine.turn.lookup import audit_chosen_turn
    from replay.publishers.affine.turn.recipe import parse_overrides
    from replay.publishers.affine.turn.step import describe_turn
    from replay.publishers.miner import NamedMiner

    options = Options(
        depth,
        given_places(head=head, reference=reference, candidate=candidate, master=master),
        _path(batch),
        _path(out),
        sample,
        seed,
        parse_overrides(overrides or {}),
        Settings(precision, device, threads, max_memory),
    )
    site = Source(source, authority, offline)

    def audit_one(chosen: str) -> Report:
        publisher = site.open()
        return audit.audit_step(describe_turn(publisher, publisher.resolve(chosen), options), options, Progress())

    return finished(audit_chosen_turn(site, epoch, NamedMiner(hotkey, uid), audit_one), require)


@_only_replay_errors()
def audit_round(
    round: int | str,
    source: Place | None = None,
    *,
    depth: str = "full",
    hotkey: str | None = None,
    uid: int | None = None,
    block_hash: str | Iterable[str] | None = None,
    params: Place | None = None,
    tasks: Place | None = None,
    batch: Place | None = None,
    adapter: Place | None = None,
    head: Place | None = None,
    master: Place | None = None,
    updates: int | None = None,
    out: Place | None = None,
    precision: str = "fp32",
    device: str = "cpu",
    threads: int | None = None,
    max_memory: int | None = None,
    offline: bool = False,
    require: Iterable[str] = (),
) -> Report:
    """What `replay round` does for one round, with its flags as arguments. Raises ReplayError where it exits with 2."""
    from replay.audit import audit
    from replay.audit.options import Options, given_places
    from replay.audit.reporting import finished
    from replay.engine.settings import Settings
    from replay.publishers.affine_lora.protocol import Rounds
    from replay.publishers.protocol import Request
    from replay.publishers.source import SiteChoice

    given = given_places(head=head, master=master, adapter=adapter)
    settings = Settings(precision, device, threads, max_memory)
    options = Options(depth, given, _path(batch), _path(out), settings=settings, updates=updates)
    request = Request(_block_hashes(block_hash), hotkey, uid, _path(params), _path(tasks))
    step = Rounds().describe(SiteChoice(source, offline=offline), str(round), options, request, Progress())
    return finished(audit.audit_step(step, options, Progress()), require)


@_only_replay_errors()
def verify_gate(
    epoch: int | Place | None = None,
    source: Place | None = None,
    *,
    block_hash: str | Iterable[str] | None = None,
    authority: str | None = None,
    offline: bool = False,
    require: Iterable[str] = (),
    hotkey: str | None = None,
    uid: int | None = None,
    params: Place | None = None,
    tasks: Place | None = None,
) -> Report:
    """What `verify gate-reveal` does. `epoch` may also be a round, or the path of a reveal or of a round's file."""
    from replay.audit.reporting import finished
    from replay.publishers.gates import audit_gate
    from replay.publishers.protocol import Request
    from replay.publishers.source import SiteChoice

    target = None if epoch is None else str(epoch) if isinstance(epoch, int) else os.fspath(epoch)
    choice = SiteChoice(source, authority, offline)
    request = Request(_block_hashes(block_hash), hotkey, uid, _path(params), _path(tasks))
    return finished(audit_gate(choice, target, request), require)


def _path(place: Place | None) -> Path | None:
    return None if place is None else Path(place)


def _block_hashes(given: str | Iterable[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


@_only_replay_errors()
def record_trl(trainer: Any, folder: Place, steps: Iterable[int] | int | None = None) -> None:
    """Have TRL's GRPOTrainer write each chosen optimizer step, by default all, to folder/1, folder/2 and so on.

    Call it before `trainer.train()`, on every process. It says on stderr what the record will cost on disk, and does
    not change the run. Raises ReplayError for a trainer that it cannot record. So does `train()`, before its first
    step, if the folder already holds those steps or the disk is too small.
    """
    require_extra("trl", "trl")
    from replay.publishers.trl.recorder import attach

    attach(trainer, Path(folder).expanduser(), steps)


@_only_replay_errors()
def audit_step(
    path: Place,
    against: Place | None = None,
    *,
    depth: str = "full",
    base: Place | None = None,
    strict: bool = False,
    tolerance: float = 0.0,
    precision: str = "fp32",
    device: str = "cpu",
    threads: int | None = None,
    max_memory: int | None = None,
    offline: bool = False,
    require: Iterable[str] = (),
) -> Report:
    """What `replay step` does, for one recorded step or a folder of them. Raises ReplayError where it exits with 2."""
    from replay.audit.options import Options, given_places
    from replay.engine.settings import Settings
    from replay.recorded import judge_records

    options = Options(depth, given_places(base=base), settings=Settings(precision, device, threads, max_memory))
    old = _path(against)
    return judge_records(
        Path(path), old, options, Progress(), tolerance=tolerance, strict=strict, offline=offline, require=list(require)
    )
