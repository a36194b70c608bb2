import pytest

from replay.sources import links
from replay.wording import count, redact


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


def test_a_query_and_a_password_are_dropped():
    assert redact("see https://me:p:w@host:8/a?Signature=x&b=1 now, why?") == "see https://host:8/a now, why?"


@pytest.mark.parametrize("piece", [":", "a:", "://", "://:", "?", "?a"])
def test_a_long_link_is_redacted_in_one_pass(piece):
    """Quadratic work on this many characters would take hours."""
    link = "/x://" + piece * 10**6
    assert redact(link) == link


def test_a_link_is_named_once_however_many_parts_it_has(monkeypatch):
    named = []
    monkeypatch.setattr(links, "public_name", named.append)
    assert (len(links.site_parts("/a" * 1000)), len(named)) == (1000, 1)
