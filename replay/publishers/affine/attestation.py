"""Turns and gate files are unsigned, so a cheat could declare whatever recipe makes its numbers add up."""

from collections.abc import Mapping

from replay.findings import Findings, contrast
from replay.publishers.affine import real_run
from replay.publishers.affine.manifest import announced_values
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.turn.recipe import Stated


def attest(
    found: Findings, values: Mapping[str, Stated], publisher: AffinePublisher | None, epoch: int, run_id: str | None
) -> list[str]:
    """Hold the values against the epoch's manifests and our table. Returns what there was to hold them against."""
    declared = {name: stated for name, stated in values.items() if not stated.is_assumed}
    witnesses, covered = [], 0
    if epoch in real_run.RELAXED_BAR_EPOCHS:
        declared.pop("z_min", None)
    manifests = [announced_values(manifest) for manifest in publisher.manifests_of(epoch)] if publisher else []
    for name, stated in declared.items():
        announced = [manifest[name] for manifest in manifests if name in manifest]
        contrary = [each for each in announced if each.value != stated.value]
        if contrary:
            # A manifest that changed during the epoch supports either value. Only unanimity accuses.
            into = found.failures if len(contrary) == len(announced) else found.doubts
            into.append(contrast(stated.origin, contrary[0].value, stated.value) + f", against {contrary[0].origin}")
        covered += bool(announced)
    if covered >= len(declared) / 3 > 0:
        witnesses.append(f"the manifest of epoch {epoch}, which states {covered} of these {len(declared)} values")
    if publisher and publisher.is_real_run(run_id):
        witnesses.append(real_run.TABLE)
        for name, value in real_run.values_at(epoch).items():
            if name in declared and declared[name].value != value:
                found.doubts.append(
                    f"{contrast(declared[name].origin, value, declared[name].value)} by {real_run.TABLE}"
                )
    return witnesses


def self_declared(what: str, epoch: int) -> str:
    return f"{what} self-declared: there is no manifest of epoch {epoch} to compare with (`replay archive` keeps them)"
