"""What `--since-last` remembers from one run to the next: which steps are settled, and what holds the others up."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from replay.store.files import write_json
from replay.trust import Check

FORMAT = {"format": "grpo-replay-runs", "version": 1}

Doubts = Mapping[str, str]
"""The status of each undecided check, by its id: `skipped` if it lacked something, `warn` if it could not decide."""


def load_state(path: Path) -> dict[str, Any]:
    """A file under the store's `runs`. One that cannot be read is as good as none, since the work is done again."""
    with suppress(OSError, ValueError):
        state = json.loads(path.read_bytes())
        if isinstance(state, dict) and FORMAT.items() <= state.items():
            return state
    return dict(FORMAT)


def doubts_of(checks: Iterable[Check]) -> dict[str, str]:
    return {each.id: each.status for each in checks if each.undecided}


class Memory:
    """The first release wrote `audited` and `undecided` alone, and can still read what is written here."""

    def __init__(self, path: Path | None) -> None:
        """With no path, nothing is remembered."""
        self._path = path
        self._stated = load_state(path) if path else {}
        self.audited = set(self._stated.get("audited", ()))
        self.undecided = set(self._stated.get("undecided", ()))
        self.mismatched = set(self._stated.get("mismatched", ()))
        self._doubts: dict[str, Doubts] = dict(self._stated.get("doubts", {}))

    def is_known(self, number: int, doubts: Doubts) -> bool:
        """Whether an earlier run has reported all that holds this step up."""
        if number not in self.undecided or not doubts:
            return False
        earlier = self._doubts.get(str(number))
        if earlier is None:
            return set(doubts.values()) == {"skipped"}
        return doubts.items() <= earlier.items()

    def is_unchanged(self, number: int, of_documents: Sequence[Check]) -> bool:
        """Whether a step's documents show that a deeper audit would end as it did before.

        It would not if they now settle a doubt or raise one, or if it lacked weights, which may have come since.
        """
        earlier = self._doubts.get(str(number))
        if earlier is None or any(each.status == "fail" for each in of_documents):
            return False
        ids = {each.id for each in of_documents}
        changeable = {name: status for name, status in earlier.items() if name in ids or status == "skipped"}
        return doubts_of(of_documents) == changeable

    def note(self, number: int, doubts: Doubts, *, is_mismatch: bool) -> None:
        """A step with no doubts is settled."""
        self.audited.add(number)
        if is_mismatch:
            self.mismatched.add(number)
        if doubts:
            self.undecided.add(number)
            self._doubts[str(number)] = doubts
        else:
            self.undecided.discard(number)
            self._doubts.pop(str(number), None)

    def save(self) -> None:
        if self._path:
            sets = {"audited": self.audited, "undecided": self.undecided, "mismatched": self.mismatched}
            lists = {name: sorted(numbers) for name, numbers in sets.items()}
            write_json(self._path, self._stated | lists | {"doubts": self._doubts})
