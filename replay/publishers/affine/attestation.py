"""Attestation: holding a declared recipe against witnesses outside the file that declares it.

Turns and gate files are unsigned, so a cheat could declare whatever makes its numbers add up. The
witnesses are the manifests of that epoch, which can accuse, and our table of the real run, which
can only raise a doubt.
"""

from collections.abc import Mapping
from fractions import Fraction

from replay.findings import Findings, contrast
from replay.publishers.affine import real_run
from replay.publishers.affine.manifest import announced_values
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.turn.recipe import Stated
from replay.trust import Basis

MIN_SHARE_ANNOUNCED = Fraction(1, 3)
"""Manifests count as a witness only if they state at least this share of the declared values."""


def attest(
    found: Findings,
    values: Mapping[str, Stated],
    publisher: AffinePublisher | None,
    epoch: int,
    run_id: str | None,
) -> list[str]:
    """Hold the values against the epoch's manifests and our table.

    Returns a description of each witness that there was. With none, the values are self-declared.
    """
    if publisher is None:
        return []
    declared = {name: stated for name, stated in values.items() if not stated.is_assumed}
    if epoch in real_run.RELAXED_BAR_EPOCHS:
        declared.pop("z_min", None)

    witnesses = []
    manifests = [announced_values(manifest) for manifest in publisher.manifests_of(epoch)]
    covered = _compare_with_manifests(found, declared, manifests)
    if declared and covered >= MIN_SHARE_ANNOUNCED * len(declared):
        witnesses.append(f"the manifest of epoch {epoch}, which states {covered} of these {len(declared)} values")
    if publisher.is_real_run(run_id):
        _compare_with_table(found, declared, epoch)
        witnesses.append(real_run.TABLE)
    return witnesses


def _compare_with_manifests(
    found: Findings,
    declared: Mapping[str, Stated],
    manifests: list[dict[str, Stated]],
) -> int:
    """Returns how many of the declared values some manifest states."""
    covered = 0
    for name, stated in declared.items():
        announced = [manifest[name] for manifest in manifests if name in manifest]
        if announced:
            covered += 1
        contrary = [each for each in announced if each.value != stated.value]
        if not contrary:
            continue
        difference = contrast(stated.origin, contrary[0].value, stated.value)
        finding = f"{difference}, against {contrary[0].origin}"
        # A manifest that changed during the epoch supports either value. Only unanimity accuses.
        if len(contrary) == len(announced):
            found.note(Basis.RECORD, finding)
        else:
            found.note(Basis.INFERENCE, finding)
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
