"""Folding adapters into a master, and holding the result against the published hashes.

The fast product comes first, since a matching hash proves itself. A shard that differs is done again with the exact
product. It accuses only if the same code then reproduces that shard of the parent, which shows that we write files as
the publisher does and that no earlier fold is to blame.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from replay.audit.adaptation import Fold, Head, Route
from replay.audit.adapter.opening import Opener, note_unless_doubted, noting_failures
from replay.errors import InputError
from replay.findings import Attempt, Findings, check
from replay.folding.adapter import InvalidFoldError, LowRank
from replay.folding.fold import Folded, fold, require_fit
from replay.folding.layout import shard_of_part, shards_of
from replay.trust import Basis, basis_of_gap, nothing_to_check
from replay.wording import count, join_truncated


@dataclass(frozen=True)
class Rebuilt:
    files: Folded
    wrong_shards: list[str]
    """Those that differ from the published ones, in the head or in its master, even with the exact product."""
    needed_exact: bool


class Folding:
    """Runs folds from one route's master."""

    def __init__(self, route: Route, opener: Opener, threads: int) -> None:
        self.route = route
        self._opener = opener
        self._threads = threads
        master = opener.quickly(route.master)
        try:
            self.shards = shards_of(master)
        except InputError:
            self._check_master()
        self.earlier = [opener.low_rank(source) for source in route.adapters]
        self.require_fit(self.earlier)

    def _check_master(self) -> None:
        """The master was opened unread, so any surprise may be our own copy's rot. This raises if it is."""
        self.shards = shards_of(self._opener.checked(self.route.master))

    def require_fit(self, adapters: Sequence[LowRank]) -> None:
        """Raises InvalidFoldError unless each adapter fits the master."""
        for adapter in adapters:
            try:
                require_fit(self.shards, adapter)
            except InvalidFoldError:
                self._check_master()
                require_fit(self.shards, adapter)

    def run(self, adapters: Sequence[LowRank], names: Sequence[str], *, exact: bool, out: Path | None = None) -> Folded:
        """Some shards, after the route's adapters and then these."""
        return fold(
            {name: self.shards[name] for name in names},
            [*self.earlier, *adapters],
            exact=exact,
            part_bytes=self.route.part_bytes,
            threads=self._threads,
            progress=self._opener.progress,
            head_out=out,
        )

    def rebuild(self, adapters: Sequence[LowRank], head: Head, out: Path | None = None) -> Rebuilt:
        """Every shard, by the fast product or else by the exact one.

        With `out`, it is the head's own files that are wanted, and its master is not compared.
        """

        def differs(shard: str, ours: Folded) -> bool:
            differing = _differing_files(shard, ours, head)
            return shard in differing if out else bool(differing)

        quick, wrong = Folded({}, {}), list(self.shards)
        with suppress(InvalidFoldError, InputError):  # If it is no accident, the exact run meets it again.
            quick = self.run(adapters, wrong, exact=False, out=out)
            wrong = [name for name in wrong if differs(name, quick)]
        if not wrong:
            return Rebuilt(quick, [], needed_exact=False)
        self._check_master()
        exact = self.run(adapters, wrong, exact=True, out=out)
        files = Folded(quick.head_files | exact.head_files, quick.master_files | exact.master_files)
        return Rebuilt(files, [name for name in wrong if differs(name, files)], needed_exact=True)


def _parts(shard: str, master_files: Sequence[str]) -> set[str]:
    return {name for name in master_files if shard_of_part(name) == shard}


def _differing_parts(shard: str, ours: Folded, head: Head) -> list[str]:
    names = _parts(shard, [*ours.master_files, *head.master_files])
    return sorted(name for name in names if ours.master_files.get(name) != head.master_files.get(name))


def _differing_files(shard: str, ours: Folded, head: Head) -> list[str]:
    in_head = [shard] if ours.head_files[shard] != head.files.get(shard) else []
    return [*in_head, *_differing_parts(shard, ours, head)]


