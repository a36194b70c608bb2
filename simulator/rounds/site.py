"""The files that are overwritten as a run goes on: its present state, the links to weights and the index."""

from pathlib import Path

from simulator.rounds.filesets import FileSet
from simulator.rounds.ledger import Ledger
from simulator.rounds.lineage import Lineage
from simulator.rounds.params import params_hash, recipe_id
from simulator.wire import Json, compact, named, write

LINK_TTL_S = 86_400
HISTORY_LENGTH = 20
ROUND_FILE_ONLY = (
    "new_head_version_id",
    "note",
    "wall_s",
    "stopped_at_limit",
    "draw",
    "null_outcomes",
    "winner_outcomes",
    "entry_outcomes",
    "rollouts_meta",
    "parent_outcomes",
    "parent_error",
)
ENTRY_FILE_ONLY = ("reason", "step_norm", "norm_before_cap", "train_wall_s")


def _history_row(record: Json) -> Json:
    row = {key: value for key, value in record.items() if key not in ROUND_FILE_ONLY and not key.startswith("null_kl_")}
    entries = [{key: value for key, value in entry.items() if key not in ENTRY_FILE_ONLY} for entry in row["entries"]]
    return row | {"entries": entries}


def mining_state(params: Json, lineage: Lineage, ledger: Ledger, rounds: list[Json], present: Json) -> Json:
    """mining.json. `present` has its keys generated_at, irt_snapshot_id and round."""
    hashes = {"params_hash": params_hash(params), "recipe_id": recipe_id(params)}
    state = {
        "schema": "sn120-v2-public-1",
        "netuid": params["netuid"],
        "env": params["env"],
        "phase": "RUNNING" if present["round"] else "IDLE",
        "service": {"state": "running", "reason": None, "next_open_at": None},
        "params": params,
        "head": lineage.head.manifest(),
        "heads": lineage.summaries()[-HISTORY_LENGTH:],
        "head_chain": lineage.chain_tail(),
        "history": [_history_row(record) for record in rounds[-HISTORY_LENGTH:]],
        "kings": ledger.kings(params),
        "paid_kings": ledger.paid_kings(params, rounds),
        "null_prune_from_round": params.get("null_prune_from_round", ""),
        "confirmations": ledger.confirmations(),
        "queue": {"length": 0, "line": [], "next": [], "pending": []},
        **hashes,
        **present,
    }
    contract = hashes | {"read_links": "public/read_links.json", "public_url": ""}
    return state | {"snapshot_digest": named(state), "contract": contract}


def write_links(site: Path, lineage: Lineage, token: str, now: int) -> None:
    """Link the newest checkpoint and the adapters after it, and keep just those files under /signed."""
    served: dict[str, bytes] = {}

    def linked(kind: str, files: FileSet) -> Json:
        listed = []
        for name, data in files.contents.items():
            alias = files.hashes[name][:24]
            served[alias] = data
            listed.append(
                {
                    "name": name,
                    "key": f"public/{kind}/{files.id}/{name}",
                    "sha256": files.hashes[name],
                    "size": len(data),
                    "url": f"/signed/{alias}?X-Amz-Expires={LINK_TTL_S}&X-Amz-Signature={token}",
                }
            )
        return {"id": files.id, "bytes": sum(map(len, files.contents.values())), "files": listed}

    checkpoint, steps = lineage.since_checkpoint()
    sets = {"base": linked("bases", checkpoint.weights.base), "master": linked("masters", checkpoint.weights.master)}
    links = {
        "schema": "sn120-v2-read-links-1",
        "generated_at": now,
        "expires_at": now + LINK_TTL_S,
        "ttl_s": LINK_TTL_S,
        "head_version_id": lineage.head.id,
        "base": None if steps else sets["base"],
        "master": None if steps else sets["master"],
        "loras": [],
        "checkpoints": [sets | {"version_id": checkpoint.id}],
        "chain_loras": [
            linked("loras", step.adapter.files) | {"round_id": step.folded.record["round_id"]} for step in steps
        ],
    }
    write(site / "public" / "read_links.json", compact(links))
    for path in site.glob("signed/*"):
        if served.pop(path.name, None) is None:
            path.unlink()
    for alias, data in served.items():
        write(site / "signed" / alias, data)


def write_state(site: Path, state: Json, lineage: Lineage, reply_metas: list[Json]) -> None:
    """Write the state, and last the index of all that is served."""
    public = site / "public"
    mining = compact(state)
    write(site / "mining.json", mining)
    write(public / "mining.json", mining)
    write(public / "head.json", compact(state["head"]))
    write(public / "head_chain.json", compact(lineage.chain()))
    replies = {"schema": "sn120-v2-rollouts-index-2", "gate": reply_metas, "bench": [], "backfill": None}
    write(public / "rollouts" / "index.json", compact(replies))
    index_path = public / "pull_index.json"
    paths = [path.relative_to(site).as_posix() for path in public.rglob("*") if path.is_file() and path != index_path]
    index = {"schema": "sn120-v2-pull-index-1", "updated_at": state["generated_at"], "files": sorted(paths)}
    write(index_path, compact(index))
