import pytest

from replay.wording import count


@pytest.mark.parametrize(
    ("number", "noun", "text"),
    [
        (1, "epoch", "1 epoch"),
        (6, "epoch", "6 epochs"),
        (2, "micro-batch", "2 micro-batches"),
        (1200, "row", "1,200 rows"),
    ],
)
def test_a_count_has_its_nouns_plural(number, noun, text):
    assert count(number, noun) == text
