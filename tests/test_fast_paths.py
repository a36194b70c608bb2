"""The survey, the step and the comparison, each against a slow and plain reference."""

import math
from dataclasses import replace

import numpy as np
import pytest

from replay import bf16
from replay.audit.outcome import scan
from replay.audit.outcome.comparison import LARGE_GRADIENT, OurUpdate
from replay.audit.outcome.probes import ProbeDraw
from replay.checkpoints import changes
from replay.checkpoints.changes import ChangedBits
from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.tally import Tally
from replay.checkpoints.tensors import CHUNK, WEIGHT_TYPES, encode, read_tensors, spans
from replay.checkpoints.writing import shard_header
from replay.engine.step import Step
from replay.errors import InputError
from replay.hashing import file_sha256
from replay.progress import Progress
from replay.training.clipping import clip_factor, total_norm
from replay.training.optimizers.adamw import AdamW
from replay.training.optimizers.direction_step import DirectionStep
from replay.training.optimizers.sign_step import SignStep

SIGN = SignStep(lr=1e-5, eps=1e-8, weight_decay=0.01, tensor_cap=1e-4, norm_cap=1.0, max_gradient_norm=1.0)


def stored(path, arrays, dtype="BF16"):
    bits = [encode(values, dtype) for values in arrays.values()]
    header = shard_header({name: (len(values), 1) for name, values in arrays.items()}, dtype, bits[0].itemsize)
    path.write_bytes(header + b"".join(each.tobytes() for each in bits))
    return read_tensors(path, "")


def normal(size, scale=0.02, seed=0):
    return np.random.default_rng(seed).standard_normal(size, np.float32) * np.float32(scale)


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
@pytest.mark.parametrize("share", [0, 0.01, 1])
@pytest.mark.parametrize(("start", "stop"), [(0, 1), (3, 10), (0, 2**15), (5, 50_000)])
def test_changed_bits_are_those_of_a_plain_comparison(tmp_path, monkeypatch, dtype, share, start, stop):
    monkeypatch.setattr(changes, "PIECE_BYTES", 2**15)
    values = normal(50_001)
    is_changed = np.random.default_rng(1).random(len(values)) < share
    old = stored(tmp_path / "old", {"w": values}, dtype)["w"]
    new = stored(tmp_path / "new", {"w": np.where(is_changed, -values, values)}, dtype)["w"]
    found = ChangedBits.between(old, new, start, stop)
    at = np.flatnonzero(is_changed[start:stop])
    np.testing.assert_array_equal(found.at, at)
    np.testing.assert_array_equal(found.old_bits, old.bits(start, stop)[at])
    np.testing.assert_array_equal(found.new_bits, new.bits(start, stop)[at])
    assert found.old_size == pytest.approx(bf16.sum_of_squares(old.values(start, stop)), rel=2e-6)


