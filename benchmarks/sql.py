"""Three systems on 1,500 questions with slow golds: python -m benchmarks.sql

The baseline does what the official evaluator does, with as many workers: for each system and question, a new
connection, then the prediction, then the gold. One gold in five has a LIMIT, which we run again to find ties.
"""

import json
import random
import sqlite3
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.measuring import measured
from replay.engine.settings import Settings

QUESTIONS, ROWS = 1500, 150_000


def baseline(job: tuple[Path, str, str]) -> bool:
    with closing(sqlite3.connect(job[0])) as connection:
        return set(connection.execute(job[1]).fetchall()) == set(connection.execute(job[2]).fetchall())


def query(question: int, column: str) -> str:
    """`shop` is indexed and `shop + 0` is not, so one wording is fast and the other scans the table."""
    if question % 5:
        return f"SELECT SUM(price) FROM sale WHERE {column} = {question}"
    return f"SELECT id FROM sale WHERE {column} = {question} ORDER BY price DESC LIMIT 1"


def prediction(question: int, system: int, slow_share: float) -> str:
    rng = random.Random(f"{question} {system}")
    column = f"shop + {system + 1} - {system + 1}" if rng.random() < slow_share else "shop"
    return query(question + 5 * (rng.random() < 0.4), column)


def main() -> None:
    workers, golds = Settings().cpu_threads, [query(question, "shop + 0") for question in range(QUESTIONS)]
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), random.Random(0)
        with closing(sqlite3.connect(database := folder / "shops.sqlite")) as connection, connection:
            connection.execute("CREATE TABLE sale (id INTEGER PRIMARY KEY, shop, price)")
            connection.executemany(
                "INSERT INTO sale VALUES (?, ?, ?)", ((i, i % 1600, rng.randrange(10**6)) for i in range(ROWS))
            )
            connection.execute("CREATE INDEX by_shop ON sale (shop)")
        (folder / "gold.sql").write_text("".join(f"{sql}\tshops\n" for sql in golds))
        for slow_share in (0.0, 1.0):
            systems = [
                [prediction(question, system, slow_share) for question in range(QUESTIONS)] for system in range(3)
            ]
            files = [folder / f"{system}.json" for system in range(3)]
            for file, sqls in zip(files, systems, strict=True):
                file.write_text(json.dumps(dict(enumerate(sqls))))
            began = time.perf_counter()
            with ProcessPoolExecutor(workers) as pool:
                jobs = [[(database, sql, gold) for sql, gold in zip(sqls, golds, strict=True)] for sqls in systems]
                expected = [sum(pool.map(baseline, each, chunksize=10)) for each in jobs]
            theirs = time.perf_counter() - began
            ours = measured(
                ["cli.py", "verify", "sql", *files, "--gold", folder / "gold.sql", "--databases", folder, "--json"],
                folder,
            )
            assert [system["correct"] for system in ours.output["sql"]["systems"]] == expected
            print(f"{slow_share:.0%} of predictions as slow as the gold, {workers} workers:", end=" ")
            print(f"baseline {theirs:.1f} s, ours {ours.seconds:.1f} s, x{theirs / ours.seconds:.2f}")


if __name__ == "__main__":
    main()
