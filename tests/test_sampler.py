"""Where a token stands in a sampler's distribution: against a plain sampler, the engine's logits and the vectors."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.audit.authorship import Text
from replay.audit.sampling import passages
from replay.audit.sampling.figures import Figures
from replay.checkpoints.folders import open_folder
from replay.document import Document
from replay.engine.engine import Engine
from replay.engine.settings import Settings, Tiling
from replay.hashing import digest
from replay.models.model import Model
from replay.progress import Progress
from replay.publishers.affine import real_run
from replay.publishers.affine.sampling.hashes import Binding, Stream
from replay.publishers.affine.sampling.openings import Opening
from replay.store.store import Store
from replay.training.rows import Readout, TokenRow
from replay.training.sampler import Places, Sampler
from simulator import miner
from simulator.models import load_with_transformers, make_checkpoint
from tests.helpers import SHARED, load, needs_shared

USUAL = Sampler(1.0, 20, 0.95)


def places_of(sampler, logits, tokens):
    """Of several tokens at one position."""
    logits_KN = np.tile(np.array(logits, np.float32), (len(tokens), 1))
    ids_KN = np.tile(np.arange(len(logits)), (len(tokens), 1))
    return sampler.places(logits_KN[:, ::-1], ids_KN[:, ::-1], np.array(tokens), logits_KN[0, tokens])


def terms_of(sampler, vocabulary):
    return SimpleNamespace(**vars(sampler) | {"vocabulary": vocabulary})


@settings(max_examples=60)
@given(
    logits=st.lists(st.integers(-12, 12).map(lambda quarter: quarter / 4), min_size=8, max_size=30),
    sampler=st.builds(
        Sampler, st.sampled_from([0.5, 1.0, 1.5]), st.integers(1, 8), st.sampled_from([0.31, 0.953, 1.0])
    ),
    uniform=st.integers(0, 1008).map(lambda number: (number + 0.37) / 1009),
)
def test_a_uniform_hits_the_one_token_that_a_plain_sampler_draws(logits, sampler, uniform):
    kept = miner.support(torch.tensor(logits), terms_of(sampler, len(logits)))
    places = places_of(sampler, logits, list(range(len(logits))))
    assert np.flatnonzero(places.hits(np.array(uniform))).tolist() == [miner.draw(kept, uniform)]
    assert places.q_K @ places.ranks() == pytest.approx(0.5)
    assert not places.depth_K[places.q_K > 0].any()


@pytest.mark.parametrize("vocabulary", [None, 261, 64, 70])
def test_the_engine_places_tokens_as_transformers_logits_do(tmp_path, vocabulary):
    folder = make_checkpoint(tmp_path / "model", "llama", initializer_range=0.1)
    row = TokenRow(np.random.default_rng(0).integers(0, 272, 90), 5)
    sampler = replace(USUAL, temperature=0.8, vocabulary=vocabulary)
    engine = Engine(
        Settings("fp64", forced_tiling=Tiling(32, 64, delta_chunk=16, attention_block=16)), Store(), Progress()
    )
    (scores,) = engine.score(Model.of(open_folder(folder, Progress())), [row], Readout(3, sampler=sampler), "")
    places = Places(scores.places_K4)
    with torch.no_grad():
        logits = load_with_transformers(folder, torch.float64)[0](torch.tensor(row.tokens)[None]).logits[0, 4:-1]
    for position, token in enumerate(row.targets):
        kept = dict(miner.support(logits[position], terms_of(sampler, vocabulary)))
        depth = max(0, float(logits[position, list(kept)].min() - logits[position, token]) / 0.8)
        expected = kept.get(token, 0), sum(chance for other, chance in kept.items() if other < token), depth
        assert (places.q_K[position], places.start_K[position], places.depth_K[position]) == pytest.approx(
            expected, abs=1e-4
        )
    assert (scores.top_ids_KN == logits.topk(3).indices.numpy()).all()


def figures_of(q_K, missed):
    """Each token's interval starts at 0, and a missed one's uniform lies far beyond it."""
    q_K = np.array(q_K)
    uniforms_K = np.where(np.arange(len(q_K)) < missed, 0.99, 0.0)
    text = Text(0, "", TokenRow(np.zeros(len(q_K) + 1, np.int64), 1), uniforms=lambda: uniforms_K)
    return Figures.of(text, Places(np.stack([q_K, *[0 * q_K] * 3], axis=1)))


@pytest.mark.parametrize(
    ("q_K", "missed", "word"),
    [
        ([0.5] * 100, 12, "followed"),
        ([0.5] * 100, 13, "not followed"),
        ([0.5] * 39, 0, "unclear"),
        ([0.5] * 8, 4, "unclear"),
        ([1.0] * 500, 0, "unclear"),
        ([0.5] * 40 + [1.0] * 4000, 20, "not followed"),
    ],
)
def test_the_word_follows_from_the_score_the_room_and_the_strays(q_K, missed, word):
    assert figures_of(q_K, missed).following == word


def test_a_passage_keeps_the_context_of_its_marks_and_counts_the_rest():
    def ids(tokens):
        return ",".join(map(str, tokens))

    parts = list(passages.parts_of(np.arange(200), np.array([100]), ids))
    assert parts == [
        {"skipped": 76},
        {"text": ids(range(76, 100))},
        {"text": "100", "position": 100},
        {"text": ids(range(101, 125))},
        {"skipped": 75},
    ]
    crowded = list(passages.parts_of(np.arange(5000), np.arange(5000), ids))
    assert (len(crowded), crowded[-1]) == (601, {"skipped": 4400})
    assert passages.decoder(lambda: b"no tokenizer")([3, 4]) == "[3][4]"


@pytest.fixture
def vectors():
    return load(SHARED / "spec/vectors-sampling.json")


@needs_shared
def test_the_vectors_of_the_binding(vectors):
    stated = vectors["binding"]
    whole = Document("opening", stated["opening_payload"])
    for payload in (whole, Document("extract", Opening(whole, "", True).extract()["payload"])):
        ours = Binding.of(payload, stated["miner"])
        assert (ours.context_sha256, ours.draws_sha256) == (stated["context_sha256"],) * 2
        assert (ours.scope_sha256, ours.group_id("affine_math", 17)) == (
            stated["scope_sha256"],
            stated["group_id_of_task_17"],
        )
    lasting = Binding.of(Document("opening", whole.data | {"batch_lifetime_policy": {}}), stated["miner"])
    assert stated["with_batch_lifetime_policy"] == {
        "context_sha256": lasting.context_sha256,
        "draw_binding_sha256": lasting.draws_sha256,
    }


@needs_shared
def test_the_vectors_of_the_uniforms(vectors):
    for stated in vectors["streams"]:
        fields = {key: value for key, value in stated["hashed"].items() if key not in ("domain", "turn")}
        stream = Stream(**fields | {"prompt_sha256": digest(stated["prompt"])})
        uniforms = stream.uniforms(8192)
        assert (stream.key, {place: uniforms[int(place)] for place in stated["u"]}) == (stated["key"], stated["u"])


@needs_shared
def test_the_vectors_of_the_draw(vectors):
    for stated in vectors["distributions"]:
        places = places_of(USUAL, stated["logits"], list(range(len(stated["logits"]))))
        assert np.flatnonzero(places.q_K).tolist() == stated["kept"]
        assert places.q_K[stated["kept"]] == pytest.approx(stated["q"], abs=1e-6)
        assert [places.hits(np.array(uniform)).argmax() for uniform in stated["u"]] == stated["token"]
    rows = vectors["token_figures"]["rows"]
    places = places_of(USUAL, vectors["token_figures"]["logits"], [row["token"] for row in rows])
    misses = places.misses(np.array([row["u"] for row in rows]))
    for key, ours in {"q": places.q_K, "miss": misses, "depth": places.depth_K, "v": places.ranks()}.items():
        assert ours == pytest.approx([row[key] for row in rows], abs=1e-6)


@needs_shared
def test_our_table_holds_what_the_real_manifest_announces(vectors):
    manifest = load(SHARED / "real/mining-e214.json")
    ours = real_run.SAMPLING_TERMS
    assert ours["sampling_contract"]["calibration"]["harness_sha256"] == digest(vectors["real"]["harness"])
    assert ours["sampling_contract"]["calibration"].items() <= manifest["sampling_contract"]["calibration"].items()
    assert ours["group_contract"] == manifest["group_contract"]
    assert ours["training"]["sampling"].items() <= manifest["training"]["sampling"].items()