def describe_difference(shard: str, ours: Folded, head: Head) -> str:
    """The first file of a shard that differs, with both digests, and the names of the rest."""
    first, *rest = _differing_files(shard, ours, head)
    expected = (ours.head_files | ours.master_files).get(first, "no such file")
    found = {**head.files, **head.master_files}.get(first, "no such file")
    others = f" (its master's {join_truncated(rest, 2)} too)" if rest else ""
    return f"{first} of {head.name}: our fold has SHA-256 {expected}, and the manifest lists {found}{others}"


@check("fold.weights")
def check_folds(
    found: Findings,
    folds: Attempt[Sequence[Attempt[Fold]]],
    opener: Opener,
    threads: int,
    sections: list[dict[str, object]],
    assumption: str | None = None,
) -> str:
    """Each new head and its master are, bit for bit, the parent's master plus the adapter.

    `assumption` says why an adapter may honestly be of a kind that we do not know.
    """
    if not folds():
        raise nothing_to_check("nothing was folded into the head")
    proved = []
    for attempt in folds():
        if attempt.error:
            found.note(basis_of_gap(attempt.error), str(attempt.error))
            continue
        with noting_failures(found):
            folding = Folding(attempt().parent, opener, threads)
            proved.append(_check_fold(found, attempt(), folding, opener, sections, assumption))
    return "; ".join(proved)


def _check_fold(
    found: Findings,
    step: Fold,
    folding: Folding,
    opener: Opener,
    sections: list[dict[str, object]],
    assumption: str | None,
) -> str:
    try:
        adapters = [opener.low_rank(source) for source in step.adapters]
        folding.require_fit(adapters)
        rebuilt = folding.rebuild(adapters, step.child)
    except InvalidFoldError as error:
        # This raises too if the parent's own weights are not finite, which is no fault of this fold.
        folding.run([], list(folding.shards), exact=False)
        note_unless_doubted(found, f"{step.child.name} cannot be a fold: {error}", step.doubt or assumption)
        return ""
    foreign = sorted(name for name in step.child.master_files if shard_of_part(name) not in folding.shards)
    if foreign:
        note_unless_doubted(found, f"the master of {step.child.name} adds {join_truncated(foreign, 2)}", step.doubt)
    if rebuilt.wrong_shards:
        _blame(found, step, folding, rebuilt)
    sections.append(
        {
            "head": step.child.name,
            "from": step.parent.start.name,
            "adapters": len(folding.earlier) + len(adapters),
            "product": "exact" if rebuilt.needed_exact else "fast",
            "files": dict(sorted(rebuilt.files.head_files.items())),
            "master_files": dict(sorted(rebuilt.files.master_files.items())),
            "differing": rebuilt.wrong_shards,
        }
    )
    return f"{step.child.name} and its master are the fold, bit for bit, in all {count(len(folding.shards), 'shard')}"


def _blame(found: Findings, step: Fold, folding: Folding, rebuilt: Rebuilt) -> None:
    """Tell this fold's fault from an earlier one's, and from a way of writing files that we do not know."""
    parent = step.parent.head
    before = folding.run([], rebuilt.wrong_shards, exact=True)
    writes_heads_alike = len(rebuilt.wrong_shards) < len(folding.shards) or any(
        before.head_files[shard] == parent.files.get(shard) for shard in rebuilt.wrong_shards
    )
    for shard in rebuilt.wrong_shards:
        text = describe_difference(shard, rebuilt.files, step.child)
        if _differing_parts(shard, before, parent):
            cause = "an earlier fold is at fault, or" if folding.earlier else "so"
            gap = f"{shard} of the parent, {parent.name}, does not rebuild from {step.parent.start.name}"
            found.note(Basis.UNREAD, f"{gap}: {cause} the files are not laid out as we write them")
        elif step.doubt:
            found.note(Basis.INFERENCE, f"{text}, but {step.doubt}")
        elif not writes_heads_alike and not _differing_parts(shard, rebuilt.files, step.child):
            found.note(Basis.INFERENCE, f"{text}, but no shard shows that we write a head as the publisher does")
        else:
            found.note(Basis.RECORD, text)
