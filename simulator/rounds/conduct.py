"""The points at which a publisher can depart from the rules."""

from dataclasses import dataclass

from torch import Tensor

from simulator.rounds.draws import Draw
from simulator.rounds.jobs import Job
from simulator.rounds.judging import Verdict
from simulator.rounds.network import Factors
from simulator.wire import Json


@dataclass(frozen=True)
class Lie:
    """Each method is given an honest value, before anything is hashed, and returns the one to use.

    This class changes nothing; a lie overrides one method. `round_id` is the round that an auditor should blame, or
    None for the ledger. A lie about a fold is the winner's round's, even if the fold is deferred.
    """

    round_id: str | None

    def is_told_in(self, round_id: str) -> bool:
        """Whether a history puts this lie in that round's plan."""
        return round_id == self.round_id

    def masses(self, masses: dict[str, int]) -> dict[str, int]:
        return masses

    def drawn(self, weights: dict[str, float], masses: dict[str, int]) -> dict[str, float]:
        return weights

    def anchors(self, chosen: list[str], ranked_candidates: list[str]) -> list[str]:
        return chosen

    def batch(self, batch: Json, params: Json) -> Json:
        return batch

    def verdicts(self, verdicts: list[Verdict]) -> list[Verdict]:
        return verdicts

    def installed(self, winner: int, verdicts: list[Verdict]) -> int:
        """The queue position of the entry whose adapter enters the head."""
        return winner

    def winner_replies(self, rows: list[Json], draw: Draw) -> list[Json]:
        return rows

    def confirmed(self, confirmed: bool) -> bool:
        return confirmed

    def earns(self, confirmed: bool) -> bool:
        """Whether the retested winner joins the kings."""
        return confirmed

    def job(self, job: Job) -> Job:
        return job

    def factors(self, factors: Factors, job: Job) -> Factors:
        return factors

    def config(self, config: Json) -> Json:
        return config

    def report(self, report: Json) -> Json:
        return report

    def kl(self, figures: Json) -> Json:
        """Only measured figures come here."""
        return figures

    def master(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return tensors

    def head(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return tensors

    def head_files(self, contents: dict[str, bytes]) -> dict[str, bytes]:
        return contents


HONEST = Lie(None)
