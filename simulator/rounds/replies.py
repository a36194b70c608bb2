"""Reply text that grades to each outcome letter, the files that hold it, and KL figures that fit it."""

import gzip
import json
import random
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from simulator.rounds.divergence import Exchange
from simulator.rounds.ids import generator, hash_number
from simulator.rounds.jobs import prompt_text
from simulator.rounds.judging import NOT_RUN
from simulator.rounds.params import SYSTEM_TEXT
from simulator.rounds.pool import Task
from simulator.rounds.texts import END_OF_TURN, capped_output, encode, finished_output, wrong_answer
from simulator.wire import Json, compact, hashed, write

UNANSWERED_CHANCE = 0.2


@dataclass(frozen=True)
class ReplyFile:
    """`owner` holds what the file's line in meta.json and each of its rows say about an entry."""

    role: str
    name: str
    rows: list[Json]
    owner: Json


def kl_positions(seed: str, lora_hash: str, letters: str, count: int) -> list[int]:
    usable = [position for position, letter in enumerate(letters) if letter not in ("E", NOT_RUN)]
    return random.Random(hash_number(seed + lora_hash + "kl")).sample(usable, min(count, len(usable)))


@dataclass(frozen=True)
class Replies:
    """The replies of one round. `tasks` is in the order of the draw."""

    params: Json
    seed: str
    tasks: list[Task]
    anchors: dict[str, float]
    tokenizer: Any

    def _reply(self, model_id: str, sample: int, position: int, letter: str) -> Json:
        rng = generator(self.seed, model_id, sample, position)
        gold = self.tasks[position].answer
        answer = None
        if letter == "P":
            answer = gold.replace("\\frac", "\\dfrac")
        elif letter == "F" and rng.random() > UNANSWERED_CHANCE:
            answer = wrong_answer(gold, rng)
        text = finish_reason = None
        tokens = 0
        if letter == "C":
            tokens = self.params["max_output_tokens"]
            text, finish_reason = capped_output(tokens, rng, self.tokenizer), "length"
        elif letter != "E":
            text, finish_reason = finished_output(answer, rng), "stop"
            tokens = len(encode(text, self.tokenizer)) + 1
        return {
            "completion_text": text,
            "extracted_answer": None if answer is None else f"\\boxed{{{answer}}}",
            "finish_reason": finish_reason,
            "output_tokens": tokens,
            "outcome": letter,
            "reward": float(letter == "P"),
            "capped": letter == "C",
        }

    def rows(self, model_id: str, outcomes: list[str]) -> list[Json]:
        """One model's rows, without the keys that are the same throughout a file."""
        rows = []
        for sample, letters in enumerate(outcomes):
            for position, letter in enumerate(letters.rstrip(NOT_RUN)):
                task = self.tasks[position]
                row = self._reply(model_id, sample, position, letter) | {
                    "model_version_id": model_id,
                    "sample_index": sample,
                    "task_pos": position,
                    "task_id": task.id,
                    "prompt": [{"role": "system", "content": SYSTEM_TEXT}, {"role": "user", "content": task.problem}],
                    "gold_answer": task.answer,
                }
                rows.append(row | {"anchor": True} if task.id in self.anchors else row)
        return rows

    def _kl_positions(self, model_id: str, outcomes: list[str]) -> list[int]:
        return kl_positions(self.seed, model_id, outcomes[0], self.params.get("kl_rollouts", 128))

    def kl_exchanges(self, model_id: str, outcomes: list[str], rows: list[Json]) -> tuple[Exchange, ...]:
        """The tokens on which KL is measured, from those of the model's published rows that the rules pick."""
        first_samples = {row["task_pos"]: row for row in rows if row["sample_index"] == 0}
        exchanges = []
        for position in self._kl_positions(model_id, outcomes):
            row = first_samples[position]
            reply = encode(row["completion_text"], self.tokenizer)
            if row["outcome"] != "C":
                reply += encode(END_OF_TURN, self.tokenizer)
            prompt = encode(prompt_text(self.tasks[position].problem), self.tokenizer)
            exchanges.append((prompt, reply[: self.params.get("kl_max_tokens") or None]))
        return tuple(exchanges)

    def kl_figures(self, model_id: str, outcomes: list[str], per_token: float) -> Json:
        """The counts are those of the replies that the rules pick; the divergence itself is given."""
        limit = self.params.get("kl_max_tokens", 0)
        lengths = []
        for position in self._kl_positions(model_id, outcomes):
            length = self._reply(model_id, 0, position, outcomes[0][position])["output_tokens"]
            lengths.append(min(length, limit) if limit else length)
        per_reply = per_token * sum(lengths) / len(lengths)
        return {
            "kl_tok": per_token,
            "kl_tokens": sum(lengths),
            "kl_k": len(lengths),
            "kl_seq": per_reply,
            "kl_seq_se": per_reply / 5,
        }


def write_replies(site: Path, record: Json, files: list[ReplyFile]) -> Json:
    """Write a closed round's reply files and their meta.json, which is returned."""
    folder = f"public/rollouts/gate/{record['round_id']}"
    listed = []
    for file in files:
        shared = {"round_id": record["round_id"], "role": file.role, "winner_uid": record["winner_uid"]} | file.owner
        data = gzip.compress(b"".join(compact(row | shared) + b"\n" for row in file.rows), compresslevel=1, mtime=0)
        key = f"{folder}/{file.name}.jsonl.gz"
        write(site / key, data)
        line: Json = {"role": file.role, "key": key, "rows": len(file.rows), "bytes": len(data), "sha256": hashed(data)}
        listed.append(line | file.owner | {"missing": False} if file.owner else line)
    meta = {key: record[key] for key in ("round_id", "round_seed", "params_hash")} | {
        "schema": "sn120-v2-rollouts-gate-2",
        "closed_at": datetime.fromtimestamp(record["closed_at"], UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "rows": sum(line["rows"] for line in listed),
        "bytes": sum(line["bytes"] for line in listed),
        "sha256": hashed(json.dumps({line["key"]: line["sha256"] for line in listed}, sort_keys=True)),
        "files": listed,
    }
    write(site / folder / "meta.json", compact(meta))
    return meta
