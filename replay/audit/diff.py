"""Two checkpoints, tensor by tensor and file by file."""

import filecmp
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from replay.checkpoints.checkpoint import Checkpoint, tensor_kind
from replay.checkpoints.gaps import Gaps, Number
from replay.checkpoints.sources import CheckpointSource
from replay.checkpoints.tally import Tally
from replay.checkpoints.tensors import StoredTensor
from replay.errors import InputError
from replay.findings import Findings, check, contrast
from replay.models.layout import OUTPUT, is_never_loaded, tied_matrix
from replay.progress import Progress
from replay.report import Report
from replay.trust import Basis
from replay.wording import brief, count, join_truncated


@dataclass
class Comparison:
    """What is known of two checkpoints' tensors."""

    pairs: dict[str, tuple[StoredTensor, StoredTensor]] = field(default_factory=dict)
    misfits: list[str] = field(default_factory=list)
    """A sentence for each tensor that is missing, extra or of another shape."""
    spare: list[str] = field(default_factory=list)
    """Tensors that only one side stores, and that its model would not miss."""
    gaps: dict[str, Gaps] = field(default_factory=dict)

    @property
    def changed(self) -> list[str]:
        """The tensors whose values differ. Those with NaN or an infinity come first, then the most changed."""
        names = (name for name, gaps in self.gaps.items() if gaps.differing)
        return sorted(names, key=lambda name: (not self.gaps[name].not_finite, -self.gaps[name].differing))

    @property
    def retyped(self) -> list[str]:
        return [name for name, (first, second) in self.pairs.items() if first.dtype != second.dtype]

    @property
    def differing(self) -> int:
        return sum(gaps.differing for gaps in self.gaps.values())

    @property
    def has_equal_values(self) -> bool:
        return not self.misfits and not self.differing

    @property
    def has_equal_bits(self) -> bool:
        has_other_bits = any(gaps.other_bits for gaps in self.gaps.values())
        return self.has_equal_values and not (self.retyped or self.spare or has_other_bits)

    def example(self, name: str) -> str | None:
        """One pair of values that differ."""
        example = self.gaps[name].example
        if example is None:
            return None
        at, first, second = example
        return _contrast(f"{brief(name, 120)}{self.pairs[name][0].index(at)}", first, second)


@dataclass(frozen=True)
class Files:
    differing: list[str]
    unseen: list[str]
    """On both sides, but not downloaded."""


def compare(
    find: Callable[[str], CheckpointSource], first: str, second: str, base: str | None, progress: Progress
) -> Report:
    """`find` turns what the user typed into a checkpoint."""
    with ExitStack() as stack:
        a = find(first).open(stack, progress)
        b = find(second).open(stack, progress)
        sides = {"A": a, "B": b}
        comparison = _paired(a, b)
        starts = {}
        if base:
            sides["the base"] = find(base).open(stack, progress)
            starts = _starts(a, sides["the base"], base)
        progress.start("Comparing", len(comparison.pairs))
        for name, pair in comparison.pairs.items():
            comparison.gaps[name] = Gaps.between(*pair, starts.get(pair[0].name))
            progress.advance(1)
        return _report(sides, comparison, _compare_files(a, b), has_base=bool(base))


def _paired(a: Checkpoint, b: Checkpoint) -> Comparison:
    """Each tensor with its counterpart in the model that transformers would load."""
    comparison = Comparison()
    first = dict(a.tensors)
    second = dict(b.tensors)
    if first.keys() != second.keys() and (tied_a := tied_matrix(a)) and (tied_b := tied_matrix(b)):
        # One matrix on each side, stored under either name or both.
        embedding = tied_b.name if tied_a.name == OUTPUT else tied_a.name
        if OUTPUT in first.keys() ^ second.keys() or (tied_a.name == OUTPUT) != (tied_b.name == OUTPUT):
            comparison.spare.append(OUTPUT)
            for tensors, matrix in ((first, tied_a), (second, tied_b)):
                tensors.pop(OUTPUT, None)
                tensors[embedding if matrix.name == OUTPUT else matrix.name] = matrix
    for name in first | second:
        old = first.get(name)
        new = second.get(name)
        if old and new and old.shape == new.shape:
            comparison.pairs[name] = old, new
        elif not (old and new) and is_never_loaded(name):
            comparison.spare.append(name)
        else:
            comparison.misfits.append(contrast(brief(name, 120), tensor_kind(old), tensor_kind(new)))
    return comparison


def _starts(a: Checkpoint, head: Checkpoint, place: str) -> dict[str, StoredTensor]:
    """The head's tensors, under A's names."""
    paired = _paired(a, head)
    if paired.misfits:
        raise InputError(f"{place}: its tensors are not A's ({paired.misfits[0]}); give --base their common head")
    starts = {own.name: start for own, start in paired.pairs.values()}
    if OUTPUT in paired.spare and (matrix := tied_matrix(head)):
        starts[OUTPUT] = matrix
    return starts


def _compare_files(a: Checkpoint, b: Checkpoint) -> Files:
    """Strays count too: folders are not identical if only their READMEs differ."""
    in_a = {*a.files, *a.strays}
    in_b = {*b.files, *b.strays}
    differing = in_a ^ in_b
    unseen = []
    for name in sorted(in_a & in_b):
        if name in a.files and name in b.files:
            is_same = a.files[name] == b.files[name]
        else:
            try:
                is_same = filecmp.cmp(a.folder / name, b.folder / name, shallow=False)
            except OSError:
                unseen.append(name)
                continue
        if not is_same:
            differing.add(name)
    return Files(sorted(differing), unseen)


