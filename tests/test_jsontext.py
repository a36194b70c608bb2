"""Bytes into JSON: every way of saving it, what is no document at all, and what would not fit in memory."""

import codecs
import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay import jsonshape, jsontext
from replay.errors import InputError

SAVINGS = {
    "utf-8": str.encode,
    "utf-16": lambda text: text.encode("utf-16"),
    "unmarked utf-16": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "two marks": lambda text: codecs.BOM_UTF8 * 2 + text.encode(),
    "gzip": lambda text: gzip.compress(text.encode(), 1),
}
AWKWARD = '\\"[]{},:n \u2022\u5c22é'
"""In UTF-16, the bullet holds a quote's byte, and the next letter a backslash's too."""


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(jsonshape, "MAX_STRUCTURE_BYTES", 10**4)


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
@pytest.mark.parametrize("text", ["1", "[]", '\r\n{"a": ["Zoë", 0.5]}\r\n'])
def test_every_saving_reads_the_same(save, text):
    assert jsontext.parse(save(text), "a") == json.loads(text)
    assert jsontext.decode_text(save(text), "a") == text


def test_the_last_key_wins_only_on_request():
    assert jsontext.parse(b'{"a": 1, "a": 2}', "a", last_key_wins=True) == {"a": 2}
    with pytest.raises(InputError, match="duplicate key 'a'"):
        jsontext.parse(b'{"a": 1, "a": 2}', "a")


@pytest.mark.parametrize(
    "page",
    [
        b" \n",
        "<html>".encode("utf-16"),
        gzip.compress(b"<html>"),
        b"<Error><Code>SlowDown</Code></Error>",
        b"404 page not found",
        b"[error] upstream timed out",
        b'{"message": "Internal server error"}',
        b'{"success": false, "errors": [{"code": 10000}], "messages": [], "result": null}',
        b'{"error": {"code": 429}, "request_id": "a"}',
        b'{"status": 503}',
    ],
    ids=range(10),
)
def test_an_error_page_is_known(page):
    assert jsontext.is_error_page(page)


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
def test_a_document_is_no_error_page_even_if_malformed(save):
    texts = ("{}", "[]", "[1, 2", '{"epoch": 1', '{"epoch": 1, "error": "no"}', '{"turns": [], "message": "hello"}')
    assert [text for text in texts if jsontext.is_error_page(save(text))] == []


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
@pytest.mark.parametrize("value", ["[]", "{}", '"ab"', "0.1", '{"\u2022": 0}'])
def test_too_many_values_are_refused_unparsed(small_budget, monkeypatch, save, value):
    monkeypatch.delattr(json, "loads")
    with pytest.raises(InputError, match="so many values"):
        jsontext.parse(save('["\u2022\\\\",' + f"{value}," * 300 + "0]"), "a")


def test_a_bomb_is_refused_before_it_is_all_unpacked():
    """Its end is damaged, which would be the error if it were reached."""
    bomb = gzip.compress(b"[") + gzip.compress(b'"",' * 2**20, 1) * 40 + b"damage"
    with pytest.raises(InputError, match="so many values"):
        jsontext.parse(bomb, "a")


def test_millions_of_token_ids_are_within_the_budget():
    guard = jsonshape.ShapeGuard("a")
    guard.feed(b"[" + b"7," * 10**7)
    with pytest.raises(InputError, match="so many values"):
        guard.feed(b"7," * 10**7)


@settings(max_examples=25)
@given(st.text(AWKWARD, max_size=20), st.sampled_from(sorted(SAVINGS)), st.integers(4, 9), st.sampled_from([64, 65]))
def test_only_what_is_outside_strings_counts_wherever_a_block_ends(text, saving, block_bytes, depth):
    string = json.dumps(text * 9, ensure_ascii=False)
    raw = SAVINGS[saving](f"[{string}," + "[" * (depth - 1) + string + "]" * depth)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsontext, "BLOCK_BYTES", block_bytes)
        patch.setattr(jsonshape, "MAX_STRUCTURE_BYTES", 6500)
        if depth == 64:
            assert jsontext.parse(raw, "a")[0] == text * 9
        else:
            with pytest.raises(InputError, match="nested deeper"):
                jsontext.parse(raw, "a")
