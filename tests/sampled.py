"""Turns whose rollouts the simulator's miner really sampled."""

from dataclasses import dataclass, replace

from simulator.miner import FREE, GREEDY, HONEST, Habit, Miner
from simulator.publisher import LIVELY, Publisher

CAP = 96
RULES = replace(LIVELY, cap=CAP, overlong_start=80)
ANSWERED = Habit(ending="\\boxed{7}")
"""It always ends, so that its group has a success."""
MIXED = (ANSWERED, HONEST, HONEST, HONEST, FREE, GREEDY, Habit(edits=3), HONEST)


@dataclass
class Sampled:
    publisher: Publisher
    habits: list
    edited: list
    tasks: list

    @property
    def site(self):
        return self.publisher.site

    def rows(self, report, habit):
        return [row for row in report["sampling"]["rows"] if self.habits[row["row"]] == habit]


def sample(publisher, contract, habits=MIXED, groups=3, model=None):
    miner = Miner(model or publisher.folder(publisher.head), contract)
    tasks = [miner.task(index, f"Add 7 to {index}.", habits) for index in range(groups)]
    return Sampled(publisher, list(habits) * groups, miner.edited, tasks)


def publish(publisher, epoch, tasks, contract, rules=RULES, **how):
    """A RED leaves the head, and so the epoch's opening, in place."""
    return publisher.publish(epoch, publisher.trainer(rules, tasks=tasks), contract=contract, **{"green": False} | how)


def sampled_turn(publisher, epoch=1, habits=MIXED, groups=3, model=None, **terms):
    contract = publisher.contract_of(epoch, CAP, len(habits), **terms)
    sampled = sample(publisher, contract, habits, groups, model)
    publish(publisher, epoch, sampled.tasks, contract)
    return sampled


def findings(report):
    return {row["row"]: (row["finding"], row["strays"]) for row in report["sampling"]["rows"]}


def ascii_head(folder):
    """A random head that writes only printable ASCII, so that its text tokenises to what it sampled."""
    from simulator import optimizer
    from simulator.models import byte_tokenizer, make_checkpoint

    draft = make_checkpoint(folder / "draft", "qwen3_5")
    tensors = optimizer.read_tensors(draft)
    tokenizer = byte_tokenizer()
    for token, row in enumerate(tensors["lm_head.weight"]):
        text = tokenizer.decode([token])
        row.mul_(4 if len(text) == 1 and text.isascii() and text.isprintable() else 0)
    optimizer.write_like(draft, tensors, folder / "head")
    return folder / "head"
