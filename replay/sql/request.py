"""What the user asks of `verify sql`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from replay.errors import InputError
from replay.sql import scoring
from replay.sql.finer import AtomicBonus
from replay.sql.running import Pool
from replay.wording import brief, join_truncated

RULES = ("bird", "finer")

_PERCENTAGE = re.compile(r"(100(\.0*)?|\d\d?(\.\d*)?)%?")


@dataclass(frozen=True)
class Request:
    """The arguments of `verify sql`. Building one checks them."""

    files: Sequence[Path]
    gold: Path | None
    """None to use the golds that the first file declares."""
    databases: Sequence[Path]
    against: Path | None = None
    claimed: str | None = None
    """Kept as text, because its decimals say how it was rounded."""
    is_claim_about_subset: bool = False
    show: Sequence[str] = ()
    """The ids of questions to show in full."""
    sql_fields: Sequence[str] = ()
    """In a file of objects, the first of these that it has holds the query."""
    lists_all: bool = False
    """No list in a sentence is cut short."""
    rule: str = "bird"
    vote: str = "vav"
    z_min: float = 0.0
    bonus: AtomicBonus = AtomicBonus()
    pool: Pool = Pool()

    def __post_init__(self) -> None:
        _require_choice("--rule", self.rule, RULES)
        _require_choice("--vote", self.vote, scoring.VOTES)
        if self.claimed is not None and not _PERCENTAGE.fullmatch(self.claimed):
            raise InputError(f"--claimed: {brief(self.claimed)!r} is not a percentage; write it as 67.80")
        if self.is_claim_about_subset and self.claimed is None:
            raise InputError("--subset says what --claimed is about; give both, or neither")
        bonus_is_in_range = 0 <= self.bonus.e <= 1 and 0 <= self.bonus.beta <= 1
        if not math.isfinite(self.z_min) or not bonus_is_in_range:
            raise InputError("--z-min must be a number, and --atomic-e and --atomic-beta from 0 to 1")

    def listed(self, labels: Sequence[int | str]) -> str:
        """Some questions, for a sentence."""
        return join_truncated(labels, len(labels)) if self.lists_all else join_truncated(labels)


def _require_choice(flag: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{flag}: {brief(value)!r} is not known; use {' or '.join(choices)}")
