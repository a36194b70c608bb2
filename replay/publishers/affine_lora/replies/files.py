"""A round's reply files: their list, their hashes, and each row beside the letter that the round gives it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from replay import jsontext
from replay.document import Document
from replay.errors import InputError, NotFoundError, ReplayError
from replay.findings import Findings
from replay.hashing import sha256
from replay.publishers.affine_lora.publisher import RoundsPublisher, replies_link
from replay.publishers.affine_lora.record import Outcomes, Round
from replay.publishers.affine_lora.replies.lenient import Question
from replay.schema import validate
from replay.trust import Basis, CannotRunError, basis_of_wrong_bytes
from replay.wording import brief

MAX_FILE_BYTES = 2**29
"""The site serves no larger one."""
MAX_TEXT_BYTES = 2**33
"""Of one file once unpacked. It is read a line at a time."""
_FIRST_SCHEMA = "sn120-v2-rollouts-gate-1"


class _Message(msgspec.Struct):
    role: str | None = None
    content: str | None = None


class StatedRow(msgspec.Struct):
    sample_index: int
    task_pos: int
    task_id: str
    outcome: str
    model_version_id: str | None = None
    prompt: list[_Message] | None = None
    gold_answer: str | int | None = None
    completion_text: str | None = None
    finish_reason: str | None = None
    capped: bool | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """A row without its text."""

    file: str
    task_pos: int
    task_id: str
    sample: int
    letter: str
    is_capped: bool | None
    """None if the row does not say."""
    gold: str | None
    problem_hash: int
    prompt_hash: int
    """Of every message, the system's too."""
    question: Question | None
    """None if it has no text, or no gold."""

    @property
    def where(self) -> str:
        return f"{self.file}: task_pos {self.task_pos}" + (f", sample {self.sample}" if self.sample else "")


def listed_files(meta: Document) -> list[Document]:
    """Those that are not said to be missing or empty."""
    return [file for file in meta.each("files") if not file.hint("missing") and file.hint("rows") != 0]


def link_of(file: Document) -> str:
    return f"/{file['key'].lstrip('/')}"


def check_meta(found: Findings, meta: Document, record: Round) -> None:
    """It is a list, so it only warns. Each row is held against the round itself."""
    for key in ("round_id", "round_seed", "params_hash"):
        if record.hint(key):
            found.optional(meta, key, record[key], basis=Basis.SUMMARY)
    naming = "role" if meta["schema"] == _FIRST_SCHEMA else "key"
    hashes = {file[naming]: file["sha256"] for file in meta.each("files") if file.has("sha256")}
    found.optional(meta, "sha256", sha256(json.dumps(hashes, sort_keys=True)), basis=Basis.SUMMARY)


def read_meta(publisher: RoundsPublisher, record: Round) -> Document | None:
    """The newest version, since it may be written again with its round's file."""
    meta = publisher.side_file("lora-replies", replies_link(record.id), rolling=True)
    if meta:
        publisher.site.note_edits(meta.name)
    return meta


def read_replies(found: Findings, publisher: RoundsPublisher, record: Round, link: str, file: Document) -> list[Reply]:
    """One file's rows. One that is not served is ordinary, and gives none. Nor does a copy without its hash."""
    outcomes, model = _whose(record, file)
    site = publisher.site
    try:
        raw = site.read_pinned(link, file["sha256"], MAX_FILE_BYTES)
    except NotFoundError:
        found.note(Basis.ODDITY, f"{link} is not served")
        return []
    except ReplayError as error:
        raise CannotRunError(str(error)) from None
    if sha256(raw) != file["sha256"]:
        text = f"{link}: SHA-256 expected {file['sha256']}, found {sha256(raw)}"
        if not site.was_served(link, raw):
            found.note(basis_of_wrong_bytes(in_users_copy=True), f"{text}; copy it again, as it was served")
            return []
        # A server may unpack the file on its way.
        found.note(basis_of_wrong_bytes(in_users_copy=not raw.startswith(jsontext.GZIP_MARK)), text)
    replies = []
    try:
        for row in rows_of(raw, link, found):
            reply = _reply(link.rpartition(f"{record.id}/")[2], row)
            if model and row.model_version_id and row.model_version_id != model:
                # Only meta.json says whose file this is, so its letters may be another model's true ones.
                found.equal(f"{reply.where}: model_version_id", model, row.model_version_id, basis=Basis.UNEXPLAINED)
            else:
                _check_row(found, record, reply, outcomes)
            replies.append(reply)
    except InputError as error:
        found.note(Basis.UNREAD, str(error))
    return replies


