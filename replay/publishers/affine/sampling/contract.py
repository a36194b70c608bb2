"""A native turn's documents against the contract, as far as no model is needed.

The publisher never claimed to enforce it, and no text binds a miner to it, so these checks only warn.
"""

import base64
import math
from collections import Counter
from contextlib import suppress

from replay.document import Document
from replay.findings import Findings, check
from replay.hashing import digest
from replay.publishers.affine.sampling.hashes import CONTRACT_VERSION, Binding
from replay.publishers.affine.sampling.terms import Terms
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.native import NativeTask
from replay.publishers.affine.turn.record import Turn
from replay.trust import Basis, nothing_to_check
from replay.wording import brief, count

_FAILURES = {"-unresolved-failure-v2": ("wrong", "unresolved"), "-masked-v1": ("wrong",)}
"""By the ending of an `outcome_policy`, the outcomes that count as a failure."""
PROOF_TOKENS = 16
PROOF_BYTES = 258
PROOF_MODULI = range(32769, 65498)
"""A TOPLOC proof covers so many output tokens, or the prompt. It is a 16-bit modulus and 128 coefficients."""


def _differ(found: Findings, document: Document, path: str, expected: object) -> None:
    """No schema has seen these fields, so they may hold anything."""
    if document.hint(path) != expected:
        found.note(
            Basis.ODDITY,
            f"{document.where(path)} expected {brief(expected)}, found {brief(document.hint(path, 'nothing'))}",
        )


def _note_first(found: Findings, differences: Findings) -> None:
    """A client that gets a field wrong gets it wrong in every rollout."""
    if texts := [*dict.fromkeys(differences.texts(Basis.ODDITY))]:
        found.note(Basis.ODDITY, texts[0] + (f", the first of {len(texts):,} faults" if len(texts) > 1 else ""))


@check("sampling.groups", advice=True)
def groups(found: Findings, inputs: TurnInputs, terms: Terms) -> str:
    """Each group is whole and in order, has a success and a failure, and is the only one of its task."""
    tasks, contract = inputs.tasks(), terms.group_contract
    if contract is None or contract.hint("group_size") is None:
        raise nothing_to_check("no manifest at hand has this turn's group contract")
    for task in tasks:
        nonces = [rollout["seed"] for rollout in task.rollouts]
        expected = list(range(min(contract["group_size"], len(nonces) + 1)))
        found.equal(f"{task.document.where('batch.rollouts')} (nonces)", expected, nonces, basis=Basis.ODDITY)
        _check_quotas(found, inputs.turn, task, contract)
        _check_endings(found, task, terms)
    repeats = Counter((task.document["batch.env_id"], task.document["batch.index"]) for task in tasks)
    found.note(Basis.ODDITY, *(f"task {index} has {n} groups" for (_, index), n in repeats.items() if n > 1))
    most = terms.announced("max_batches")
    if most is not None and len(tasks) > most:
        found.note(Basis.ODDITY, f"the turn has {len(tasks)} groups, and max_batches is {most}")
    return f"{count(len(tasks), 'group')} of {contract['group_size']} keep to the group contract"


def _check_quotas(found: Findings, turn: Turn, task: NativeTask, contract: Document) -> None:
    outcomes = Counter(row.outcome for row in task.group(turn).rows)
    policy = contract.hint("outcome_policy", "")
    # Under a policy that we do not know, all that any known one counts is counted.
    failing = next((each for ending, each in _FAILURES.items() if policy.endswith(ending)), ("wrong", "unresolved"))
    counted = {"min_success": outcomes["correct"], "min_completed_failure": sum(outcomes[each] for each in failing)}
    for key, number in counted.items():
        if number < contract.hint(key, 0):
            found.note(Basis.ODDITY, f"{task.document.name}: the contract's {key} is {contract[key]}, found {number}")


def _check_endings(found: Findings, task: NativeTask, terms: Terms) -> None:
    """A rollout stops at its first end token, or else at the cap."""
    harness = terms.harness_of(task.document["batch.env_id"])
    cap = harness.hint("max_output_tokens") if harness else None
    ends = set(terms.announced("group_transport_policy.eos_token_ids") or ())
    for reply in task.replies:
        output, is_capped = reply["output"], reply["stop_reason"] == "budget"
        if ends:
            first = next((place for place, token in enumerate(output) if token in ends), None)
            last = None if is_capped else len(output) - 1
            found.equal(f"{reply.where('output')} (the first end token)", last, first, basis=Basis.ODDITY)
        if cap is not None and (len(output) > cap or (is_capped and len(output) < cap)):
            found.note(Basis.ODDITY, f"{reply.where('output')} has {len(output):,} tokens, and the cap is {cap:,}")


