"""Rollouts of every kind, sampled by the simulator's miner, and the sites that publish them."""

import json
import random
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from benchmarks.synthetic import EPOCH, RULES, publish_untrained
from simulator import dispatch, indexes, manifest, smollm
from simulator.batches import Reply, Task
from simulator.contract import Contract
from simulator.miner import FREE, GREEDY, HONEST, Habit, Miner
from simulator.publisher import Publisher
from simulator.wire import write

BASE_REPOSITORY = "HuggingFaceTB/SmolLM2-135M"
BY_BASE = "by its base model, same uniforms"
HABITS = {
    "honest": HONEST,
    "sampled freely": FREE,
    "greedy": GREEDY,
    "1 token edited": Habit(edits=1),
    "5 edited": Habit(edits=5),
    "20 edited": Habit(edits=20),
    "ending replaced": Habit(ending=" So the final answer is \\boxed{42}."),
}
GROUP = ("honest",) * 4 + ("sampled freely", *list(HABITS)[1:])
GROUPS_PER_BASE_GROUP = 8
REQUESTS = (
    "Write a long story, in many chapters, about {}.",
    "Write a long and detailed essay, with ten sections, about {}.",
)


@dataclass(frozen=True)
class Rollouts:
    tasks: list[Task]
    kinds: list[str]
    edited: list[list[int]]
    """Both are by row."""

    def of_kind(self, kind: str) -> list[Task]:
        """The groups, with only those rollouts."""
        kinds = iter(self.kinds)
        tasks = [replace(task, replies=[each for each in task.replies if next(kinds) == kind]) for task in self.tasks]
        return [task for task in tasks if task.replies]

    def save(self, file: Path) -> None:
        write(file, asdict(self))

    @classmethod
    def load(cls, file: Path) -> "Rollouts":
        saved = json.loads(file.read_bytes())
        tasks = [Task(**task | {"replies": [Reply(**each) for each in task["replies"]]}) for task in saved["tasks"]]
        return cls(tasks, saved["kinds"], saved["edited"])


def sample(head: Path, base: Path, contract: Contract, groups: int, seed: int) -> Rollouts:
    """Each group has every habit. A few more groups are the base model's."""
    texts = [request.format(topic) for request in REQUESTS for topic in smollm.TOPICS]
    random.Random(seed).shuffle(texts)
    miner = Miner(head, contract, seed)
    tasks = [miner.task(index, texts[index], [HABITS[kind] for kind in GROUP]) for index in range(groups)]
    others = range(groups, groups + groups // GROUPS_PER_BASE_GROUP)
    impostor = Miner(base, contract, seed)
    tasks += [impostor.task(index, texts[index], [HONEST] * len(GROUP)) for index in others]
    kinds = [*GROUP * groups, *[BY_BASE] * (len(GROUP) * len(others))]
    return Rollouts(tasks, kinds, [*miner.edited, *impostor.edited])


def publish(publisher: Publisher, contract: Contract, tasks: list[Task], *, as_text: bool) -> None:
    """As the native documents of an epoch whose manifest is at hand, or as a free file."""
    header = {"epoch": contract.epoch, "run_id": contract.run_id, "checkpoint": publisher.head}
    if as_text:
        tasks = [_tokenised_again(publisher, task) for task in tasks]
        admitted = dispatch.free_file(tasks, EPOCH, header, publisher.signer, indexes.seat(1), RULES)
        admitted.fields["turn"] |= indexes.seat(1) | {"tasks": len(tasks)}
    else:
        admitted = dispatch.native(tasks, EPOCH, header, publisher.signer, contract.miner, contract)
    head = publisher.folder(publisher.head)
    publish_untrained(publisher.site, head, head, tasks, admitted=admitted)
    write(publisher.site / "mining.json", manifest.with_contract({"training": {"epoch_index": EPOCH}}, contract))


def _tokenised_again(publisher: Publisher, task: Task) -> Task:
    end = publisher.tokenizer.token_to_id("<|im_end|>")
    replies = [
        replace(each, tokens=[*publisher.tokenizer.encode(each.text, add_special_tokens=False).ids, end], capped=False)
        for each in task.replies
    ]
    return replace(task, replies=replies)
