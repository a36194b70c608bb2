"""`verify sql`, `verify gold-cache` and `verify bundle`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from replay.commands import shared
from replay.commands.shared import Output, argument, option

if TYPE_CHECKING:
    from replay.sql.running import Pool

_SANDBOX, _FINER = "Sandbox", "FINER-SQL"
DatabasesFlag = Annotated[
    list[Path], option("--databases", "A folder of <db_id>/<db_id>.sqlite. It may repeat.", "DIR")
]
TimeoutFlag = Annotated[float, option("--timeout", "For each question. Default: 30.", "SECONDS", _SANDBOX)]
MemoryFlag = Annotated[str, option("--max-memory", "For each worker. Default: 2GB.", "SIZE", _SANDBOX)]
RowsFlag = Annotated[int, option("--max-rows", "Distinct rows of a result. Default: 1000000.", "N", _SANDBOX)]
WorkersFlag = Annotated[int | None, option("--workers", "Default: the physical cores.", "N", _SANDBOX)]


def _pool(timeout: float, max_memory: str, max_rows: int, workers: int | None) -> "Pool":
    from replay.sql.running import Pool
    from replay.sql.sandbox import Limits

    return Pool(Limits(timeout, shared.parse_size(max_memory, "--max-memory") or 0, max_rows), workers)


def sql(
    predictions: Annotated[
        list[Path], argument("PREDICTIONS", "Several are ranked, and the first is reported in full.")
    ],
    databases: DatabasesFlag,
    gold: Annotated[Path | None, option("--gold", "dev.json, JSON Lines or dev_gold.sql.", "FILE")] = None,
    claimed: Annotated[str | None, option("--claimed", "The published accuracy.", "PERCENT")] = None,
    subset: Annotated[bool, option("--subset", "The claim is about only the questions that the file answers.")] = False,
    show: Annotated[list[str] | None, option("--show", "A question, its queries and differing rows.", "ID")] = None,
    sql_field: Annotated[list[str] | None, option("--sql-field", "The field that holds the query.", "NAME")] = None,
    against: Annotated[Path | None, option("--against", "Compare the first file with this one.", "OTHER")] = None,
    z_min: Annotated[float, option("--z-min", "The gate's bar. Default: 0.", "Z")] = 0.0,
    rule: Annotated[str, option("--rule", "bird (the default), or finer to add its reward.", "RULE", _FINER)] = "bird",
    vote: Annotated[str, option("--vote", "vav (the default) or majority.", "RULE", _FINER)] = "vav",
    atomic_e: Annotated[float, option("--atomic-e", "Default: 0.05.", "E", _FINER)] = 0.05,
    atomic_beta: Annotated[float, option("--atomic-beta", "Default: 0.79.", "B", _FINER)] = 0.79,
    timeout: TimeoutFlag = 30.0,
    max_memory: MemoryFlag = "2GB",
    max_rows: RowsFlag = 10**6,
    workers: WorkersFlag = None,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Regrade, compare and rank text-to-SQL predictions.

    Examples:
        verify sql mine.json --gold dev.json --databases dbs --claimed 66.67
        verify sql mine.json --gold dev.json --databases dbs --against old.json
        verify sql mine.json --gold dev.json --databases dbs --show 720
    """
    from replay.rendering.progress import TerminalProgress
    from replay.sql.audit import audit_sql
    from replay.sql.finer import AtomicBonus
    from replay.sql.request import Request

    output, pool = Output(as_json, html, require, verbose), _pool(timeout, max_memory, max_rows, workers)
    request = Request(
        files=predictions,
        gold=gold,
        databases=databases,
        against=against,
        claimed=claimed,
        is_claim_about_subset=subset,
        show=show or (),
        sql_fields=sql_field or (),
        lists_all=verbose,
        rule=rule,
        vote=vote,
        z_min=z_min,
        bonus=AtomicBonus(e=atomic_e, beta=atomic_beta),
        pool=pool,
    )
    with TerminalProgress() as progress:
        report = audit_sql(request, progress)
    output.emit(report)


def gold_cache(
    file: Annotated[Path, argument("FILE", "gt_rows_cache.pkl or .pkl.gz. It is never unpickled.")],
    databases: DatabasesFlag,
    sample: Annotated[int | None, option("--sample", "Rerun only N random golds.", "N")] = None,
    seed: Annotated[int | None, option("--seed", "For the sample. Default: a fresh random one.", "N")] = None,
    timeout: TimeoutFlag = 30.0,
    max_memory: MemoryFlag = "2GB",
    workers: WorkersFlag = None,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Audit a FINER-SQL gold-rows cache.

    Example:
        verify gold-cache gt_rows_cache.pkl --databases dbs --sample 100
    """
    from replay.rendering.progress import TerminalProgress
    from replay.sql.gold_cache import audit_cache

    output = Output(as_json, html, require, verbose)
    with TerminalProgress() as progress:
        report = audit_cache(file, databases, sample, seed, _pool(timeout, max_memory, 10**6, workers), progress)
    output.emit(report)


def bundle(
    place: Annotated[str, argument("DIR|hf://", "A folder or Hub repository of archives, or the unpacked tree.")],
    manifest: Annotated[Path | None, option("--manifest", "Check the archives against these sums.", "FILE")] = None,
    write: Annotated[Path | None, option("--write-manifest", "Write their checksums.", "FILE")] = None,
    offline: shared.OfflineFlag = False,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Check a FINER-SQL bundle's parts against each other. Needs the `bundle` extra.

    Example:
        verify bundle finer-sql --write-manifest sums.json
    """
    from replay.rendering.progress import TerminalProgress
    from replay.sql.bundle import audit_bundle

    output = Output(as_json, html, require, verbose)
    with TerminalProgress() as progress:
        report = audit_bundle(place, manifest, write, offline, progress)
    output.emit(report)
