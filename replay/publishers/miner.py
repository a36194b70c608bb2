"""The miner whom the user names, by hotkey, by UID or by both."""

from dataclasses import dataclass
from numbers import Integral

from replay.errors import InputError
from replay.wording import brief


@dataclass(frozen=True)
class NamedMiner:
    """A UID is a seat, which passes from one hotkey to another."""

    hotkey: str | None = None
    uid: int | None = None

    def __post_init__(self) -> None:
        if self.uid is not None and (not isinstance(self.uid, Integral) or self.uid < 0):
            raise InputError("--uid: give a whole number of 0 or more")
        if self.hotkey is not None and not (isinstance(self.hotkey, str) and self.hotkey.strip()):
            raise InputError("--hotkey: give the miner's SS58 address")

    @property
    def is_named(self) -> bool:
        return self.hotkey is not None or self.uid is not None

    @property
    def flag(self) -> str:
        """To begin a message with."""
        return "--uid" if self.hotkey is None else "--hotkey"

    def matches(self, uid: object, hotkey: object) -> bool:
        """Whether these are all that the user named."""
        is_hotkey = self.hotkey is None or hotkey == self.hotkey.strip()
        return self.is_named and is_hotkey and self.uid in (None, uid)

    def __str__(self) -> str:
        names = [] if self.uid is None else [f"UID {self.uid}"]
        return " with ".join(names + ([] if self.hotkey is None else [f"hotkey {brief(self.hotkey)}"]))
