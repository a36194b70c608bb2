"""Each row's scores in a file of its own, which serves both as a cache and as a resume point."""

import hashlib
import io
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path

import numpy as np

from replay.hashing import digest
from replay.store.files import atomic
from replay.training.rows import Readout, Scores, TokenRow

CHECKSUM_BYTES = 32


def row_key(row: TokenRow, readout: Readout) -> str:
    return hashlib.sha256(f"{row.prompt_length} {readout} ".encode() + row.tokens.tobytes()).hexdigest()


class ScoreFiles:
    """`packs` are the rows that run together. Such a row's last bits depend on the others, and so its name does."""

    def __init__(self, folder: Path, readout: Readout, packs: Iterable[Sequence[TokenRow]] = ()) -> None:
        self._folder = folder
        self._readout = readout
        self._packed_names: dict[TokenRow, str] = {}
        for rows in packs:
            if len(rows) > 1:
                pack = digest([row_key(row, readout) for row in rows])
                self._packed_names |= {row: f"{pack}-{place}" for place, row in enumerate(rows)}

    def _path(self, row: TokenRow) -> Path:
        return self._folder / (self._packed_names.get(row) or row_key(row, self._readout))

    def get(self, row: TokenRow) -> Scores | None:
        """None for a damaged file too: a rotten cache must never become an accusation."""
        path = self._path(row)
        raw = path.read_bytes() if path.exists() else b""
        if hashlib.sha256(raw[CHECKSUM_BYTES:]).digest() != raw[:CHECKSUM_BYTES]:
            return None
        body = io.BytesIO(raw[CHECKSUM_BYTES:])
        return Scores(*(np.load(body, allow_pickle=False) for _ in fields(Scores)))

    def put(self, row: TokenRow, scores: Scores) -> None:
        body = io.BytesIO()
        for array in (scores.logp_K, scores.top_logits_KN, scores.top_ids_KN, scores.states_KD, scores.places_K4):
            np.save(body, array, allow_pickle=False)
        with atomic(self._path(row), durable=False) as file:
            file.write(hashlib.sha256(body.getvalue()).digest() + body.getvalue())
