"""`replay turn` and `replay doctor`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from replay.commands import shared
from replay.commands.shared import Output, argument, option
from replay.errors import InputError

if TYPE_CHECKING:
    from replay.audit.options import Options

_PLACE, _INPUTS, _MACHINE = "DIR|URL|hf://", "Your own copies", "Machine"
DepthFlag = Annotated[str, option("--depth", "documents, weights or full (the default).", "DEPTH")]
HeadFlag = Annotated[str | None, option("--head", "The checkpoint that the turn started from.", _PLACE, _INPUTS)]
ReferenceFlag = Annotated[str | None, option("--reference", "The KL reference.", _PLACE, _INPUTS)]
CandidateFlag = Annotated[str | None, option("--candidate", "The checkpoint that the turn made.", _PLACE, _INPUTS)]
MasterFlag = Annotated[str | None, option("--master", "The head's fp32 master.", _PLACE, _INPUTS)]
BatchFlag = Annotated[Path | None, option("--batch", "A miner's copy of a withheld batch.", "FILE", _INPUTS)]
SampleFlag = Annotated[int | None, option("--sample", "Score N random rollouts, with no backward pass.", "N")]
SetFlag = Annotated[list[str] | None, option("--set", "Override a recipe value, as overlong_end=12288.", "NAME=VALUE")]
PrecisionFlag = Annotated[str, option("--precision", "fp32 (the default), fp64 or bf16.", "TYPE", _MACHINE)]
DeviceFlag = Annotated[str, option("--device", "cpu (the default), cuda or cuda:N.", "DEVICE", _MACHINE)]
ThreadsFlag = Annotated[int | None, option("--threads", "Default: the physical cores.", "N", _MACHINE)]
MemoryFlag = Annotated[str | None, option("--max-memory", "Such as 8GB. Default: from what is free.", "SIZE", _MACHINE)]


def build_options(flags: dict[str, Any]) -> "Options":
    """From a command's own arguments, by name."""
    from replay.audit.options import Options, given_places
    from replay.engine.settings import Settings
    from replay.publishers.affine.turn.recipe import parse_overrides

    memory = shared.parse_size(flags.get("max_memory"), "--max-memory")
    return Options(
        flags.get("depth", "full"),
        given_places(**{role: flags.get(role) for role in ("head", "reference", "candidate", "master")}),
        flags.get("batch"),
        flags.get("out"),
        flags.get("sample"),
        flags.get("seed"),
        parse_overrides({pair.partition("=")[0]: pair.partition("=")[2] for pair in flags.get("overrides") or ()}),
        Settings(flags.get("precision", "fp64"), flags.get("device", "cpu"), flags.get("threads"), memory),
    )


def turn(
    epoch: Annotated[
        str | None, argument("EPOCH", "214, e214, a full id, latest, or a range such as 196..273.")
    ] = None,
    depth: DepthFlag = "full",
    sample: SampleFlag = None,
    seed: Annotated[int | None, option("--seed", "The auditor's seed. Default: a fresh random one.", "N")] = None,
    since_last: Annotated[bool, option("--since-last", "Audit the turns that the last such run did not.")] = False,
    overrides: SetFlag = None,
    out: Annotated[Path | None, option("--out", "Save the replayed checkpoint here.", "DIR")] = None,
    head: HeadFlag = None,
    reference: ReferenceFlag = None,
    candidate: CandidateFlag = None,
    master: MasterFlag = None,
    batch: BatchFlag = None,
    precision: PrecisionFlag = "fp32",
    device: DeviceFlag = "cpu",
    threads: ThreadsFlag = None,
    max_memory: MemoryFlag = None,
    source: shared.SourceFlag = None,
    authority: shared.AuthorityFlag = None,
    offline: shared.OfflineFlag = False,
    as_of: shared.AsOfFlag = None,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Audit one training turn, or a range of them."""
    options, output = build_options(locals()), Output(as_json, html, require, verbose)
    from replay.audit.ranges import audit_range
    from replay.engine.launch import leading
    from replay.publishers.affine.source import Source
    from replay.publishers.affine.turn.audit import audit_turn
    from replay.rendering.progress import TerminalProgress

    if epoch is None and not since_last:
        raise InputError("EPOCH is missing; give one such as 214, latest or 196..273, or use --since-last")
    site = Source(source, authority, offline, shared.parse_time(as_of))
    with leading(options.settings) as settings, TerminalProgress() as progress:
        if settings is None:
            return
        options, exit_code = replace(options, settings=settings), None
        if since_last or ".." in str(epoch):
            first, _, last = (epoch or "").partition("..")
            report, exit_code = audit_range(site, first, last, since_last, options, require or (), progress)
            output = replace(output, require=None)
        else:
            publisher = site.open()
            report = audit_turn(publisher, publisher.resolve(str(epoch)), options, progress)
    output.emit(report, exit_code)


def doctor(
    epoch: Annotated[str | None, argument("[EPOCH]", "Default: latest with a source, else the machine alone.")] = None,
    depth: DepthFlag = "full",
    sample: SampleFlag = None,
    overrides: SetFlag = None,
    head: HeadFlag = None,
    reference: ReferenceFlag = None,
    candidate: CandidateFlag = None,
    master: MasterFlag = None,
    batch: BatchFlag = None,
    precision: PrecisionFlag = "fp32",
    device: DeviceFlag = "cpu",
    threads: ThreadsFlag = None,
    max_memory: MemoryFlag = None,
    source: shared.SourceFlag = None,
    authority: shared.AuthorityFlag = None,
    offline: shared.OfflineFlag = False,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Say what download, disk, memory and time a turn needs, before any of it is spent."""
    options, output = build_options(locals()), Output(as_json, html, None, verbose)
    from replay.audit.doctor import describe_machine, examine
    from replay.publishers.affine.source import Source

    site = Source(source, authority, offline)
    if epoch is None and site.named is None:
        output.emit(describe_machine(options))
    publisher = site.open()
    output.emit(examine(publisher, publisher.resolve(epoch or "latest"), options))
