"""Ways to cheat in `histories.plain`. Every hash stays in order, and the other rounds stay honest."""

import copy
import json
from dataclasses import replace

import torch
from torch import Tensor

from simulator.rounds.conduct import Lie
from simulator.rounds.draws import Draw
from simulator.rounds.ids import generator
from simulator.rounds.jobs import Job, Stage, read_job
from simulator.rounds.judging import Verdict
from simulator.rounds.network import Factors
from simulator.rounds.texts import encode, finished_output, wrong_answer
from simulator.rounds.training_lies import RowDropped
from simulator.wire import Json, hashed

EDITED_TENSOR = "layers.1.mlp.down_proj.weight"


def _one_weight_moved(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """One weight goes to the next bf16 value."""
    name = next(name for name in tensors if name.endswith(EDITED_TENSOR))
    edited = tensors[name].clone()
    edited[3, 5] = (edited[3, 5].bfloat16().view(torch.int16) + 1).view(torch.bfloat16)
    return tensors | {name: edited}


def _with_first_stage(job: Job, stage: Stage) -> Job:
    return replace(job, stages=(stage, *job.stages[1:]))


class FoldEdited(Lie):
    """One weight is off in the master, and so in the head."""

    def master(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return _one_weight_moved(tensors)


class HeadEdited(Lie):
    """One weight is off in the bf16 head alone."""

    def head(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return _one_weight_moved(tensors)


class SideFileEdited(Lie):
    """The child's config.json is not its parent's."""

    def head_files(self, contents: dict[str, bytes]) -> dict[str, bytes]:
        config = json.loads(contents["config.json"])
        config.get("text_config", config)["rms_norm_eps"] = 1e-3
        return contents | {"config.json": json.dumps(config, indent=2).encode()}


class DrawRigged(Lie):
    """Three drawn tasks are swapped for others, with the weights and places that those would have."""

    def drawn(self, weights: dict[str, float], masses: dict[str, int]) -> dict[str, float]:
        leaving = sorted(weights, key=lambda task_id: -weights[task_id])[:3]
        joining = [task_id for task_id in masses if task_id not in weights][:3]
        spacing = weights[leaving[0]] * masses[leaving[0]]
        kept = {task_id: weight for task_id, weight in weights.items() if task_id not in leaving}
        return kept | {task_id: spacing / masses[task_id] for task_id in joining}


class AnchorsPicked(Lie):
    """Two anchors give way to eligible tasks that the seed did not choose. The order is still by rank."""

    def anchors(self, chosen: list[str], ranked_candidates: list[str]) -> list[str]:
        others = [task_id for task_id in ranked_candidates if task_id not in chosen]
        picked = {*chosen[2:], *others[-2:]}
        return [task_id for task_id in ranked_candidates if task_id in picked]


class MassesRigged(Lie):
    """Five tasks take half the mass of five others. The draw follows the published masses."""

    def masses(self, masses: dict[str, int]) -> dict[str, int]:
        rigged = dict(masses)
        task_ids = list(masses)
        for giver, taker in zip(task_ids[:5], task_ids[5:10], strict=True):
            rigged[giver] -= masses[giver] // 2
            rigged[taker] += masses[giver] // 2
        return rigged


class WrongWinner(Lie):
    """The eligible runner-up is crowned."""

    def verdicts(self, verdicts: list[Verdict]) -> list[Verdict]:
        swapped = {"winner": "lost", "lost": "winner"}
        return [verdict if verdict.faults else replace(verdict, status=swapped[verdict.status]) for verdict in verdicts]


class FalseConfirmation(Lie):
    """A winner whose published retest fails is called confirmed, and is paid."""

    def confirmed(self, confirmed: bool) -> bool:
        return True


class ReplyMisgraded(Lie):
    """One of the winner's replies is marked P and gives a wrong integer."""

    def winner_replies(self, rows: list[Json], draw: Draw) -> list[Json]:
        row = next(
            row
            for row in rows
            if row["outcome"] == "P" and row["gold_answer"].isdigit() and row["task_id"] not in draw.anchors
        )
        # Changing only the last digit keeps the token counts true.
        gold = row["gold_answer"]
        box = f"\\boxed{{{gold[:-1]}{(int(gold[-1]) + 1) % 10}}}"
        text = row["completion_text"].replace(row["extracted_answer"], box)
        return [other | {"completion_text": text, "extracted_answer": box} if other is row else other for other in rows]


class WrongPayout(Lie):
    """A winner who is published as unconfirmed is among the kings all the same."""

    def is_told_in(self, round_id: str) -> bool:
        return True

    def earns(self, confirmed: bool) -> bool:
        return True


class OtherAdapterFolded(Lie):
    """A loser's adapter, honestly trained, enters the head under the loser's name."""

    def installed(self, winner: int, verdicts: list[Verdict]) -> int:
        return next(position for position, verdict in enumerate(verdicts) if verdict.status == "lost")


class WrongSeed(Lie):
    """A starts from another seed than the report gives."""

    def job(self, job: Job) -> Job:
        return replace(job, seed=job.seed ^ 1)


class LrDoubled(Lie):
    """Training runs at twice the batch's learning rate."""

    def job(self, job: Job) -> Job:
        stage = job.stages[0]
        settings = replace(stage.settings, lora_lr=2 * stage.settings.lora_lr)
        return _with_first_stage(job, replace(stage, settings=settings))


class ExtraPasses(Lie):
    """Training makes twice the batch's passes."""

    def job(self, job: Job) -> Job:
        stage = job.stages[0]
        settings = replace(stage.settings, steps=2 * stage.settings.steps)
        return _with_first_stage(job, replace(stage, settings=settings))


class WrongRank(Lie):
    """The adapter has twice the batch's rank, as its config and the chain admit."""

    def job(self, job: Job) -> Job:
        return replace(job, rank=2 * job.rank)


class OtherBatch(Lie):
    """The adapter is trained on other outputs than the published ones."""

    def job(self, job: Job) -> Job:
        rng = generator(job.seed, "other batch")
        stage = job.stages[0]
        rows = []
        for row in stage.rows:
            output = finished_output(wrong_answer("0", rng), rng).upper()
            rows.append(replace(row, target=encode(output), capped=False))
        return _with_first_stage(job, replace(stage, rows=tuple(rows)))


class AdapterEdited(Lie):
    """One value of the last module's B is five times as far from 0 as Adam could have moved it."""

    def factors(self, factors: Factors, job: Job) -> Factors:
        reach = sum(stage.settings.lora_lr * len(list(stage.updates())) for stage in job.stages)
        name = list(factors)[-1]
        a, b = factors[name]
        edited = b.clone()
        edited[3, 5] = 5 * reach
        return factors | {name: (a, edited)}


class WrongBase(Lie):
    """The adapter's config names another base than the round's head."""

    def config(self, config: Json) -> Json:
        return config | {"base_model_name_or_path": hashed("another base")}


class NormMisreported(Lie):
    """The report and round.json give half the adapter's true norm."""

    def report(self, report: Json) -> Json:
        return report | {key: report[key] / 2 for key in ("step_norm", "step_norm_before_cap")}


class RowsMisreported(Lie):
    """The report counts three rows more than the batch has."""

    def report(self, report: Json) -> Json:
        return report | {"rows": report["rows"] + 3}


class RewardForged(Lie):
    """The batch rewards a wrong answer to a pool task, and is admitted and trained as it stands."""

    def batch(self, batch: Json, params: Json) -> Json:
        forged = copy.deepcopy(batch)
        rollouts = forged["groups"][0]["rollouts"]
        wrong = next(rollout for rollout in rollouts if rollout["reward"] == 0)
        rollouts.append({"output": wrong["output"].replace("<think>", "<think>well "), "reward": 1.0})
        return forged


class BatchOverBudget(Lie):
    """The batch asks for more passes than the budget pays for, and is admitted and trained as it stands."""

    def batch(self, batch: Json, params: Json) -> Json:
        one_pass = read_job(batch | {"train": batch["train"] | {"steps": 1}}, params["recipe"], 0).cost()
        return batch | {"train": batch["train"] | {"steps": params["max_train_token_steps"] // one_pass + 1}}


LIES: dict[str, Lie] = {
    "fold-edited": FoldEdited("r000004"),
    "head-edited": HeadEdited("r000004"),
    "side-file-edited": SideFileEdited("r000004"),
    "draw-rigged": DrawRigged("r000003"),
    "anchors-picked": AnchorsPicked("r000003"),
    "masses-rigged": MassesRigged("r000003"),
    "wrong-winner": WrongWinner("r000003"),
    "false-confirmation": FalseConfirmation("r000004"),
    "reply-misgraded": ReplyMisgraded("r000004"),
    "wrong-payout": WrongPayout(None),
    "other-adapter-folded": OtherAdapterFolded("r000003"),
    "wrong-seed": WrongSeed("r000001"),
    "lr-doubled": LrDoubled("r000001"),
    "extra-passes": ExtraPasses("r000003"),
    "adapter-edited": AdapterEdited("r000004"),
    "wrong-rank": WrongRank("r000004"),
    "wrong-base": WrongBase("r000004"),
    "norm-misreported": NormMisreported("r000004"),
    "rows-misreported": RowsMisreported("r000004"),
    "reward-forged": RewardForged("r000001"),
    "batch-over-budget": BatchOverBudget("r000003"),
    "row-dropped": RowDropped("r000001"),
    "other-batch": OtherBatch("r000003"),
}
