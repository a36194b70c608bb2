"""What every HTML page owes its reader, as far as its markup shows."""

import colorsys
import html
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay import rendering
from replay.rendering import charts
from replay.rendering.heat import heat_map
from replay.rendering.markup import prose, unbroken
from replay.rendering.page import render_page
from replay.rendering.templates import template
from replay.report import Report
from replay.trust import Check
from tests.pages import FAILURE, HASH, KINDS, PASSED, TENSOR, crowded_report, entry, gate, report_of, tensors

HOSTILE = '"><script>`<img src=x>`</script>\x1b'
OUR_TAGS = r'</?code>|<code class="whole">|<span class="(whole|long)">|</span>|<wbr>'


def text_of(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup))


def unfolded(page):
    """The text that shows before anything is opened."""
    return text_of(re.sub("<details.*?</details>", "", page.partition("<body>")[2], flags=re.DOTALL))


def test_backticks_become_code_and_a_fence_stays():
    assert prose("see `verify grades`.") == 'see <code class="whole">verify grades</code>.'
    fences = "14 are fenced in ```, and 6 in ```"
    assert (prose(fences), unbroken("SELECT `a b`")) == (fences, "SELECT `a b`")


@pytest.mark.parametrize("word", ["--depth", "1e-08", "2026-11-28", "(z = 2.89)"])
def test_what_a_browser_would_split_is_kept_whole(word):
    assert unbroken(f"see {word} here") == f'see <span class="whole">{word}</span> here'


@given(st.text("<>&\"'`-./=? z1", max_size=80))
def test_text_stays_text_and_loses_only_backticks(text):
    for markup in (prose(text), unbroken(text)):
        bare = re.sub(OUR_TAGS, "", markup)
        assert not set(bare) & set("<>\"'")
        assert html.unescape(bare).replace("`", "") == text.replace("`", "")


@pytest.mark.parametrize(
    "pieces",
    [
        ["model.", "language_model.", "layers.", "12.", "mlp.", "weight"],
        ["/checkpoints/", f"{HASH}.", "json"],
        ["public/", "rounds/", "r000001/", "batch.json"],
        ["[0.0932617188,0.0932617188,0.09375]"],
        ["weights.bounds"],
    ],
)
def test_only_a_long_word_breaks_and_at_its_separators(pieces):
    assert [text_of(piece) for piece in unbroken("".join(pieces)).split("<wbr>")] == pieces


def test_outside_text_stays_text_everywhere():
    page = render_page(
        Report(
            HOSTILE,
            HOSTILE,
            (Check(HOSTILE, "fail", HOSTILE),),
            summary=(HOSTILE,),
            not_checked=(HOSTILE,),
            sections={
                "weights": tensors(HOSTILE, TENSOR.format(0, HOSTILE)),
                "gate": {"entries": [entry(HOSTILE, HOSTILE, 0.1) | {"why": HOSTILE}]},
                "timeline": [{"epoch": "<img>", "note": HOSTILE}],
                "recipe": {HOSTILE: {"value": HOSTILE, "origin": HOSTILE}},
            },
        )
    )
    assert not re.search("<script|<img|\x1b", page)
    assert page.count("&lt;script&gt;") > 10


def test_a_page_needs_nothing_from_outside():
    page = render_page(crowded_report())
    assert "default-src 'none'" in page
    assert not re.search(r"<script|src=|href=|url\(|@import", page)


def test_the_failure_comes_first_and_one_cause_is_listed_once():
    withheld = [Check(f"replay.part_{letter}", "skipped", "it is withheld", undecided=True) for letter in "abcdefgh"]
    checks = (Check("recipe.attested", "warn", "it is self-declared"), *withheld, Check("bounds", "fail", FAILURE))
    page = render_page(report_of(*checks, summary=("A summary.",)))
    shown = unfolded(page)
    places = [shown.index(words) for words in (FAILURE, "it is withheld", "Scope", "it is self-declared", "A summary")]
    assert places == sorted(places)
    assert (shown.count("it is withheld"), "part_h" in shown) == (1, False)
    assert all(check.id in text_of(page) for check in checks)


@pytest.mark.parametrize(("z", "style"), [(-3.5, "loss"), (0.5, "neutral"), (2.0, "gain")])
def test_only_a_gain_that_clears_the_bar_is_green_and_the_bar_is_neutral(z, style):
    page = render_page(report_of(gate=gate(z)))
    styles = {text_of(marks): name for name, marks in re.findall(r'<g class="(\w+)">(.*?)</g>', page)}
    assert styles == {f"gain {z:+.1f} points, z = {z:.2f}": style, "needed +1.0 points, z = 1": "neutral"}


def test_a_winner_that_lost_ground_is_not_green():
    chart = charts.entries_chart({"entries": [entry(1, "winner", 0.1), entry(2, "winner", -0.1)]})
    assert [mark["style"] for mark in chart["marks"]] == ["gain", "loss"]


