"""Which head the user means, and where its weights are."""

from contextlib import suppress
from functools import partial

from replay.audit.adaptation import WantedHead
from replay.errors import InputError, NotFoundError
from replay.hashing import is_sha256
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.chain import Chain
from replay.publishers.affine_lora.weights import Weights
from replay.publishers.source import MANIFESTS
from replay.wording import brief

_NAMING_KEYS = ("version_id", "stacked_version_id", "base_hash")
SHORTEST_PREFIX = 7
"""Fewer hex digits could be a round's number."""


def present_head(chain: Chain) -> str:
    """The newest folded head."""
    manifest = chain.publisher.manifest
    if manifest and manifest.hint("head.head.folded"):
        return str(manifest["head.head.version_id"])
    if chain.steps:
        return chain.steps[-1]["version_id"]
    if chain.file:
        return chain.file["genesis.version_id"]
    absence = f"the source has no {MANIFESTS[0]} of the LoRA protocol that names a folded head; check --source"
    raise NotFoundError(next(iter(chain.publisher.unreadable.values()), absence))


def resolve_head(chain: Chain, version: str) -> str:
    """A folded head's id, from `latest`, `genesis`, a round or the start of an id. A stacked head gives its fold."""
    text = version.strip().lower()
    if text == "latest":
        return present_head(chain)
    genesis = chain.file.hint("genesis.version_id") if chain.file else None
    if text == "genesis" and genesis:
        return genesis
    if number := ids.round_number(text):
        record = chain.publisher.round(number)
        return record.get("new_head_version_id") or record["head_version_id"]
    folded = {step.hint(key): step["version_id"] for step in chain.steps for key in _NAMING_KEYS}
    folded |= {genesis: genesis}
    folded |= {each: each for revert in chain.reverts for each in revert.hint("reverted_version_ids", [])}
    matches = {head for name, head in folded.items() if name and name.startswith(text)}
    if len(matches) == 1 and len(text) >= SHORTEST_PREFIX:
        return matches.pop()
    if is_sha256(text):
        return text
    raise InputError(
        f"{brief(version)!r} names no one head; give latest, genesis, a round such as r000042, "
        f"or {SHORTEST_PREFIX} or more digits of a version_id"
    )


def wanted_head(weights: Weights, version: str, *, from_given_master: bool) -> WantedHead:
    """Its own files are taken if the site or the store has them, since they are half the size of a master."""
    version_id = resolve_head(weights.chain, version)
    head = weights.head(version_id)
    manifest = weights.chain.manifest(version_id)
    if manifest and not manifest["head.folded"]:
        raise InputError(f"{head.name} is stacked, and no listed step folds it; name a folded head")
    wanted = partial(WantedHead, head, side_file=partial(weights.side_file, head), store=weights.site.store)
    if not from_given_master:
        with suppress(NotFoundError):
            return wanted(weights.source(head.files))
    return wanted(weights.route(version_id))
