"""Each rule of admission, applied to a proposed free file."""

from collections.abc import Iterator
from functools import partial

from replay.audit.preview.rules import Rule, Ruling, Violation, apply_rule
from replay.document import Document
from replay.errors import UnknownRecipeError
from replay.findings import Findings, check
from replay.publishers.affine.preview.batch import ProposedFile, RewardOverflowError, Tokenised
from replay.publishers.affine.preview.settings import range_doubts, setting_precedent, version_precedent
from replay.publishers.affine.preview.terms import CAPS
from replay.publishers.batch_shape import group_place, text_faults
from replay.publishers.submission import among_readable, hotkey_faults, require_whole
from replay.trust import Basis, nothing_to_check
from replay.wording import count

PROMPT_ROOM = 4096
"""The real run's context has been this much longer than its output cap. What it does with a longer row is unknown."""
_IF_KEPT = "if the trim keeps that group, as it may"


def admission_rulings(file: ProposedFile, hotkey: str | None) -> list[Ruling]:
    hotkey = hotkey or (file.terms.model.hint("turn.hotkey") if file.is_published else None)
    table: list[tuple[str, str, Rule]] = [
        ("protocol", "recent turns took a free file, by a recipe that we know", partial(_protocol_faults, file)),
        ("file", f"its {file.submission.size:,} bytes are UTF-8", file.submission.encoding_faults),
        ("shape", f"it is a well-formed {file.stated.version}", partial(_shape_faults, file)),
        ("hotkey", "the file has the miner's hotkey", partial(hotkey_faults, file.stated, hotkey)),
        ("settings", "each setting has a value that is known to be allowed", partial(_setting_faults, file)),
        ("trim", "something is left after the trim", partial(_trim_faults, file)),
        ("groups", "the groups have the number and sizes that are announced", partial(_group_faults, file)),
        ("text", "no text holds a control token or a lone surrogate", partial(_text_faults, file)),
        ("lengths", "every output fits the cap", lambda: among_readable(_length_faults(file), file.lost)),
    ]
    return [apply_rule(f"admission.{name}", holds, rule, _unknown_recipe(file)) for name, holds, rule in table]


def _unknown_recipe(file: ProposedFile) -> str | None:
    """A coordinator that is newer than our reading of it may take what we would refuse."""
    return str(file.recipe.error) if isinstance(file.recipe.error, UnknownRecipeError) else None


def _protocol_faults(file: ProposedFile) -> Iterator[Violation]:
    if not any(turn.is_free_file for turn in file.terms.recent_turns()):
        complaint = (
            "no recent turn trained on a free file, so the site may take only native documents, which cannot be "
            "previewed; the other rules show what it would do if it took this file"
        )
        yield Violation("", complaint, Basis.INFERENCE)
    if unknown := _unknown_recipe(file):
        yield Violation("", f"{unknown}, so there may be rules that were not tested", Basis.INFERENCE)


def _shape_faults(file: ProposedFile) -> Iterator[Violation]:
    """The coordinator takes any finite reward in a group that it drops, and may not look at the rest of one."""
    for fault in file.shape_faults:
        if fault.where == "version":
            yield fault.doubted(version_precedent(file.submission.data.get("version"), file.terms))
        elif group_place(fault.where) not in file.dropped:
            yield fault
        elif fault.basis is not Basis.UNREAD:
            yield fault.doubted("that group is trimmed, so it may not be looked at")


def _setting_faults(file: ProposedFile) -> Iterator[Violation]:
    if not file.stated.train:
        raise nothing_to_check("the file chooses no setting")
    for key, fault in file.setting_faults.items():
        yield fault.doubted(setting_precedent(key, file.stated.train[key], file.terms))
    if not file.is_published:
        defaults = {name: each.value for name, each in file.terms.values(Document("", {}), {}).items()}
        yield from range_doubts(file.settings["train"], file.terms, defaults)


def _trim_faults(file: ProposedFile) -> Iterator[Violation]:
    caps = file.terms.caps
    if not file.stated.groups:
        require_whole(file.stated.lost)
    elif not file.kept:
        first = file.stated.groups[0]
        complaint = f"has {count(len(first.outputs), 'rollout')}, over the cap of {caps.rollouts:,}, so nothing is left"
        yield Violation(first.where, complaint).doubted(None if caps.states_rollouts else caps.doubt)
    elif file.maybe_kept:
        yield Violation("", f"the trim may fall elsewhere: {caps.doubt}", Basis.ODDITY)


def _group_faults(file: ProposedFile) -> Iterator[Violation]:
    """A manifest may keep these from the native turns, so they never refuse. A group of one is known to be taken."""
    fewest, sizes = (file.terms.announced_cap(name) for name in ("min_tasks", "rollouts_per_task"))
    if file.is_published or not (fewest or sizes):
        raise nothing_to_check("the turn took this file" if file.is_published else "no manifest sets their sizes")
    require_whole(file.lost)
    if fewest and len(file.kept) < fewest:
        complaint = f"it has {count(len(file.kept), 'group')}, and the manifest's {CAPS}min_tasks is {fewest:,}"
        yield Violation("", complaint, Basis.INFERENCE)
    for group in file.kept if sizes else ():
        if not sizes[0] <= len(group.outputs) <= sizes[1]:
            complaint = f"has {count(len(group.outputs), 'rollout')}, and the manifest names {sizes[0]} to {sizes[1]}"
            yield Violation(group.where, complaint, Basis.ODDITY if len(group.outputs) < sizes[0] else Basis.INFERENCE)


def _text_faults(file: ProposedFile) -> Iterator[Violation]:
    yield from text_faults(file.kept)
    yield from (each.doubted(_IF_KEPT) for each in text_faults(file.maybe_kept))
    require_whole(file.lost)
    if not file.kept:
        raise nothing_to_check("no rollout is left to test")


def _length_faults(file: ProposedFile) -> Iterator[Violation]:
    yield from _overlong(file, file.tokenised())
    yield from (each.doubted(_IF_KEPT) for each in _overlong(file, file.tokenise(file.maybe_kept)))


def _overlong(file: ProposedFile, groups: list[Tokenised]) -> Iterator[Violation]:
    cap = file.output_cap()
    doubt = f"the cap is from {cap.origin}" if cap.is_assumed else None
    for each in groups:
        for place, output in enumerate(each.outputs):
            where, in_context = each.group.where_is(place), len(each.prompt) + min(len(output) + 1, cap.value)
            if len(output) > cap.value:
                yield Violation(where, f"has {len(output):,} tokens, over the cap of {cap.value:,}").doubted(doubt)
            elif file.terms.is_real and in_context > cap.value + PROMPT_ROOM:
                complaint = (
                    f"has {in_context:,} tokens with its prompt, over the context of {cap.value + PROMPT_ROOM:,}"
                )
                yield Violation(where, complaint, Basis.INFERENCE)


@check("preview.signal", advice=True)
def check_signal(found: Findings, file: ProposedFile) -> str:
    """No rule asks for one, but a turn without it is wasted."""
    if isinstance(file.rows.error, RewardOverflowError):
        found.note(Basis.ODDITY, str(file.rows.error))
    if file.rows.error:
        raise nothing_to_check(str(file.rows.error))
    with_signal = sum(row.advantage != 0 for row in file.rows())
    if not with_signal:
        found.note(Basis.ODDITY, "every advantage is 0, so the rewards teach nothing")
    return f"{with_signal:,} of {count(len(file.rows()), 'row')} have an advantage"
