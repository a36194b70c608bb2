"""A simulated publisher: it trains, judges and writes a site in the published formats, honestly or not."""

import math
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from simulator import dispatch, gates, indexes, manifest, optimizer, report
from simulator.batches import Task, make_batch
from simulator.contract import Contract
from simulator.lies import HONEST, Lie
from simulator.manifest import RUN_ID
from simulator.models import make_checkpoint
from simulator.trainer import Rules, Tensors, Trainer
from simulator.wire import Json, Signer, compact, folder_hashes, named, write

LIVELY = Rules(lr=2e-5, tensor_cap=8e-4)
"""A step large enough to move thousands of a tiny model's weights."""


def start(folder: Path, family: str = "qwen3_5", seed: int = 0, **shape: Any) -> "Publisher":
    """A new run in folder/site, on a random head and a KL reference near it."""
    head = make_checkpoint(folder / "head", family, seed, drift=0.15, **shape)
    return Publisher(folder / "site", head, make_checkpoint(folder / "reference", family, seed, **shape))


class Publisher:
    def __init__(self, site: Path, head: Path, reference: Path) -> None:
        self.site, self.signer = site, Signer("the simulated authority")
        self.head, self.reference = self._mirror(head), self._mirror(reference)
        self.tokenizer: Any = Tokenizer.from_file(str(head / "tokenizer.json"))
        self.history: list[indexes.Epoch] = []
        self.steps = 0
        self.last_rules: Rules | None = None
        self.has_later_authorization = False
        self.master: Tensors | None = None
        self.contract: Contract | None = None
        """Of the last turn."""
        self.uploads: dict[int, dict[str, bytes]] = {}
        """What miners sent, published or not."""

    def folder(self, checkpoint_id: str) -> Path:
        return self.site / "checkpoints" / checkpoint_id

    def _mirror(self, folder: Path) -> str:
        files = folder_hashes(folder)
        shutil.copytree(folder, self.folder(named(files)), dirs_exist_ok=True, copy_function=shutil.copyfile)
        write(self.folder(named(files)).with_suffix(".json"), {"id": named(files), "files": files})
        return named(files)

    def trainer(
        self,
        rules: Rules = Rules(),
        precision: str = "fp32",
        *,
        seed: int = 0,
        sizes: tuple[int, ...] = (4, 4, 4),
        tasks: list[Task] | None = None,
        kind: type[Trainer] = Trainer,
    ) -> Trainer:
        tasks = tasks or make_batch(self.tokenizer, seed, list(sizes), rules.cap)
        return kind(self.folder(self.head), self.folder(self.reference), tasks, rules, precision)

    def contract_of(self, epoch: int, cap: int, group_size: int, **terms: Any) -> Contract:
        """The sampling contract of the next turn."""
        return Contract(
            epoch=f"{RUN_ID}-e{epoch:06d}",
            run_id=RUN_ID,
            head_files=folder_hashes(self.folder(self.head)),
            miner=indexes.miner_key(len(self.history) + 1),
            cap=cap,
            vocabulary=self.tokenizer.get_vocab_size(),
            end_tokens=tuple(map(self.tokenizer.token_to_id, ("<|im_end|>", "<|endoftext|>"))),
            group_size=group_size,
            **terms,
        )

    def publish(
        self,
        epoch: int,
        trainer: Trainer,
        *,
        free_file: bool = False,
        era: str = "A",
        green: bool = True,
        lie: Lie = HONEST,
        judging: str = "in turn",
        odd_file: bool = False,
        contract: Contract | None = None,
    ) -> Json:
        """Announce, train, judge and publish one turn. A GREEN becomes the head, unless it is judged in parallel.

        `judging` is one of `gates.JUDGINGS`. To publish an epoch again is to run it twice.
        """
        earlier_runs = [each for each in self.history if each.number == epoch]
        for each in earlier_runs:
            each.superseded = True
        uid = len(self.history) + 1
        seat = indexes.seat(uid)
        tasks = trainer.tasks
        promoted = green and judging != "in parallel"
        header = {"epoch": f"{RUN_ID}-e{epoch:06d}", "run_id": RUN_ID, "checkpoint": self.head}
        if free_file:
            admitted = dispatch.free_file(tasks, epoch, header, self.signer, seat, trainer.rules, odd=odd_file)
        else:
            admitted = dispatch.native(tasks, epoch, header, self.signer, indexes.miner_key(uid), contract)
        files, figures = self._train(epoch, trainer, lie, green)
        candidate = named(files)
        batch = admitted.fields.get("task_indices", [])
        judged = gates.Judged(epoch, self.head, candidate, batch, green, run=len(earlier_runs) + 1)
        gate = gates.JUDGINGS[judging](gates.judge(judged, era))
        ids: Json = {"input_checkpoint": self.head, "output_checkpoint": candidate}
        ids |= {"optimizer_step_before": self.steps, "optimizer_step": self.steps + 1}
        turn: Json = admitted.fields | {
            "schema": "sn120-k1-transparency-v1",
            "epoch": epoch,
            "promoted": promoted,
            "decision": gate.decision,
            "turn": admitted.fields["turn"] | seat | {"tasks": len(tasks), "head": self.head},
            "candidate": {"id": candidate, "files_sha256": files, "promoted": promoted},
            "training": report.training(trainer, admitted.groups, self.reference, figures) | ids,
        }
        self.contract = contract
        if contract:
            turn["training"]["input"]["contract_sha256"] = named(contract.group_contract)
        self.uploads[epoch] = admitted.files
        if is_withheld := free_file and not green:
            dispatch.withhold(turn)
        for path, content in ({} if is_withheld else admitted.files).items():
            write(self.site / path, content)
        write(self.site / f"k1/turns/{epoch}/turn.json", turn)
        for path, value in gate.files.items():
            write(self.site / path, compact(value))
        self.history.append(indexes.Epoch(epoch, uid, self.head, gate, promoted))
        indexes.write_indexes(self.site, self.history)
        self._announce(epoch, trainer.rules, era)
        parent = self.head
        if promoted:
            self.head = candidate
            self.steps += 1
        self.sign_links(parent)
        return turn

    def leave_undecided(self, epoch: int) -> None:
        """A turn that was never trained or judged, and so has only its rows."""
        self.history.append(indexes.Epoch(epoch, len(self.history) + 1, self.head, gate=None))
        indexes.write_indexes(self.site, self.history)

    def _train(self, epoch: int, trainer: Trainer, lie: Lie, green: bool) -> tuple[dict[str, str], Json]:
        rules, stored = trainer.rules, optimizer.read_tensors(self.folder(self.head))
        old = {name: tensor.float() for name, tensor in stored.items()} | (self.master or {})
        before = {name: old[name] for name in trainer.honest[1]}
        stepped, figures = optimizer.step(before, lie.gradient(trainer), lie.rules(rules))
        if lie.hides_norm and lie is not HONEST:
            figures = optimizer.step(before, trainer.honest[1], rules)[1]
        new = lie.edit(old, old | stepped)
        rounded = {name: tensor.bfloat16() for name, tensor in new.items()}
        figures["sgd"] |= {
            "projected_changed_elements": sum(int((rounded[name] != stored[name]).sum()) for name in before),
            "update_norm_bf16": math.hypot(*(optimizer.length(rounded[n].float() - stored[n].float()) for n in before)),
            "weight_norm_live": math.hypot(*(optimizer.length(stored[name]) for name in before)),
        }
        optimizer.write_like(self.folder(self.head), rounded, draft := self.site / "draft")
        files = folder_hashes(draft)
        if green:
            self._mirror(draft)
        shutil.rmtree(draft)
        if rules.step != "sign":
            after = {name: new[name] for name in before}
            figures["sgd"]["fp32_master"] = {
                "source": "disk" if self.master else "bootstrap-upcast",
                "input_master_digest": optimizer.tensor_digest(before),
                "output_master_digest": optimizer.tensor_digest(after),
                "input_bf16_sha256": optimizer.tensor_digest({name: stored[name] for name in before}),
                "output_bf16_sha256": optimizer.tensor_digest({name: rounded[name] for name in before}),
            }
            if green:
                self.offer_master(epoch, named(files), after)
        return files, figures

    def offer_master(self, epoch: int, checkpoint_id: str, master: dict[str, torch.Tensor]) -> None:
        self.master, link = master, f"/k1/fp32-master/{checkpoint_id}"
        (folder := self.site / link[1:]).mkdir(parents=True, exist_ok=True)
        save_file(master, folder / "master.safetensors")
        files = {name: {"sha256": sha} for name, sha in folder_hashes(folder).items()}
        links = {name: f"{link}/{name}" for name in files}
        listing = {"checkpoint": checkpoint_id, "epoch": epoch, "files": files, "download": {"files": links}}
        write(folder.with_suffix(".json"), listing)

    def _announce(self, epoch: int, rules: Rules, era: str) -> None:
        last_rules = self.last_rules or rules
        announced = manifest.announcement(epoch, self.head, self.steps, rules, last_rules, self.reference, era)
        if self.contract:
            announced = manifest.with_contract(announced, self.contract)
        write(self.site / "mining.json", announced | {"authority": self.signer.public})
        self.last_rules = rules

    def sign_links(self, parent: str, prefix: str = "/checkpoints", query: str = "") -> None:
        """The signed chain from mining.json to the head's files."""
        folder = self.folder(self.head)
        urls = {file.name: f"{prefix}/{self.head}/{file.name}{query}" for file in folder.iterdir()}
        terms = self.contract.opening() if self.contract and named(self.contract.head_files) == self.head else {}
        manifest.write_chain(
            self.site, self.signer, folder, parent, urls, terms, later_shape=self.has_later_authorization
        )