def test_the_histogram_gives_each_bars_count():
    histogram = re.search('<svg class="chart histogram".*?</svg>', render_page(report_of(gate=gate(2))), re.DOTALL)[0]
    bars = re.findall(r'<rect class="(\w+)"[^>]*/><text[^>]*>(\d+)<', histogram)
    assert bars == [("loss", "3"), ("faint", "518"), ("gain", "194")]


@pytest.mark.parametrize(("steps", "expected"), [(12, [2, 3, 3, 3, 3, 3, 3, 3, 2]), (24, [4, 6, 6, 6, 5, 6, 6, 6, 4])])
def test_fine_differences_are_pooled_alike_on_both_sides(steps, expected):
    chart = charts.histogram([(step / 24, 1) for step in range(-steps, steps + 1)])
    assert [bar["tasks"] for bar in chart["bars"]] == expected


def test_the_heat_map_shows_every_tensor_once():
    outside = ["lm_head.weight", "model.visual.blocks.0.attn.qkv.weight", "model.visual.blocks.1.attn.qkv.weight"]
    inside = [*(TENSOR.format(layer, KINDS[0]) for layer in range(20)), f"mtp.layers.0.{KINDS[0]}.weight"]
    weights = tensors(*outside, *inside)
    assert re.findall(r'<td [^>]*title="([^:]*):', render_page(report_of(weights=weights))) == inside + outside
    assert [len(table.layers) for table in heat_map(weights["tensors"]).tables] == [16, 4, 1]


def test_a_long_table_is_folded_but_a_history_is_not():
    rows = [{"name": f"tensor_{number}.", "epoch": f"epoch_{number}."} for number in range(30)]
    page = render_page(report_of(diff={"tensors": rows}, timeline=rows))
    assert (unfolded(page).count("tensor_"), unfolded(page).count("epoch_")) == (10, 30)
    assert ("20 more rows" in page, text_of(page).count("tensor_")) == (True, 30)


def test_only_a_wide_table_names_its_cells_for_a_phone():
    narrow, wide = ({"epoch": 280, "note": note} for note in ("new head", FAILURE))
    assert "data-heading=" not in render_page(report_of(timeline=[narrow]))
    assert 'data-heading="epoch">280<' in render_page(report_of(timeline=[wide]))


def test_another_template_can_extend_the_page(monkeypatch):
    blocks = "{% block before %}{{ first }}{% endblock %}{% block after %}the end{% endblock %}"
    extended = template("page.html").environment.from_string('{% extends "page.html" %}' + blocks)
    monkeypatch.setattr("replay.rendering.page.template", {"mine.html": extended}.get)
    shown = unfolded(render_page(report_of(PASSED), "mine.html", first="<the start>")).strip()
    assert (shown.startswith("<the start>"), shown.endswith("the end")) == (True, True)


def palette(scheme):
    light, dark = template("style.html").render().split("prefers-color-scheme: dark")
    return dict(re.findall(r"--([\w-]+): ([^;]+);", light if scheme == "light" else dark))


def channels(colour):
    digits = colour[1:] if len(colour) == 7 else "".join(2 * digit for digit in colour[1:])
    return [byte / 255 for byte in bytes.fromhex(digits)]


def contrast(*colours):
    """WCAG's ratio."""

    def luminance(colour):
        red, green, blue = (each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in colour)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue

    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_and_marks_stand_out_from_their_ground(scheme):
    colours = palette(scheme)
    texts = [
        (name, ground) for name in ("text", "muted", "good", "bad", "doubt", "accent") for ground in ("page", "panel")
    ]
    texts += [("text", "bad-wash"), ("bad", "bad-wash"), ("text", "doubt-wash"), ("doubt", "doubt-wash")]
    for least, pairs in ((4.5, texts), (3, [("faint", "page"), ("published", "page")])):
        assert [pair for pair in pairs if contrast(*(channels(colours[name]) for name in pair)) < least] == []
    saturation, lightness = (int(share[:-1]) / 100 for share in colours["heat"].split())
    cells = [colorsys.hls_to_rgb(hue / 360, lightness, saturation) for hue in range(131)]
    assert min(contrast(channels(colours["text"]), cell) for cell in cells) >= 4.5


def test_every_colour_is_a_variable_with_a_light_and_a_dark_value():
    assert palette("light").keys() == palette("dark").keys()
    for file in Path(rendering.__file__).parent.glob("*.html"):
        rules = re.sub(r"--[\w-]+: [^;]+;", "", file.read_text())
        assert not re.search(r"#[0-9a-f]{3,8}\b", rules), file.name
        assert set(re.findall(r"var\(--([\w-]+)\)", rules)) <= palette("light").keys(), file.name