def test_a_file_that_shrinks_is_named(tmp_path):
    tensor = stored(tmp_path / "old", {"w": normal(1000)})["w"]
    tensor.path.write_bytes(tensor.path.read_bytes()[:-2])
    with pytest.raises(InputError, match="w is cut short"):
        ChangedBits.between(tensor, tensor, 0, 1000)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_survey_counts_and_draws_as_a_plain_one(tmp_path, monkeypatch, threads):
    monkeypatch.setattr(scan, "SCAN_CHUNK", 1000)
    head = stored(tmp_path / "head", {"w": normal(20_500)})
    old = head["w"].values()
    values = old - np.float32(SIGN.lr / 2) * np.sign(normal(len(old), seed=1))
    values[[1500, 2500]] = 1, np.inf
    candidate = stored(tmp_path / "candidate", {"w": values})
    new = candidate["w"].values()
    draw = ProbeDraw(50)
    change = scan.WeightScan(head, candidate, head, SIGN, None, draw, seed=7).run(threads, Progress())["w"]

    at = np.flatnonzero((new != old) & np.isfinite(new))
    fall = old[at].astype(np.float64) - new[at]
    assert (change.changed, change.outside) == (len(at) + 1, 2)
    assert change.example.startswith("w[1500, 0] expected")
    assert change.update_size == pytest.approx(bf16.sum_of_squares(fall))
    lots = [np.random.default_rng([7, number]).random(size) for number, size in enumerate(np.bincount(at // 1000))]
    winners = np.sort(np.argsort(np.concatenate(lots))[:50])
    np.testing.assert_array_equal(draw.drawn()["w"], (at[winners], fall[winners]))


@pytest.mark.parametrize("move", [3e-7, 1e-3])
@pytest.mark.parametrize("has_faults", [False, True])
def test_joining_chunks_changes_no_finding(tmp_path, monkeypatch, move, has_faults):
    monkeypatch.setattr(scan, "SCAN_CHUNK", 1000)
    head = stored(tmp_path / "head", {"w": normal(20_501)})
    values = head["w"].values() + np.float32(move)
    if has_faults:
        values[[1500, 2500]] = 1, np.inf
    candidate = stored(tmp_path / "candidate", {"w": values})
    survey = scan.WeightScan(head, candidate, head, replace(SIGN, lr=2 * move), None)
    joined = survey.run(1, Progress())["w"]
    assert survey.run(3, Progress())["w"] == joined
    assert joined.changed
    assert joined.outside == 2 * has_faults
    monkeypatch.setattr(scan, "CHUNKS_AT_ONCE", 1)
    apart = survey.run(1, Progress())["w"]
    assert (apart.changed, apart.outside, apart.example) == (joined.changed, joined.outside, joined.example)
    for size in ("head_size", "start_size", "update_size", "least_size"):
        assert getattr(apart, size) == pytest.approx(getattr(joined, size), rel=1e-6, abs=0)


def plain_norm(values):
    return math.sqrt(sum(float((values[slice(*span)].astype(np.float64) ** 2).sum()) for span in spans(len(values))))


class Gradient:
    """Of two tensors, one of which has several chunks. It counts the values that are read."""

    def __init__(self, norm):
        values = {"a": normal(2 * CHUNK + 5, seed=2), "b": normal(77, seed=3)}
        scale = np.float32(norm / math.hypot(*map(plain_norm, values.values())))
        self.values = {name: each * scale for name, each in values.items()}
        self.reads = []

    def __call__(self, name, start, stop):
        self.reads.append(stop - start)
        return self.values[name][start:stop].copy()


@pytest.fixture
def weights(tmp_path):
    return stored(tmp_path / "model.safetensors", {"a": normal(2 * CHUNK + 5), "b": normal(77)})


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("optimizer", [SIGN, DirectionStep(**vars(SIGN))])
@pytest.mark.parametrize(("norm", "passes"), [(0, 1), (0.5, 1), (1 - 5e-7, 2), (1.2, 2), (100, 2)])
def test_a_step_is_sized_as_in_separate_passes(weights, threads, optimizer, norm, passes):
    gradient = Gradient(norm)
    step = Step(weights, gradient, optimizer, threads=threads)
    assert sum(gradient.reads) == passes * step.size

    norms = {name: plain_norm(g) for name, g in gradient.values.items()}
    clip = clip_factor(total_norm(norms.values()), optimizer.max_gradient_norm)

    def measure(arrays):
        return {
            name: [plain_norm(each) for each in arrays(name, weights[name].values(), g * clip)]
            for name, g in gradient.values.items()
        }

    assert (step.gradient_norms, step.clip) == (norms, clip)
    assert step.rule == optimizer.rule({name: tensor.shape for name, tensor in weights.items()}, measure, 0)


def test_an_optimizer_that_measures_nothing_still_gets_its_clip(weights):
    gradient = Gradient(4)
    step = Step(weights, gradient, AdamW(1e-3, max_gradient_norm=1))
    assert step.clip == pytest.approx(0.25)
    assert sum(gradient.reads) == step.size


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("limit", [1, math.inf])
def test_a_gradient_that_is_not_finite_is_refused_before_it_is_sized(weights, value, limit):
    gradient = Gradient(0.5)
    gradient.values["a"][CHUNK] = value
    with pytest.raises(InputError, match="not finite"):
        Step(weights, gradient, replace(SIGN, max_gradient_norm=limit))


def plain_tally(base, first, second, is_large):
    one, other = (np.nan_to_num(each.astype(np.float64) - base, posinf=0, neginf=0) for each in (first, second))
    products = one * other
    return Tally(
        moved=np.sum((first != base) | (second != base)),
        differing=np.sum(first != second),
        moved_first=np.sum(one != 0),
        moved_second=np.sum(other != 0),
        product=products.sum(),
        first_size=np.sum(one**2),
        second_size=np.sum(other**2),
        both=np.sum(products != 0),
        opposed=np.sum(products < 0),
        large_gradient=np.sum(products[is_large] != 0),
        large_gradient_opposed=np.sum(products[is_large] < 0),
    )


def test_the_comparison_tallies_as_a_plain_one(tmp_path, weights):
    gradient = Gradient(0.5)
    step = Step(weights, gradient, SIGN)
    theirs = {name: each.values() + normal(each.size, 1e-5, seed=4) for name, each in weights.items()}
    theirs["a"][:3] = np.nan, np.inf, -0.0
    candidate = stored(tmp_path / "candidate", theirs)
    master = stored(tmp_path / "master", theirs, "F32")
    head = Checkpoint(tmp_path, {"model.safetensors": file_sha256(tmp_path / "model.safetensors")})
    comparison = OurUpdate(head, step, 2, Progress()).against_published(candidate, master, None)

    for name, g in gradient.values.items():
        w = weights[name].values()
        heading = (g / (np.abs(g) + np.float32(SIGN.eps)) + np.float32(SIGN.weight_decay) * w) * np.float32(SIGN.lr)
        new = w - np.float32(step.rule.factors[name]) * heading
        is_large = np.abs(g) >= LARGE_GRADIENT * step.preclip_norm / math.sqrt(step.size)
        expected = plain_tally(w, bf16.widen(bf16.narrow(new)), candidate[name].values(), is_large)
        assert vars(comparison.weights[name]) == pytest.approx(vars(expected), rel=1e-12, abs=0)
        expected = plain_tally(w, new, theirs[name], np.zeros_like(is_large))
        assert vars(comparison.master[name]) == pytest.approx(vars(expected), rel=1e-12, abs=0)