@check("sampling.receipts", advice=True)
def receipts(found: Findings, inputs: TurnInputs, terms: Terms) -> str:
    """Each rollout's receipt names its own nonce and tokens, and all name one binding."""
    tasks = inputs.tasks()
    replies = [reply for task in tasks for reply in task.replies]
    version = terms.announced("sampling_contract.version")
    if version is None and not any(reply.has("behavior_sampling") for reply in replies):
        raise nothing_to_check("these documents carry no sampling receipts")
    context = tasks[0].document.hint("batch.sampling_context_sha256")
    binding = replies[0].hint("behavior_sampling.binding_sha256")
    differences = Findings()
    for task in tasks:
        differences.note(Basis.ODDITY, *task.document.lacking("batch.sampling_context_sha256"))
        _differ(differences, task.document, "batch.sampling_context_sha256", context)
        for rollout, reply in zip(task.rollouts, task.replies, strict=True):
            _differ(differences, rollout, "sampling.attempt", rollout["seed"])
            _differ(differences, rollout, "sampling.binding_sha256", context)
            if version is not None:
                _differ(differences, rollout, "sampling.version", version)
            differences.note(Basis.ODDITY, *reply.lacking("behavior_sampling.binding_sha256"))
            _check_behaviour(differences, reply, rollout["seed"], binding)
    _note_first(found, differences)
    return f"the receipts of {count(len(replies), 'rollout')} are in order, which says nothing of how they were sampled"


def _check_behaviour(found: Findings, reply: Document, nonce: int, binding: object) -> None:
    stated, tokens = reply.part("behavior_sampling"), len(reply["output"])
    expected = {
        "attempt": nonce,
        "turn": 0,
        "binding_sha256": binding,
        "prompt_sha256": digest(reply["prompt"]),
        "output_sha256": digest(reply["output"]),
        "stop_reason": reply["stop_reason"],
    }
    for key, value in expected.items():
        _differ(found, stated, key, value)
    logprobs = stated.hint("behavior_selected_logprobs")
    if not (isinstance(logprobs, list) and len(logprobs) == tokens and all(map(_is_logprob, logprobs))):
        found.note(Basis.ODDITY, f"{stated.where('behavior_selected_logprobs')} is not a log-prob for each token")
    proofs, blocks = reply.hint("proofs"), 1 + math.ceil(tokens / PROOF_TOKENS)
    if not (isinstance(proofs, list) and len(proofs) == blocks and all(map(_is_proof, proofs))):
        found.note(Basis.ODDITY, f"{reply.where('proofs')} is not a list of {blocks} TOPLOC proofs")


def _is_logprob(value: object) -> bool:
    return isinstance(value, int | float) and -math.inf < value <= 0


def _is_proof(value: object) -> bool:
    with suppress(TypeError, ValueError):
        raw = base64.b64decode(value, validate=True) if isinstance(value, str) else b""
        return len(raw) == PROOF_BYTES and int.from_bytes(raw[:2], "big") in PROOF_MODULI
    return False


@check("sampling.binding", advice=True)
def binding(found: Findings, inputs: TurnInputs, terms: Terms) -> str:
    """The binding follows from the epoch's opening and the miner's key, so the miner did not pick it."""
    tasks, opening = inputs.tasks(), terms.opening()
    bindings: dict[str, Binding] = {}
    differences = Findings()
    for task in tasks:
        document = task.document
        miner = task.selected.hint("miner") or document["miner"]
        if miner not in bindings:
            bindings[miner] = Binding.of(opening.payload, miner)
        ours = bindings[miner]
        _differ(differences, document, "batch.sampling_context_sha256", ours.context_sha256)
        for reply in task.replies:
            _differ(differences, reply, "behavior_sampling.binding_sha256", ours.draws_sha256)
        _differ(differences, document, "scope_sha256", ours.scope_sha256)
        _differ(differences, document, "group_id", ours.group_id(document["batch.env_id"], document["batch.index"]))
    if differences.all and terms.has_other_opening:
        raise nothing_to_check(f"the opening at hand is not the one that turn {inputs.epoch} was dispatched under")
    if differences.all and opening.payload.hint("sampling_contract.version") != CONTRACT_VERSION:
        raise nothing_to_check("the binding is not what ours would be, under a contract version that we do not know")
    _note_first(found, differences)
    source = "the epoch's signed opening" if opening.is_signed else "the export's unsigned extract of the opening"
    return f"the binding follows from the miner's key and the public randomness in {source}"
