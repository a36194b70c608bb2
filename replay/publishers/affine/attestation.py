"""Attestation: holding a declared recipe against witnesses outside the file that declares it.

Turns and gate files are unsigned, so a cheat could declare whatever makes its numbers add up. The
witnesses are the manifests of that epoch, which can accuse, and our table of the real run, which
can only raise a doubt.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from replay.findings import Findings, contrast
from replay.publishers.affine import real_run
from replay.publishers.affine.gate.records import Records
from replay.publishers.affine.manifest import LAGGING, announced_values, malformed_values
from replay.publishers.affine.turn.recipe import Stated
from replay.trust import Basis, basis_of_difference

MIN_SHARE_ANNOUNCED = Fraction(1, 3)
"""Manifests count as a witness only if they state at least this share of the declared values."""


@dataclass
class Attestation:
    witnesses: list[str] = field(default_factory=list)
    """A description of each. With none, the values are self-declared."""
    confirmed: set[str] = field(default_factory=set)
    """The names of the values that a manifest or our table gives too."""


def attest(found: Findings, values: Mapping[str, Stated], records: Records) -> Attestation:
    """Hold the values of one epoch against its manifests and our table."""
    attestation = Attestation()
    if records.publisher is None:
        return attestation
    declared = {name: stated for name, stated in values.items() if not stated.is_assumed}
    if records.epoch in real_run.RELAXED_BAR_EPOCHS:
        declared.pop("z_min", None)

    manifests = []
    for manifest in records.publisher.manifests_of(records.epoch):
        announced = announced_values(manifest, by_round=records.is_of_a_round)
        if "head" in announced and announced["head"].value == records.first("candidate"):
            del announced["head"]  # It was written after the promotion.
        manifests.append(announced)
        if not manifest.is_stale:
            found.note(Basis.UNREAD, *malformed_values(manifest, by_round=records.is_of_a_round))
    covered = _compare_with_manifests(found, declared, manifests)
    if declared and covered >= MIN_SHARE_ANNOUNCED * len(declared):
        stating = f"which states {covered} of these {len(declared)} values"
        attestation.witnesses.append(f"the manifest of epoch {records.epoch}, {stating}")
    given = [(name, stated.value) for manifest in manifests for name, stated in manifest.items()]
    if records.is_real_run:
        _compare_with_table(found, declared, records.epoch)
        attestation.witnesses.append(real_run.TABLE)
        given += real_run.values_at(records.epoch).items()
    attestation.confirmed = {name for name, value in given if name in declared and declared[name].value == value}
    return attestation


def _compare_with_manifests(found: Findings, declared: Mapping[str, Stated], manifests: list[dict[str, Stated]]) -> int:
    """Returns how many of the declared values some manifest states."""
    covered = 0
    for name, stated in declared.items():
        announced = [manifest[name] for manifest in manifests if name in manifest]
        if announced:
            covered += 1
        contrary = [each for each in announced if each.value != stated.value]
        if not contrary:
            continue
        # A manifest that was replaced during the epoch supports either value.
        was_replaced = len(contrary) < len(announced)
        basis = basis_of_difference(in_summary=True, is_outcome=name not in LAGGING, is_stale=was_replaced)
        found.note(basis, f"{contrast(stated.origin, contrary[0].value, stated.value)}, against {contrary[0].origin}")
    return covered


def _compare_with_table(found: Findings, declared: Mapping[str, Stated], epoch: int) -> None:
    for name, expected in real_run.values_at(epoch).items():
        stated = declared.get(name)
        if stated is not None and stated.value != expected:
            difference = contrast(stated.origin, expected, stated.value)
            found.note(Basis.INFERENCE, f"{difference} by {real_run.TABLE}")


def self_declared(what: str, epoch: int) -> str:
    """The warning for values that had no witness. `what` is the subject with its verb."""
    return f"{what} self-declared: there is no manifest of epoch {epoch} to compare with (`replay archive` keeps them)"
