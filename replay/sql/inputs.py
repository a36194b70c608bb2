"""The files that `verify sql` is given: read, paired and hashed before any query runs."""

from dataclasses import dataclass
from pathlib import Path

from replay import jsontext
from replay.errors import InputError
from replay.hashing import file_sha256, sha256
from replay.sql import layouts, pairing
from replay.sql.databases import DatabaseFolders
from replay.sql.gold import Question, parse_gold
from replay.sql.labels import short_labels
from replay.sql.predictions import System, own_gold
from replay.sql.request import Request
from replay.sql.scoring import label_of
from replay.wording import brief, join_truncated


@dataclass(frozen=True)
class Inputs:
    """Everything that the request names."""

    questions: list[Question]
    systems: dict[str, System]
    """Aligned, by short label, in the order given and with that of --against last."""
    databases: dict[str, Path]
    """The file of each database id that some prediction needs."""
    shown: list[int]
    """The positions of the questions to show."""
    hashes: dict[str, str]


def read_inputs(request: Request) -> Inputs:
    """Raises InputError for anything that cannot be read or paired."""
    hashes: dict[str, str] = {}
    paths = [*request.files, request.against] if request.against else list(request.files)
    given = parse_gold(_read(request.gold, hashes), str(request.gold)) if request.gold else None
    systems = [_read_system(path, given, request, hashes) for path in paths]

    subject = systems[0]
    gold_name = str(request.gold or subject.name)
    questions = given or own_gold(subject)
    if not given:
        subject.notes.append("graded against its own golds, which are self-declared; give --gold")
    for system in systems:
        pairing.align(system, questions, gold_name)
        pairing.require_same_keys(subject, system)
    _require_shared_questions(systems)

    answered = sorted({position for system in systems for position in system.positions})
    shown = _positions_to_show(request, questions, answered, gold_name)
    databases = _find_databases(request, [questions[position] for position in answered], hashes)
    return Inputs(questions, dict(zip(short_labels(paths), systems, strict=True)), databases, shown, hashes)


def _read(path: Path, hashes: dict[str, str]) -> bytes:
    raw = jsontext.read_file(path, jsontext.MAX_BATCH_BYTES)
    hashes[str(path)] = sha256(raw)
    return raw


def _read_system(path: Path, questions: list[Question] | None, request: Request, hashes: dict[str, str]) -> System:
    if not path.is_dir():
        return layouts.read_system(_read(path, hashes), str(path), questions, request.sql_fields)
    tables = {str(file): _read(file, hashes) for file in sorted(path.glob("completions_*.parquet"))}
    if not tables:
        raise InputError(f"{path}: is a folder with no completions_*.parquet of TRL's; give the prediction file itself")
    return layouts.read_tables(tables, str(path), request.sql_fields)


def _require_shared_questions(systems: list[System]) -> None:
    shared = set(systems[0].positions)
    for system in systems[1:]:
        shared.intersection_update(system.positions)
        if not shared:
            raise InputError(
                f"{system.name}: answers no question that every file before it does, so they cannot be compared; "
                "grade it alone, or give the folder if these are the steps of one run"
            )


def _positions_to_show(request: Request, questions: list[Question], answered: list[int], gold_name: str) -> list[int]:
    labels = [str(label_of(question, position)) for position, question in enumerate(questions)]
    shown = []
    for wanted in request.show:
        if wanted not in labels:
            known = join_truncated(map(brief, labels), limit=3)
            raise InputError(f"--show: {gold_name} has no question {brief(wanted)!r}; its ids are {known}")
        positions = [position for position in answered if labels[position] == wanted]
        if not positions:
            raise InputError(f"--show: no file answers question {brief(wanted)!r}; --verbose lists those answered")
        shown += positions
    return list(dict.fromkeys(shown))


def _find_databases(request: Request, questions: list[Question], hashes: dict[str, str]) -> dict[str, Path]:
    folders = DatabaseFolders(request.databases)
    databases = {}
    for db_id in dict.fromkeys(question.db_id for question in questions):
        path = folders.find(db_id)
        if path is None:
            raise InputError(f"{folders}: has no {db_id}/{db_id}.sqlite; give --databases the folder with it")
        databases[db_id] = path
        hashes[str(path)] = file_sha256(path)
    return databases
