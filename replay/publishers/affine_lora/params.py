"""A round's params. They are known only by their hash, and an absent key has a default that the hash does not cover."""

from fractions import Fraction
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.document import Document
from replay.errors import InputError
from replay.publishers.affine_lora import ids
from replay.schema import listed_keys
from replay.sources.site import Fetched
from replay.wording import brief, join_truncated

DEFAULTS: dict[str, Any] = {
    "crown_gate": "king",
    "confirm_next_round": False,
    "merge_after_confirm": False,
    "null_prune_from_round": "",
    "train_seed_scope": "batch",
    "fold_every_k": 1,
    "min_kl_seq": 0,
    "min_kl_tok": 0,
    "max_kl_tok": 0,
    "kl_rollouts": 128,
    "recite_max_share": 0,
    "min_step_norm": 0,
    "anchor_n": 0,
    "anchor_min_scored": 100,
    "anchor_z_veto": 1.645,
    "anchor_min_p": 0.8,
    "anchor_min_rollouts": 4,
    "anchor_hi_p": 0.95,
    "anchor_hi_share": 0.25,
    "max_stages": 5,
    "recipe.adam_eps": 1e-8,
    "recipe.minibatches": 1,
    "recipe.sft_weight": 1.0,
}

EARLY_TRAINERS = ("e4ae285f", "64e7bd9c", "50276206", "28f1fb8b", "2f7fd4ec")
"""The start of each `recipe.code_digest` that is inferred to have had no system turn in its prompts."""
READ_TRAINER = "cac896e4"
"""The one whose code our rules describe."""
KNOWN_TRAINERS = (*EARLY_TRAINERS, "22b2d191", "5e3aef58", "ab2922c8", READ_TRAINER)


def hashed_form(params: dict[str, Any]) -> dict[str, Any]:
    """The object that `params_hash` is the digest of. A manifest shows two defaults that it leaves out."""
    plain = ids.without(params, "max_stages") if params.get("max_stages") == DEFAULTS["max_stages"] else dict(params)
    recipe = params.get("recipe")
    if isinstance(recipe, dict) and recipe.get("sft_weight") == DEFAULTS["recipe.sft_weight"]:
        plain["recipe"] = ids.without(recipe, "sft_weight")
    return plain


def params_hash(params: dict[str, Any]) -> str:
    return ids.digest(hashed_form(params))


class Params(Document):
    """Reading a key gives its default if it is absent, and raises MissingFieldError if it has none."""

    @classmethod
    def read(cls, origin: str, params: dict[str, Any]) -> "Params":
        return cls.salvaged("lora-params", Fetched(origin, b"", hashed_form(params)))

    def get(self, path: str, default: Any = None) -> Any:
        return super().get(path, DEFAULTS.get(path, default))

    def decimal(self, path: str) -> Fraction:
        """The number as it was written, and not the nearest double."""
        return Fraction(repr(self[path]))

    @property
    def recipe_id(self) -> str:
        return ids.digest(self.data.get("recipe"))

    @property
    def crown_bar(self) -> float:
        """What a winner's z must exceed."""
        if self["crown_gate"] == "argmax_symmetric" and self.has("z_crown"):
            return self["z_crown"]
        return self["z_bar"]

    @property
    def system_turns(self) -> tuple[bool, ...]:
        """Whether the trainer's prompts have a system turn: each possibility, the likeliest first."""
        code = self.hint("recipe.code_digest", "")
        if code.startswith(READ_TRAINER):
            return (True,)
        return (False, True) if code.startswith(EARLY_TRAINERS) else (True, False)

    @property
    def unknown_rules(self) -> str | None:
        """Why the publisher may judge by a rule that we do not know, if there is a sign of one."""
        unknown = sorted(self.data.keys() - listed_keys("lora-params"))
        if not unknown:
            return None
        return f"the params have keys that this release does not know: {join_truncated(map(brief, unknown), 3)}"

    @property
    def unknown_trainer(self) -> str | None:
        """The same, for admission and training."""
        code = self.hint("recipe.code_digest", "")
        if not code.startswith(KNOWN_TRAINERS):
            return f"the trainer's code_digest, {code[:8] or 'not given'}, is not one that this release knows"
        return None


def read_params_file(path: Path) -> list[Params]:
    """The user's own: a params object, any object with one under `params`, or a list or lines of those."""
    text = jsontext.decode_text(jsontext.read_file(path), str(path))
    try:
        value = jsontext.parse_text(text, str(path))
    except InputError:
        if not all(line.strip().endswith("}") for line in text.split("\n") if line.strip()):
            raise
        value = [row for _, row in jsontext.parse_lines(text.encode("utf-8", "surrogatepass"), str(path))]
    holders = value if isinstance(value, list) else [value]
    objects = [each.get("params", each) for each in holders if isinstance(each, dict)]
    found = [Params.read(str(path), each) for each in objects if isinstance(each, dict) and "recipe" in each]
    if not found:
        raise InputError(f"{path}: no params object with a recipe; give --params a saved mining.json, or its params")
    return found