def _contrast(where: str, first: Number, second: Number) -> str:
    """With every digit, if nine do not tell the two apart."""
    shown = [brief(first), brief(second)]
    if shown[0] == shown[1]:
        shown = [repr(first), repr(second)]
    return f"{where} expected {shown[0]}, found {shown[1]}"


def _some(names: Collection[str]) -> str:
    return join_truncated((brief(name, 120) for name in names), 3)


@check("diff.tensors")
def _tensors(found: Findings, comparison: Comparison) -> str:
    found.note(Basis.RECORD, *comparison.misfits)
    found.note(Basis.RECORD, *(str(comparison.example(name)) for name in comparison.changed))
    if not comparison.pairs and not comparison.misfits:
        found.note(Basis.UNREAD, "they have no tensor in common")
    return f"{len(comparison.pairs):,} have equal values"


@check("diff.storage", advice=True)
def _storage(found: Findings, comparison: Comparison) -> str:
    if retyped := comparison.retyped:
        first, second = comparison.pairs[retyped[0]]
        types = f"{brief(retyped[0], 120)} is {first.dtype} in A and {second.dtype} in B"
        found.note(Basis.ODDITY, f"another type in {count(len(retyped), 'tensor')}: {types}")
    if names := [name for name, gaps in comparison.gaps.items() if gaps.other_bits]:
        found.note(Basis.ODDITY, f"equal values in other bits (-0 against 0, or another NaN) in {_some(names)}")
    if names := [name for name, gaps in comparison.gaps.items() if gaps.shared_not_finite]:
        found.note(Basis.ODDITY, f"both hold NaN or an infinity at the same places in {_some(names)}")
    if comparison.spare:
        found.note(
            Basis.ODDITY, f"stored on one side only, and transformers does not miss it: {_some(comparison.spare)}"
        )
    return "equal values are finite, and have the same type and bits"


@check("diff.files", advice=True)
def _files(found: Findings, sides: dict[str, Checkpoint], files: Files) -> str:
    shards = {*sides["A"].selection.shards, *sides["B"].selection.shards}
    if others := [name for name in files.differing if name not in shards]:
        found.note(Basis.ODDITY, f"other files differ: {join_truncated(others)}")
    if files.unseen:
        found.note(Basis.ODDITY, f"not downloaded or not readable, so not compared: {join_truncated(files.unseen)}")
    for side, checkpoint in sides.items():
        found.note(Basis.ODDITY, *(f"in {side}, {note}" for note in checkpoint.oddities))
    return "the files besides the weights are equal"


def _headline(comparison: Comparison, files: Files) -> str:
    if not comparison.has_equal_values:
        verb = "differs" if comparison.differing == 1 else "differ"
        text = f"{count(comparison.differing, 'value')} {verb} in {count(len(comparison.changed), 'tensor')}"
        if not_finite := sum(gaps.not_finite for gaps in comparison.gaps.values()):
            text += f", {not_finite:,} of them by NaN or an infinity"
        if comparison.misfits:
            text += f", and {len(comparison.misfits):,} tensors are missing, extra or of another shape"
        return f"{text}."
    if not comparison.has_equal_bits:
        return f"The values are equal, but not how they are stored ({join_truncated(files.differing)})."
    if files.differing:
        return f"Files differ, tensors equal in the model itself. Other bytes in: {join_truncated(files.differing)}."
    if files.unseen:
        return f"Tensors equal, but some files were not compared ({join_truncated(files.unseen)})."
    return "The files are identical."


def _update_figures(gaps: Collection[Gaps]) -> dict[str, Any]:
    """An update that is not finite has no direction."""
    figures = sum((each.tally for each in gaps if each.tally), Tally()).figures()
    if any(each.not_finite_updates for each in gaps):
        figures |= {"update_cosine": None, "unexplained": None}
    return figures


def _row(comparison: Comparison, name: str) -> dict[str, Any]:
    gaps = comparison.gaps[name]
    row = {
        "name": name,
        "differing": gaps.differing,
        "largest_gap": None if gaps.not_finite else gaps.largest,
        "not_finite": gaps.not_finite,
        "example": comparison.example(name),
        "types": [tensor.dtype for tensor in comparison.pairs[name]],
    }
    return row | _update_figures([gaps]) if gaps.tally else row


def _report(sides: dict[str, Checkpoint], comparison: Comparison, files: Files, *, has_base: bool) -> Report:
    summary = [_headline(comparison, files)]
    sections: dict[str, Any] = {
        "diff": {
            "a": sides["A"].id,
            "b": sides["B"].id,
            "tensors_equal": comparison.has_equal_values,
            "bits_equal": comparison.has_equal_bits,
            "files": files.differing,
            "differing": comparison.differing,
            "retyped": comparison.retyped,
            "tensors": [_row(comparison, name) for name in comparison.changed],
        }
    }
    if has_base:
        total = _update_figures(comparison.gaps.values())
        by_tensor = {name: _update_figures([gaps]) for name, gaps in comparison.gaps.items() if gaps.tally}
        sections["weights"] = total | {"tensors": by_tensor}
        cosine = "not a number" if total["update_cosine"] is None else f"{total['update_cosine']:.4f}"
        summary.append(f"{total['agreement']:.2%} of {total['moved']:,} moved weights agree; the cosine is {cosine}.")
    return Report(
        subject=f"{sides['A'].id[:12]} against {sides['B'].id[:12]}",
        scope="a comparison of two checkpoints, which accuses nobody",
        checks=(_tensors(comparison), _storage(comparison), _files(sides, files)),
        summary=tuple(summary),
        sections=sections,
        reproduced=comparison.has_equal_bits and not files.differing and not files.unseen,
    )
