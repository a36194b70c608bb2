"""A candidate's files besides its weights. Training leaves them alone, but saving a stock model does not."""

from replay.checkpoints.checkpoint import INDEX_FILE, SHARD_SUFFIX, Checkpoint
from replay.errors import InputError
from replay.findings import Findings, contrast
from replay.models.config import read_architecture
from replay.trust import Basis, nothing_to_check
from replay.wording import count

CONFIG = "config.json"
_SLOW_TOKENIZER_FILES = {"vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json", "special_tokens_map.json"}
"""tokenizer.json holds all that these do, and transformers does not save them beside it."""
_SETS_BEHAVIOUR = {CONFIG, "generation_config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"}
_PAPERS = ("readme", "license", "notice", ".gitattributes")


def compare_side_files(found: Findings, head: Checkpoint, candidate: Checkpoint) -> str:
    """Note each file that was dropped, added or changed. Returns the detail of a check that passes."""
    names = sorted(name for name in head.files.keys() | candidate.files.keys() if not name.endswith(SHARD_SUFFIX))
    for name in names:
        old = head.files.get(name)
        new = candidate.files.get(name)
        if old != new:
            basis, why = _judge_difference(name, head, candidate)
            difference = contrast(f"the candidate's {name}: SHA-256", old or "no such file", new or "none")
            found.note(basis, f"{difference}; {why}" if why else difference)
    if not names:
        raise nothing_to_check("the checkpoints have no file besides their weights")
    return f"{count(len(names), 'file')} besides the weights are the head's"


def _judge_difference(name: str, head: Checkpoint, candidate: Checkpoint) -> tuple[Basis, str]:
    """What a differing file rests on, and the honest cause that it may have."""
    if name.lower().startswith(_PAPERS):
        return Basis.ODDITY, "no model reads it"
    if name == INDEX_FILE and (name not in candidate.files or _index_is_true(candidate)):
        return Basis.ODDITY, "the tensors are sharded anew"
    if name not in candidate.files:
        basis = Basis.UNEXPLAINED if name in _SETS_BEHAVIOUR else Basis.ODDITY
        return basis, "saving a model again leaves out some of its files"
    if name not in head.files and name in (*_SLOW_TOKENIZER_FILES, "training_args.bin"):
        return Basis.UNEXPLAINED, "some ways of saving a model add it"
    if name in head.files and name.endswith(".json") and _settings(head, name) == _settings(candidate, name):
        return Basis.ODDITY, "it was saved again, with the same settings"
    if name in _SETS_BEHAVIOUR and _was_saved_anew(head, candidate) and _is_same_model(head, candidate):
        return Basis.UNEXPLAINED, "saving a stock model rewrites it"
    return Basis.RECORD, ""


def _index_is_true(checkpoint: Checkpoint) -> bool:
    shards = {name: tensor.path.name for name, tensor in checkpoint.tensors.items()}
    return checkpoint.json(INDEX_FILE).get("weight_map") == shards


def _settings(checkpoint: Checkpoint, name: str) -> object:
    try:
        return checkpoint.json(name) | {"transformers_version": None}
    except InputError:
        return checkpoint.files[name]


def _was_saved_anew(head: Checkpoint, candidate: Checkpoint) -> bool:
    """Whether the head was written by other software than the candidate, as the run's first one is."""
    if _SLOW_TOKENIZER_FILES & (head.files.keys() - candidate.files.keys()):
        return True
    try:
        return head.json(CONFIG).get("transformers_version") != candidate.json(CONFIG).get("transformers_version")
    except InputError:
        return False


def _is_same_model(head: Checkpoint, candidate: Checkpoint) -> bool:
    """Of a model that we do not implement, we cannot say that it is not."""
    try:
        before = read_architecture(head.json(CONFIG), CONFIG)
    except InputError:
        return True
    try:
        return read_architecture(candidate.json(CONFIG), CONFIG) == before
    except InputError:
        return False
