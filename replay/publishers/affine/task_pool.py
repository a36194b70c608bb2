"""The user's copy of a pool's tasks file, which holds the reference answer of each problem."""

from collections import defaultdict
from typing import Any, NamedTuple

from replay.document import Document
from replay.errors import InputError
from replay.sources.site import Fetched


class Reference(NamedTuple):
    """A task's answer, as the tasks file gives it."""

    answer: str
    is_its_problem: bool
    """The file's problem appears in the prompt."""


class TaskPool:
    """A task's id is its position. A file that is cut or reordered is read by its idx fields."""

    def __init__(self, file: Fetched) -> None:
        if not isinstance(file.data, list):
            raise InputError(f"{file.name}: the top level is not a list of tasks; give the pool's tasks file")
        self._document = Document(file.name, file.data)
        self._entries = [_fields(entry) for entry in file.data]
        self._places_by_idx: dict[float, list[int]] = defaultdict(list)
        for place, entry in enumerate(self._entries):
            if type(entry.get("idx")) in (int, float):
                self._places_by_idx[entry["idx"]].append(place)

    def reference(self, index: int, prompt: str) -> Reference:
        """The answer to the task that was put in this prompt. Raises InputError if the file has none."""
        places = self._places_by_idx.get(index, [])
        if 0 <= index < len(self._entries):
            places = [index, *places]
        if not places:
            raise InputError(f"{self._document.name}: has no task {index}; give the pool's whole tasks file")
        fitting = next((place for place in places if self._is_in(place, prompt)), None)
        place = places[-1] if fitting is None else fitting
        answer = self._entries[place].get("answer")
        if type(answer) not in (str, int, float) or not str(answer).strip():
            raise self._document.malformed(f"[{place}].data.answer", answer, "the answer as text")
        return Reference(str(answer), is_its_problem=fitting is not None)

    def _is_in(self, place: int, prompt: str) -> bool:
        problem = str(self._entries[place].get("problem") or "").strip()
        return bool(problem) and problem in prompt


def _fields(entry: Any) -> dict[str, Any]:
    data = entry.get("data", entry) if isinstance(entry, dict) else None
    return data if isinstance(data, dict) else {}
