"""Which step is meant, when the user names a step, a miner or both."""

from replay.errors import InputError, NotFoundError
from replay.publishers.affine.protocol import Turns
from replay.publishers.affine_lora.protocol import Rounds
from replay.publishers.affine_lora.publisher import RoundsPublisher
from replay.publishers.miner import NamedMiner
from replay.publishers.protocol import Request
from replay.publishers.protocols import protocol_of_target
from replay.publishers.source import SiteChoice
from replay.report import Report
from replay.wording import count


def audit_gate(choice: SiteChoice, target: str | None, request: Request) -> Report:
    """With no target: the miner's newest round or turn, whichever the source runs now."""
    if target is not None:
        return protocol_of_target(choice, target).audit_gate(choice, target, request)
    miner = NamedMiner(request.hotkey, request.uid)
    if not miner.is_named:
        raise InputError("EPOCH|ROUND|FILE is missing; give one such as 214, r000042 or latest, or use --hotkey")
    if not isinstance(protocol_of_target(choice, "latest"), Rounds):
        return Turns().audit_gate(choice, "latest", request)
    return Rounds().audit_gate(choice, newest_round_of(choice, miner), request)


def newest_round_of(choice: SiteChoice, miner: NamedMiner) -> str:
    """Among those that the manifest lists."""
    listed = RoundsPublisher(choice.site()).history
    for _, row in sorted(listed.items(), reverse=True):
        if any(miner.matches(entry.row.hint("uid"), entry.row.hint("hotkey")) for entry in row.known_entries):
            return row.id
    raise NotFoundError(
        f"{miner.flag}: {miner} has no entry in the manifest's last {count(len(listed), 'round')}; "
        f"`verify ledger {miner.flag}` searches every round, and `replay turn {miner.flag}` the turns"
    )
