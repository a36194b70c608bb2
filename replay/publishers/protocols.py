"""The protocols that a site may run, and which of them the user means."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replay import jsontext
from replay.errors import InputError, NotFoundError, ReplayError, SourceError
from replay.publishers.affine.protocol import Turns
from replay.publishers.affine_lora.protocol import Rounds
from replay.publishers.protocol import SiteProtocol
from replay.publishers.source import MANIFESTS, SiteChoice
from replay.wording import brief

if TYPE_CHECKING:
    from replay.audit.options import Options
    from replay.audit.step import AnyEvidence, PublishedStep
    from replay.store.store import Store

PROTOCOLS: tuple[SiteProtocol, ...] = (Turns(), Rounds())
"""Oldest first. The first also stands for a source that shows no protocol, and its audits say what is wrong."""
_RANGE = re.compile(r"[a-z]?\d+\.\.(?:[a-z]?\d+|latest)?")


def present_protocol(choice: SiteChoice) -> SiteProtocol:
    """The one that the source's manifest is of. Without a manifest that we know, the newest that has steps there."""
    site = choice.site()
    manifest = None
    with suppress(SourceError, InputError):  # The audit names the fault.
        for link in MANIFESTS:
            with suppress(NotFoundError):
                manifest = site.read(link, rolling=True).data
                break
    for protocol in PROTOCOLS:
        if protocol.is_run_by(manifest):
            return protocol
    for protocol in reversed(PROTOCOLS[1:]):
        if protocol.has_history(choice):
            return protocol
    schema = manifest.get("schema") if isinstance(manifest, dict) else None
    if isinstance(schema, str) and not PROTOCOLS[0].has_history(choice):
        raise InputError(
            f"{MANIFESTS[0]}: schema is {brief(schema)!r}, a protocol that we do not know; upgrade grpo-replay"
        )
    return PROTOCOLS[0]


def protocol_of_step(choice: SiteChoice, target: str) -> SiteProtocol:
    """A bare number is a step of the oldest protocol that has one by it, so that it never changes its meaning."""
    for protocol in PROTOCOLS:
        if protocol.names(target):
            return protocol
    present = present_protocol(choice)
    earlier = PROTOCOLS[: PROTOCOLS.index(present)]
    if target.strip().isdigit():
        return next((each for each in earlier if each.has_step(choice, target)), present)
    return _with_history(choice, present)


def protocol_of_history(choice: SiteChoice, name: str | None = None, file: Path | None = None) -> SiteProtocol:
    """The one that the user names, or else that of the user's file, or else the newest that has steps."""
    if name is None:
        return protocol_of_file(file) if file else _with_history(choice, present_protocol(choice))
    by_name = {protocol.name: protocol for protocol in PROTOCOLS}
    if name not in by_name:
        raise InputError(f"--protocol: {brief(name)!r} is not known; use {' or '.join(by_name)}")
    return by_name[name]


def _with_history(choice: SiteChoice, present: SiteProtocol) -> SiteProtocol:
    """The present one, unless it has no step yet and an earlier one has."""
    earlier = PROTOCOLS[: PROTOCOLS.index(present)]
    if not earlier or present.has_history(choice):
        return present
    return next((each for each in reversed(earlier) if each.has_history(choice)), present)


def protocol_of_target(choice: SiteChoice, target: str) -> SiteProtocol:
    """For text that names a step or a file."""
    if _RANGE.fullmatch(target.strip()):
        raise InputError(f"{brief(target)!r} is a range; give one step, or use `replay round` or `replay turn`")
    is_named = any(protocol.names(target) for protocol in PROTOCOLS) or target.strip().isdigit()
    path = Path(target).expanduser()
    if not is_named and target.strip().lower() != "latest" and (path.exists() or "." in target or "/" in target):
        return protocol_of_file(path)
    return protocol_of_step(choice, target)


def protocol_of_file(path: Path) -> SiteProtocol:
    """A pipe can be read only once, so it is left for the first protocol to read."""
    with suppress(ReplayError):
        if path.is_file():
            return _owner(jsontext.load(path))
    return PROTOCOLS[0]


def _owner(data: Any) -> SiteProtocol:
    return next((each for each in PROTOCOLS if each.owns(data)), PROTOCOLS[0])


def protocols_to_archive(choice: SiteChoice) -> list[SiteProtocol]:
    """The present one, and any other whose files the source or its archive still has."""
    present = present_protocol(choice)
    return [each for each in PROTOCOLS[: PROTOCOLS.index(present)] if each.has_history(choice)] + [present]


def read_fixture(
    folder: Path, stated: Mapping[str, Any], options: "Options", store: "Store"
) -> "PublishedStep[AnyEvidence]":
    """The step that a fixture holds. `stated` is its fixture.json."""
    return _owner(stated).read_fixture(folder, stated, options, store)