def _whose(record: Round, file: Document) -> tuple[Outcomes, str | None]:
    """The letters that a file's rows must have, and the id of the model that wrote them."""
    if file["role"] == "head":
        return record.head_outcomes, record.hint("head_version_id")
    if file["role"] not in ("winner", "entry"):
        raise CannotRunError(f"{file.where('role')} is {brief(file['role'])!r}, which this release does not know")
    if file["role"] == "winner":
        entry = record.winner
    else:
        entry = next((each for each in record.entries if each.row["queue_pos"] == file["queue_pos"]), None)
    outcomes = record.outcomes_of(entry) if entry else None
    if entry is None or outcomes is None:
        raise CannotRunError(f"{file.where()} has replies, but {record.name} has no outcomes for them")
    return outcomes, entry.figure("lora_hash")


def rows_of(raw: bytes, link: str, found: Findings) -> Iterator[StatedRow]:
    for number, value in jsontext.parse_lines(raw, link, MAX_TEXT_BYTES):
        try:
            yield msgspec.convert(value, StatedRow)
        except msgspec.ValidationError as error:
            found.note(Basis.UNREAD, _why_malformed(value, f"{link}, line {number}", error))


def _why_malformed(value: Any, where: str, error: Exception) -> str:
    try:
        validate("lora-replies", value, where, "row")
    except InputError as fault:
        return str(fault)
    return f"{where}: {brief(error, 120)}"


def _reply(file: str, row: StatedRow) -> Reply:
    problem = next((message.content for message in row.prompt or () if message.role == "user"), None) or ""
    gold = None if row.gold_answer in (None, "") else str(row.gold_answer)
    # A model may end at once, which is a wrong answer. Under any other letter, blank text has been lost.
    text = row.completion_text if row.completion_text or row.outcome == "F" else None
    question = None if gold is None or text is None else Question.of(gold, text, problem)
    hashes = hash(problem), hash(tuple((message.role, message.content) for message in row.prompt or ()))
    return Reply(
        file, row.task_pos, row.task_id, row.sample_index, row.outcome, _is_capped(row), gold, *hashes, question
    )


def _is_capped(row: StatedRow) -> bool | None:
    """None if the row does not say, says both, or gives a reason that we do not know."""
    if row.finish_reason == "length":
        return True
    if row.finish_reason == "stop":
        return None if row.capped else False
    return True if row.capped else None


def _check_row(found: Findings, record: Round, reply: Reply, outcomes: Outcomes) -> None:
    task_ids = record.draw.task_ids
    if not (0 <= reply.task_pos < len(task_ids) and 0 <= reply.sample < len(outcomes)):
        found.note(Basis.UNEXPLAINED, f"{reply.where} is no task or sample of this round")
        return
    if reply.task_id:
        found.equal(f"{reply.where}: task_id", task_ids[reply.task_pos], reply.task_id)
    else:
        found.note(Basis.UNREAD, f"{reply.where}: task_id is blank")
    letter = outcomes[reply.sample][reply.task_pos]
    basis = Basis.RECORD if reply.letter in ("P", "F", "C", "E") else Basis.UNEXPLAINED
    if letter == "-":
        # A model that was stopped may have finished some replies beyond its last chunk.
        basis = Basis.ODDITY
    found.equal(f"{reply.where}: outcome", letter, reply.letter, basis=basis)
