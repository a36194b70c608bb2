"""The site of rounds as `replay.watch` sees it."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

from replay.audit.adaptation import Adaptation
from replay.audit.options import Options
from replay.audit.step import PublishedStep
from replay.progress import Progress
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora import publisher as links
from replay.publishers.affine_lora.archiving import RoundsArchive, RoundsMemory
from replay.publishers.affine_lora.gate.audit import Asked
from replay.publishers.affine_lora.gate.story import Miner
from replay.publishers.affine_lora.ledger.audit import audit_ledger
from replay.publishers.affine_lora.publisher import KEPT_ROUNDS, REWRITABLE_ROUNDS, RoundsPublisher, is_manifest
from replay.publishers.affine_lora.record import is_number
from replay.publishers.affine_lora.step import describe_round
from replay.publishers.protocol import Request
from replay.publishers.source import MANIFESTS, SiteChoice
from replay.report import Report
from replay.watch.protocol import Listings, Pace, RecordTerms
from replay.watch.state import Outcome
from replay.watch.survey import objects_in

SETTLING_SECONDS = 120
"""The publisher's job copies the files to the site each minute, one after another."""
_OF_A_ROUND = re.compile(r"/public/(rounds|rollouts/gate)/r(\d{6})/.+")
_HEAD = re.compile(r"/public/heads/[0-9a-f]{64}\.json")
_FINAL_KEYS = ("outcome", "winner_uid", "round_seed", "head_version_id", "params_hash")
_PLAINLY: Mapping[str | None, str] = {"applied": "won", "null": "no winner", "no_decision": "not judged"}
_FOLD_KEYS = ("version_id", "from_version_id", "base_hash", "base_fp32_master_digest", "kernel", "loras")


class WatchedRounds:
    """Implements `replay.watch.protocol.Watched`."""

    name = "rounds"
    noun = "round"
    listings: Sequence[str] = (links.CHAIN, links.LINKS, links.INDEX)
    restless_keys: Collection[str] = ("snapshot_digest", "queue", "service")
    late_checks: Collection[str] = ()
    main_checks: Mapping[str, str] = {
        "gate.draw": "the tasks follow from the seed",
        "gate.decision": "the winner follows from the outcomes and the bars",
        "grades.regraded": "the published replies deserve their grades (depth weights)",
        "adapter.bound": "the winner's adapter lies within what its training allows (depth weights)",
        "fold.weights": "the new head is the old one plus that adapter (depth weights)",
        "replay.training": "the winner's adapter follows from its batch (depth full)",
    }
    caveats: Sequence[str] = (
        "the seeds, and that the replies came from the models named",
        "the losers' batches and adapters, which are private",
        "what the chain paid",
    )

    def __init__(self, choice: SiteChoice) -> None:
        self._choice = choice

    def is_run_by(self, manifest: Any) -> bool:
        return is_manifest(manifest)

    def pace(self, manifest: Any) -> Pace:
        """A live manifest that shows a round as open may be the one file of its close that has yet to be copied."""
        if not is_manifest(manifest):
            return Pace()
        closings: list[Any] = [row.get("closed_at") for row in objects_in({"": manifest}, "", "history")]
        if manifest.get("round"):
            closings.append(manifest.get("generated_at"))
        ages = [time.time() - moment for moment in closings if is_number(moment)]
        seconds = max((SETTLING_SECONDS - age for age in ages if age >= 0), default=0.0)
        return Pace(seconds, is_applying=manifest.get("phase") == "APPLY")

    def rows(self, listings: Listings) -> dict[int, dict[str, Any]]:
        """A round's row in the manifest, and the fold that took in its winner, which may come a round later."""
        rows: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        for link in MANIFESTS:
            for row in objects_in(listings, link, "history"):
                rows[ids.round_number(str(row.get("round_id"))) or 0][MANIFESTS[0]] = row
        for step in objects_in(listings, links.CHAIN, "steps"):
            for adapter in objects_in({"": step}, "", "loras"):
                number = ids.round_number(str(adapter.get("round_id"))) or 0
                rows[number][links.CHAIN] = [step.get(key) for key in _FOLD_KEYS]
        return rows

    def steps(self, relisted: Collection[int]) -> tuple[list[int], dict[str, str]]:
        publisher = RoundsPublisher(self._choice.site())
        numbers = publisher.rounds
        listings = (*MANIFESTS, links.INDEX)
        return numbers, {link: reason for link, reason in publisher.unreadable.items() if link in listings}

    def record_terms(self, link: str) -> RecordTerms | None:
        """Snapshots and rotations are left out, since the site takes them down as it goes."""
        match = _OF_A_ROUND.fullmatch(link)
        if match is None:
            return RecordTerms(None) if _HEAD.fullmatch(link) else None
        number = int(match[2])
        is_pinned = bool(links.PINNED.fullmatch(link))
        # The site may count a round or two that it has not listed yet.
        expiry = number + KEPT_ROUNDS - REWRITABLE_ROUNDS
        return RecordTerms(
            number,
            is_pinned,
            final_after=None if is_pinned else number + REWRITABLE_ROUNDS,
            expires_after=expiry if match[1] == "rounds" else None,
        )

    def final_values(self, link: str, content: Any) -> list[Any]:
        """A round's outcome stays, and a list of replies may only grow."""
        if link.endswith("/round.json"):
            return [[key, content.get(key)] for key in _FINAL_KEYS] if isinstance(content, dict) else []
        return [[file.get("key"), file.get("sha256")] for file in objects_in({link: content}, link, "files")]

    def label(self, number: int) -> str:
        return ids.round_id(number)

    def describe(self, number: int, options: Options, progress: Progress) -> PublishedStep[Adaptation]:
        """Each round reads the site anew: a fold takes long enough for the links to change."""
        return describe_round(RoundsPublisher(self._choice.site()), number, options, Asked.of(Request()), progress)

    def outcome(self, report: Report) -> Outcome:
        gate = report.sections.get("gate") or {}
        decision = gate.get("published_decision") or gate.get("decision")
        return Outcome.of(_PLAINLY.get(decision, decision), gate.get("winner_uid"), gate.get("z"))

    def audit_ledger(self, progress: Progress) -> Report:
        return self._choice.judge(lambda choice: audit_ledger(RoundsPublisher(choice.site()), Miner(), progress))

    def archive(self, finished: Set[int]) -> RoundsArchive:
        return RoundsArchive(RoundsPublisher(self._choice.site(archiving=True)), RoundsMemory(set(finished)))
