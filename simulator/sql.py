"""A small database, with a trainer's logs and a FINER-SQL bundle built on it."""

import gzip
import io
import json
import pickle
import sqlite3
import tarfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Any

GOLDS = [
    "SELECT name FROM pet WHERE kind = 'cat'",
    "SELECT COUNT(*) FROM pet",
    "SELECT name, age FROM pet WHERE age > 3 ORDER BY age",
    "SELECT kind FROM pet GROUP BY kind",
]
PROMPT_FOLDER = "grpo_sql_writer_bird_train_no_gen_table"


def make_database(root: Path, db_id: str = "pets") -> Path:
    (root / db_id).mkdir(parents=True)
    with closing(sqlite3.connect(path := root / db_id / f"{db_id}.sqlite")) as connection, connection:
        connection.execute("CREATE TABLE pet (name TEXT, kind TEXT, age INTEGER)")
        pets = [("Ada", "cat", 2), ("Bo", "dog", 9), ("Cy", "cat", 9), ("Zoë", "eel", 4), ("Ed", "dog", None)]
        connection.executemany("INSERT INTO pet VALUES (?, ?, ?)", pets)
    return path


def questions(golds: list[str]) -> list[dict[str, Any]]:
    return [
        {"question_id": 10 + i, "db_id": "pets", "question": f"Question {i}?", "SQL": sql, "difficulty": "simple"}
        for i, sql in enumerate(golds)
    ]


def reasoned(sql: str) -> str:
    """A completion in the format that FINER-SQL rewards."""
    return f"<think>{'The table pet has all that is asked for. ' * 3}</think>\n{sql}"


def write_completions(folder: Path, step: int, rollouts: list[tuple[str, str, float]]) -> Path:
    """One step's table as TRL logs it, from each rollout's question, completion and reward."""
    import pyarrow
    import pyarrow.parquet

    system = {"role": "system", "content": "Answer in SQLite."}
    rows = [
        {
            "step": step,
            "prompt": [system, {"role": "user", "content": f"pet(name, kind, age)\nQuestion: {question}\nSQL:"}],
            "completion": [{"role": "assistant", "content": completion}],
            "reward_fn": reward,
            "advantage": reward - sum(each[2] for each in rollouts) / len(rollouts),
        }
        for question, completion, reward in rollouts
    ]
    folder.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := folder / f"completions_{step:05d}.parquet")
    return path


def gold_cache(database: Path, golds: list[str]) -> dict[tuple[str, str, str], Any]:
    with closing(sqlite3.connect(database)) as connection:
        connection.row_factory = sqlite3.Row
        return {("bird", "pets", sql): [dict(row) for row in connection.execute(sql)] for sql in golds}


def pack(path: Path, members: Mapping[str, bytes | PurePosixPath]) -> None:
    """Write a .tar.gz, in which a path stands for a symbolic link to it."""
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
            else:
                member.type = tarfile.SYMTYPE
                member.linkname = str(content)
                archive.addfile(member)


def prompt_table(golds: list[str], db_id: str | None = "pets") -> bytes:
    """An Arrow stream with a training prompt for each gold."""
    import pyarrow

    rows = [{"dataset_name": "bird", "db_id": db_id, "groundtruth_sqls": [sql, "SELECT 0"]} for sql in golds]
    table = pyarrow.Table.from_pylist(rows)
    arrow = io.BytesIO()
    with pyarrow.ipc.new_stream(arrow, table.schema) as writer:
        writer.write_table(table)
    return arrow.getvalue()


def make_bundle(folder: Path, faults: frozenset[str] = frozenset()) -> Path:
    """Faults: database, gold, dev, path and corrupt."""
    database = make_database(folder / "unpacked")
    cache = gold_cache(database, GOLDS[1:] if "gold" in faults else GOLDS)
    prompts = {f"{PROMPT_FOLDER}/data-00000-of-00002.arrow": prompt_table(GOLDS)}
    if "database" in faults:
        prompts[f"{PROMPT_FOLDER}/data-00001-of-00002.arrow"] = prompt_table(["SELECT 1"], "zoo")
        cache["bird", "zoo", "SELECT 1"] = [{"1": 1}]
    lines = "".join(f"{sql}\tpets\n" for sql in (GOLDS[::-1] if "dev" in faults else GOLDS))
    dev = {"dev/dev.json": json.dumps(questions(GOLDS)).encode(), "dev/dev_gold.sql": lines.encode()}
    train = {"train_databases/pets/pets.sqlite": database.read_bytes()}
    if "path" in faults:
        train["../escaped.txt"] = b"out"
    if "corrupt" in faults:
        train["train_databases/farm/farm.sqlite"] = b""
    pack(folder / "bird_dev.tar.gz", dev | {"dev/dev_databases/pets/pets.sqlite": database.read_bytes()})
    pack(folder / "bird_train.tar.gz", train)
    pack(folder / "bird_train_no_gen_table.tar.gz", prompts)
    (folder / "gt_rows_cache.pkl.gz").write_bytes(gzip.compress(pickle.dumps(cache)))
    return folder


def unpack_bundle(bundle: Path, tree: Path) -> Path:
    """Unpack each archive into a folder of its own, as one does before training."""
    places = {"bird_dev": "bird/dev", "bird_train": "bird/train", "bird_train_no_gen_table": "data"}
    for name, place in places.items():
        with tarfile.open(bundle / f"{name}.tar.gz") as archive:
            archive.extractall(tree / place, filter="data")
    (tree / "data/gt_rows_cache.pkl").write_bytes(gzip.decompress((bundle / "gt_rows_cache.pkl.gz").read_bytes()))
    return tree
