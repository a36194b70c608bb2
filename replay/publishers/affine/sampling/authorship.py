"""A turn's batch as text that its head should have sampled. Only a native turn has uniforms."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from replay.audit.authorship import Author, Authorship, Claim, Corpus, Text, stated_sampler
from replay.bf16 import Array
from replay.document import Document
from replay.errors import ReplayError
from replay.findings import Attempt
from replay.hashing import digest, is_sha256
from replay.publishers.affine import real_run
from replay.publishers.affine.sampling import contract
from replay.publishers.affine.sampling.hashes import Stream
from replay.publishers.affine.sampling.terms import SETTINGS, Terms
from replay.publishers.affine.turn.free_file import Encoder
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.native import NativeTask
from replay.publishers.affine.turn.tokenizer import find_tokenizer
from replay.training.rows import TokenRow
from replay.training.sampler import Sampler
from replay.trust import CannotRunError, Check

_PICKED_TASKS = "how many tasks the miner tried for each that qualified, which the contract leaves free"
_BINDING = "behavior_sampling.binding_sha256"

Uniforms = Callable[[], Array]


def authorship_of(inputs: TurnInputs) -> Authorship:
    terms = Terms(inputs)
    is_native = not inputs.turn.is_free_file

    def tokenizer() -> bytes:
        return find_tokenizer(inputs.publisher, inputs.turn, inputs.options.given.get("head"))

    def checks() -> list[Check]:
        return [each(inputs, terms) for each in (contract.groups, contract.receipts, contract.binding) if is_native]

    corpora = Attempt(lambda: [_corpus(inputs, terms, Attempt(partial(_tokenizer_size, tokenizer)))])
    lack = _lack_of_uniforms(inputs, terms) if is_native else None
    has_uniforms = is_native and lack is None
    check_id = "sampling.draws" if has_uniforms else "sampling.likeness"
    claim = Claim(check_id, "the batch", Author.HEAD, "the head", corpora)
    not_checked = [f"each token against its uniform: {lack}"] if lack else [_PICKED_TASKS] if is_native else []
    return Authorship([claim], tokenizer, checks, not_checked)


def _lack_of_uniforms(inputs: TurnInputs, terms: Terms) -> str | None:
    tasks = inputs.tasks.or_none()
    if tasks is None:
        return None
    if _usual_binding(tasks) is None:
        return "these documents name no binding"
    return None if terms.harness_sha256 else "no manifest at hand has a sampling contract"


def _tokenizer_size(tokenizer: Callable[[], bytes]) -> int:
    try:
        return Encoder(tokenizer(), "tokenizer.json").tokenizer.get_vocab_size()
    except ReplayError as error:
        raise CannotRunError(str(error)) from None


def _corpus(inputs: TurnInputs, terms: Terms, tokenizer_size: Attempt[int]) -> Corpus:
    inputs.require_tokens()
    tasks = [] if inputs.turn.is_free_file else inputs.tasks()
    binding, harness = _usual_binding(tasks), terms.harness_sha256 if tasks else None
    texts: list[Text] = []
    for number, group in enumerate(inputs.groups()):
        for place, rollout in enumerate(group.rollouts):
            # A free file's end token is the trainer's, and not the miner's.
            output = rollout.output[:-1] if group.free_file and not rollout.capped else rollout.output
            uniforms = _uniforms(tasks[number], place, binding, harness) if binding and harness else None
            tokens = TokenRow.of(rollout.prompt, output)
            texts.append(Text(len(texts), rollout.origin, tokens, f"group {number}", uniforms))

    def read(rows: Iterable[int]) -> Iterator[Text]:
        return (texts[row] for row in rows)

    stated = [terms.settings(env_id) for env_id in _environments(tasks)]
    vocabulary = terms.announced("group_transport_policy.vocab_size")
    vocabulary = vocabulary or (real_run.TOKENIZER_SIZE if inputs.is_real else tokenizer_size.or_none())
    samplers = {_sampler(settings, vocabulary) for settings, _ in stated}
    if len(samplers) > 1:
        raise CannotRunError("this turn's environments have different samplers, and we follow only one in a turn")
    return Corpus(
        name="the batch",
        noun="rollout",
        sampler=samplers.pop(),
        sampler_origin=stated[0][0].where(),
        size=len(texts),
        read=read,
        uniforms_doubt=terms.uniforms_doubt if tasks else None,
        sampler_doubt=next((doubt for _, doubt in stated if doubt), None),
    )


def _sampler(settings: Document, vocabulary: int | None) -> Sampler:
    temperature, top_k, top_p = map(settings.hint, SETTINGS)
    return stated_sampler(temperature, top_k, top_p, settings.where(), vocabulary)


def _usual_binding(tasks: list[NativeTask]) -> str | None:
    """A miner has one binding, so a rollout cannot escape its uniforms by naming none."""
    named = Counter(reply[_BINDING] for task in tasks for reply in task.replies if is_sha256(reply.hint(_BINDING)))
    return named.most_common(1)[0][0] if named else None


def _environments(tasks: list[NativeTask]) -> list[str | None]:
    return [*dict.fromkeys(task.document["batch.env_id"] for task in tasks)] or [None]


def _uniforms(task: NativeTask, place: int, usual_binding: str, harness_sha256: str) -> Uniforms:
    batch, reply = task.document.part("batch"), task.replies[place]
    stream = Stream(
        binding_sha256=reply[_BINDING] if is_sha256(reply.hint(_BINDING)) else usual_binding,
        environment=batch["env_id"],
        environment_version=batch["environment_version"],
        task_hash=batch["task_hash"],
        index=batch["index"],
        attempt=task.rollouts[place]["seed"],
        prompt_sha256=digest(reply["prompt"]),
        harness_sha256=harness_sha256,
    )
    return partial(stream.uniforms, len(reply["output"]))
