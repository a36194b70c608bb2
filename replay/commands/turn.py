"""`replay turn` and `replay doctor`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from replay.commands import shared
from replay.commands.shared import Output, argument, option
from replay.errors import InputError

if TYPE_CHECKING:
    from replay.engine.settings import Settings
    from replay.report import Report

_PLACE, _INPUTS, _MACHINE = "DIR|URL|hf://", "Your own copies", "Machine"
DepthFlag = Annotated[str, option("--depth", "documents, weights or full (the default).", "DEPTH")]
HeadFlag = Annotated[str | None, option("--head", "The checkpoint that the turn started from.", _PLACE, _INPUTS)]
ReferenceFlag = Annotated[str | None, option("--reference", "The KL reference.", _PLACE, _INPUTS)]
CandidateFlag = Annotated[str | None, option("--candidate", "The checkpoint that the turn made.", _PLACE, _INPUTS)]
MasterFlag = Annotated[str | None, option("--master", "The head's fp32 master.", _PLACE, _INPUTS)]
BatchFlag = Annotated[Path | None, option("--batch", "A miner's copy of a withheld batch.", "FILE", _INPUTS)]
SampleFlag = Annotated[int | None, option("--sample", "Score N random rollouts, with no backward pass.", "N")]
UpdatesFlag = Annotated[int | None, option("--updates", "Stop a round's replay after N updates.", "N")]
SetFlag = Annotated[list[str] | None, option("--set", "Override a recipe value, as overlong_end=12288.", "NAME=VALUE")]
PrecisionFlag = Annotated[str, option("--precision", "fp32 (the default), fp64 or bf16.", "TYPE", _MACHINE)]
DeviceFlag = Annotated[str, option("--device", "cpu (the default), cuda or cuda:N.", "DEVICE", _MACHINE)]
ThreadsFlag = Annotated[int | None, option("--threads", "Default: the physical cores.", "N", _MACHINE)]
MemoryFlag = Annotated[str | None, option("--max-memory", "Such as 8GB. Default: from what is free.", "SIZE", _MACHINE)]


def build_settings(precision: str, device: str, threads: int | None, max_memory: str | None) -> "Settings":
    """From the flags of the Machine panel."""
    from replay.engine.settings import Settings

    return Settings(precision, device, threads, shared.parse_size(max_memory, "--max-memory"))


def parse_set(pairs: list[str] | None) -> dict[str, Any]:
    """From each NAME=VALUE of --set."""
    from replay.publishers.affine.turn.recipe import parse_overrides

    return parse_overrides({name: value for name, _, value in (pair.partition("=") for pair in pairs or ())})


def turn(
    epoch: Annotated[
        str | None, argument("EPOCH", "214, e214, a full id, latest, or a range such as 196..273.")
    ] = None,
    hotkey: Annotated[
        str | None, option("--hotkey", "This miner's turns: with no EPOCH, their newest.", "SS58")
    ] = None,
    uid: Annotated[int | None, option("--uid", "The same, by UID, which passes between hotkeys.", "N")] = None,
    depth: DepthFlag = "full",
    sample: SampleFlag = None,
    seed: Annotated[int | None, option("--seed", "The auditor's seed. Default: a fresh random one.", "N")] = None,
    since_last: Annotated[bool, option("--since-last", "Audit what is new, and retry what was undecided.")] = False,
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
    """Audit one training turn, or a range of them. A RED is also explained.

    Examples:
        replay turn latest --depth weights
        replay turn 214..216 --depth documents --html turns.html
        replay turn --since-last --depth weights
        # With no network, in a checkout:
        replay turn 1 --source fixtures/rollout-dropped/site
    """
    from replay.audit.audit import audit_step
    from replay.audit.options import Options, given_places
    from replay.audit.ranges import audit_range, require_no_single_files
    from replay.engine.launch import leading
    from replay.publishers.affine.source import Source
    from replay.publishers.affine.turn.lookup import audit_chosen_turn
    from replay.publishers.affine.turn.series import miner_series, turn_series
    from replay.publishers.affine.turn.step import describe_turn
    from replay.publishers.miner import NamedMiner
    from replay.rendering.progress import TerminalProgress

    options = Options(
        depth=depth,
        given=given_places(head=head, reference=reference, candidate=candidate, master=master),
        batch=batch,
        out=out,
        sample=sample,
        seed=seed,
        overrides=parse_set(overrides),
        settings=build_settings(precision, device, threads, max_memory),
    )
    output = Output(as_json, html, require, verbose)
    miner = NamedMiner(hotkey, uid)
    if epoch is None and not since_last and not miner.is_named:
        raise InputError("EPOCH is missing; give one such as 214, latest or 196..273, or use --hotkey or --since-last")
    site = Source(source, authority, offline, shared.parse_time(as_of))
    exit_code = None
    with leading(options.settings) as settings, TerminalProgress() as progress:
        if settings is None:
            return
        options = replace(options, settings=settings)
        if since_last or ".." in str(epoch):
            require_no_single_files(options)
            first, _, last = (epoch or "").partition("..")
            if miner.is_named:
                series = miner_series(site, first, last, miner)
            else:
                series = turn_series(site, first, last, only_listed=since_last)
            report, exit_code = audit_range(series, options, require or (), progress, since_last=since_last)
            output = replace(output, require=None)
        else:

            def audit(chosen: str) -> "Report":
                publisher = site.open()
                return audit_step(describe_turn(publisher, publisher.resolve(chosen), options), options, progress)

            report = audit_chosen_turn(site, epoch, miner, audit)
    output.emit(report, exit_code)


def doctor(
    epoch: Annotated[
        str | None, argument("EPOCH|ROUND", "Default: latest with a source, else the machine alone.")
    ] = None,
    depth: DepthFlag = "full",
    sample: SampleFlag = None,
    updates: UpdatesFlag = None,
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
    """Say what download, disk, memory and time a turn or a round needs, before any of it is spent.

    Examples:
        replay doctor
        replay doctor latest --max-memory 8GB
    """
    from replay.audit.audit import examine_step
    from replay.audit.doctor import describe_machine
    from replay.audit.options import Options, given_places
    from replay.progress import Progress
    from replay.publishers.protocol import Request
    from replay.publishers.protocols import protocol_of_step
    from replay.publishers.source import SiteChoice

    options = Options(
        depth=depth,
        given=given_places(head=head, reference=reference, candidate=candidate, master=master),
        batch=batch,
        sample=sample,
        overrides=parse_set(overrides),
        settings=build_settings(precision, device, threads, max_memory),
        updates=updates,
    )
    output = Output(as_json, html, None, verbose)
    choice = SiteChoice(source, authority, offline)
    if epoch is None and choice.named is None:
        output.emit(describe_machine(options))
    target = epoch or "latest"
    step = protocol_of_step(choice, target).describe(choice, target, options, Request(), Progress())
    output.emit(examine_step(step, options))
