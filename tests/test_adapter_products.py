"""Adapters compared by rank-sized products, and the rules on them, at shapes that no small trainer gives."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.audit.adapter.agreement import compare
from replay.audit.adapter.dropped import Search
from replay.audit.adapter.products import Comparison, Pair
from replay.findings import Findings
from replay.trust import conclude
from tests.round_batches import standing

NAMES = [f"model.layers.{layer}.mlp.{module}.weight" for layer in range(16) for module in ("up_proj", "down_proj")]


def adapter(seed):
    """Every adapter has the same A, as those of one seed nearly do."""
    start, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    return {name: Pair(start.standard_normal((16, 64)), rng.standard_normal((64, 16))) for name in NAMES}


OURS = adapter(0)


def noisy(seed, amount, names=NAMES, base=OURS, rows=slice(None)):
    """Some rows of some modules turned by an angle with this sine. Their size stays."""
    turned, other = dict(base), adapter(seed)
    for name in names:
        b = base[name].b_OR.copy()
        b[rows] = (1 - amount**2) ** 0.5 * b[rows] + amount * other[name].b_OR[rows]
        turned[name] = Pair(base[name].a_RI, b)
    return turned


def judged(published, noise):
    rounded = noise if isinstance(noise, dict) else noisy(1, noise)
    first = SimpleNamespace(precision="fp32", adapter=lambda: OURS, swing=lambda: 0)
    second = SimpleNamespace(precision="bf16", adapter=lambda: rounded, swing=lambda: 0)
    run = SimpleNamespace(first=first, second=lambda: second, replays=[first, second], search=lambda *_: Search())
    found = Findings()
    compare(found, run, published)
    return conclude("replay.training", found.all, "")


@settings(max_examples=20)
@given(seed=st.integers(0, 2**32), rank=st.integers(1, 9), outputs=st.integers(1, 12))
def test_every_figure_is_that_of_the_whole_products(seed, rank, outputs):
    rng = np.random.default_rng(seed)
    pairs = [Pair(rng.standard_normal((rank, 7)), rng.standard_normal((outputs, rank))) for _ in range(2)]
    theirs, ours = (pair.b_OR @ pair.a_RI for pair in pairs)
    gap = Comparison.of({"": pairs[0]}, {"": pairs[1]}).whole
    norm = np.linalg.norm
    assert gap.cosine == pytest.approx((theirs * ours).sum() / norm(theirs) / norm(ours))
    assert (gap.distance, gap.size) == pytest.approx((norm(theirs - ours) / norm(ours), norm(theirs) / norm(ours)))
    assert gap.row_errors_O == pytest.approx(norm(theirs - ours, axis=1) * outputs**0.5 / norm(ours))


HONEST = noisy(2, 0.05)
ZERO = {name: Pair(pair.a_RI, 0 * pair.b_OR) for name, pair in OURS.items()}
FLIPPED_SIGNS = noisy(4, 1, NAMES[:1], noisy(1, 0.1), slice(4))
CASES = {
    "honest": (HONEST, 0.05, "pass", ""),
    "too sensitive": (noisy(2, 0.4), 0.4, "doubt", "too sensitive"),
    "larger": ({name: Pair(each.a_RI, 1.2 * each.b_OR) for name, each in HONEST.items()}, 0.15, "doubt", "the size"),
    "one noisy module": (noisy(3, 0.4, NAMES[:1], HONEST), 0.05, "doubt", "times its noise"),
    "early layers lost to noise": (noisy(3, 1, NAMES[:8], HONEST), 0.15, "doubt", "layers.0"),
    "all but the last layer lost": (noisy(3, 1, NAMES[:-2], HONEST), 0.05, "doubt", "a noisier trainer"),
    "unrelated, and our own runs too": (adapter(3), 0.6, "doubt", "too sensitive"),
    "unrelated": (adapter(3), 0.05, "fail", "not trained on this batch"),
    "nothing at all": (ZERO, 0.05, "fail", "not trained on this batch"),
    "one tensor": (noisy(3, 1, NAMES[:1], HONEST), 0.05, "fail", NAMES[0]),
    "one row": (noisy(3, 1, NAMES[5:6], HONEST, slice(7, 8)), 0.05, "fail", "1 output row (7)"),
    "one row, amid much else": (noisy(3, 1, NAMES[5:6], noisy(2, 0.1), slice(7, 8)), 0.02, "doubt", NAMES[5]),
    "rows of an fp32 trainer": (noisy(3, 1, NAMES[5:6], OURS, slice(4)), FLIPPED_SIGNS, "doubt", "all else is exact"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_rules(case):
    published, noise, expected, words = CASES[case]
    check = judged(published, noise)
    assert (standing(check), words in check.detail) == (expected, True), check
