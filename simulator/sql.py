"""A small database, and a FINER-SQL bundle built on it."""

import gzip
import io
import json
import pickle
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path
from typing import Any

GOLDS = [
    "SELECT name FROM pet WHERE kind = 'cat'",
    "SELECT COUNT(*) FROM pet",
    "SELECT name, age FROM pet WHERE age > 3 ORDER BY age",
    "SELECT kind FROM pet GROUP BY kind",
]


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


def gold_cache(database: Path, golds: list[str]) -> dict[tuple[str, str, str], Any]:
    with closing(sqlite3.connect(database)) as connection:
        connection.row_factory = sqlite3.Row
        return {("bird", "pets", sql): [dict(row) for row in connection.execute(sql)] for sql in golds}


def _pack(path: Path, members: dict[str, bytes]) -> None:
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def make_bundle(folder: Path, faults: frozenset[str] = frozenset()) -> Path:
    """Faults: database, gold, dev, path and corrupt."""
    import pyarrow

    database = make_database(folder / "unpacked")
    rows = [{"dataset_name": "bird", "db_id": "pets", "groundtruth_sqls": [sql, "SELECT 0"]} for sql in GOLDS]
    cache = gold_cache(database, GOLDS[1:] if "gold" in faults else GOLDS)
    if "database" in faults:
        rows.append({"dataset_name": "bird", "db_id": "zoo", "groundtruth_sqls": ["SELECT 1"]})
        cache["bird", "zoo", "SELECT 1"] = [{"1": 1}]
    table, arrow = pyarrow.Table.from_pylist(rows), io.BytesIO()
    with pyarrow.ipc.new_stream(arrow, table.schema) as writer:
        writer.write_table(table)
    lines = "".join(f"{sql}\tpets\n" for sql in (GOLDS[::-1] if "dev" in faults else GOLDS))
    dev = {"dev/dev.json": json.dumps(questions(GOLDS)).encode(), "dev/dev_gold.sql": lines.encode()}
    train = {"train_databases/pets/pets.sqlite": database.read_bytes()}
    train |= {"../escaped.txt": b"out"} if "path" in faults else {}
    train |= {"train_databases/farm/farm.sqlite": b""} if "corrupt" in faults else {}
    _pack(folder / "bird_dev.tar.gz", dev | {"dev/dev_databases/pets/pets.sqlite": database.read_bytes()})
    _pack(folder / "bird_train.tar.gz", train)
    _pack(folder / "bird_train_no_gen_table.tar.gz", {"prompts/data-00000-of-00001.arrow": arrow.getvalue()})
    (folder / "gt_rows_cache.pkl.gz").write_bytes(gzip.compress(pickle.dumps(cache)))
    return folder
