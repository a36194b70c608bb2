"""The HTML page of a round whose training was replayed."""

import math
import re
from xml.etree import ElementTree

import pytest

from replay.rendering import curves
from replay.rendering.page import render_page
from replay.report import Report
from replay.trust import Check

UP = "model.language_model.layers.{}.mlp.up_proj.weight"
CLOSE = {"cosine": 0.99, "distance": 0.1, "noise": 0.1}
HOSTILE = '"><script>alert(1)</script>\x1b'


def series(updates):
    return {"losses": [math.cos(index) for index in range(updates)], "gradient_norms": [2.0] * updates}


def training(updates=6, **changes):
    return {
        "updates": updates,
        "replayed": updates,
        "stage_starts": [0],
        "replays": [{"precision": "fp32"} | series(updates)],
        "published": series(updates),
        "cosine": 0.996,
        "distance": 0.09,
        "noise": 0.07,
        "modules": {UP.format(0): CLOSE},
        "edited": [],
    } | changes


def page_of(section):
    return render_page(Report("round r000001", "all", (Check("a", "pass", "fine"),), sections={"training": section}))


def charts(page):
    """The loss's and the gradient norm's. Everything in them must lie inside the picture."""
    found = [ElementTree.fromstring(svg) for svg in re.findall(r'<svg role="img".*?</svg>', page, re.DOTALL)]
    for chart in found:
        for style in ("ours", "again", "published"):
            for x, y in (point for run in runs(chart, style) for point in run):
                assert (curves.LEFT <= x <= curves.RIGHT, curves.TOP <= y <= curves.BOTTOM) == (True, True)
    return found


def runs(chart, style):
    lines = chart.findall(f"g[@class='{style}']/polyline")
    return [[tuple(map(float, point.split(","))) for point in line.get("points").split()] for line in lines]


def texts(element, tag="text"):
    return ["".join(each.itertext()) for each in element.iter(tag)]


def table(page):
    markup = re.search(r'<table class="heat modules">.*?</table>', page, re.DOTALL)[0]
    return ElementTree.fromstring(markup.replace("<br>", "."))


def losses_published(values):
    return page_of(training(published=series(6) | {"losses": values}))


def test_a_report_without_training_draws_none():
    assert page_of(None) == render_page(Report("round r000001", "all", (Check("a", "pass", "fine"),)))
    assert "<svg" not in page_of(None)


def test_both_figures_are_drawn_beside_the_published_ones():
    replays = [{"precision": "fp32"} | series(6), {"precision": "bf16"} | series(3)]
    page = page_of(training(replays=replays))
    loss, norm = charts(page)
    assert {"Loss", "Update", "1", "6", "-1", "0"} <= set(texts(loss))
    assert {"Gradient norm", "Update", "0", "2"} <= set(texts(norm))
    (ours,) = runs(loss, "ours")
    assert (runs(loss, "published"), runs(loss, "again")) == ([ours], [ours[:3]])
    assert [y for _, y in ours] == pytest.approx(
        [curves.TOP + (curves.BOTTOM - curves.TOP) * (1 - value) / 2 for value in series(6)["losses"]], abs=0.06
    )
    for words in ("our replay in fp32", "our replay in bf16", "publisher's word", "Only the adapter is evidence"):
        assert words in page
    assert "cosine 0.9960, distance 0.09, our own noise 0.07" in page
    assert not re.search("<script|src=|href=", page)


def test_a_stage_starts_between_two_updates():
    loss, _ = charts(page_of(training(stage_starts=[0, 2])))
    (ours,) = runs(loss, "ours")
    _, second = loss.findall("line[@class='stage']")
    assert ours[1][0] < float(second.get("x1")) < ours[2][0]
    assert {"stage 1", "stage 2"} <= set(texts(loss))


@pytest.mark.parametrize("value", [0.0, -0.5, 1e-300, 1e300])
def test_one_update_is_a_marker_for_each_series(value):
    figures = {"losses": [value], "gradient_norms": [abs(value)]}
    for chart in charts(page_of(training(1, replays=[{"precision": "fp32"} | figures], published=figures))):
        (marker,) = chart.find("g[@class='ours']")
        assert curves.TOP <= float(marker.get("cy")) <= curves.BOTTOM
        assert len(chart.find("g[@class='published']")) == 1


def test_a_long_training_keeps_the_page_small():
    published = series(100_000) | {"gradient_norms": [2.0, 1e9, None, -1e9] * 25_000}
    page = page_of(training(100_000, published=published, stage_starts=list(range(0, 100_000, 10_000))))
    assert len(page) < 50_000
    assert [len(run) for chart in charts(page) for run in runs(chart, "ours")] == [curves.MAX_POINTS] * 2
    assert "mean of up to 1,000 updates" in page
    assert "50,000 published values off the scale" in page


def test_a_partial_replay_draws_only_its_updates():
    page = page_of(training(replayed=2, replays=[{"precision": "fp32"} | series(2)], stage_starts=[0, 4]))
    loss, _ = charts(page)
    assert runs(loss, "published") == runs(loss, "ours")
    assert ("2 of 6 updates" in page, "stage 2" in page) == (True, False)


@pytest.mark.parametrize("odd", [None, math.nan, HOSTILE, True, [1]])
def test_what_is_no_number_breaks_the_published_line(odd):
    loss, _ = charts(losses_published([0.1, 0.2, odd, 0.3, 0.2, 0.1]))
    assert [len(run) for run in runs(loss, "published")] == [2, 3]


@pytest.mark.parametrize("huge", [50, -1e308, math.inf, 10**400], ids=["50", "-1e308", "inf", "10**400"])
def test_a_huge_published_value_is_marked_and_does_not_flatten_our_line(huge):
    page = losses_published([0.1, 0.2, huge, 0.3, 0.2, 0.1])
    loss, _ = charts(page)
    (mark,) = loss.findall("path[@class='off-scale']")
    assert f" {curves.TOP if huge > 0 else curves.BOTTOM}m" in mark.get("d")
    assert runs(loss, "ours") == runs(charts(page_of(training()))[0], "ours")
    assert "1 published value off the scale" in page


@pytest.mark.parametrize(("length", "drawn"), [(0, []), (3, [3]), (500, [6])])
def test_a_published_list_of_another_length_is_named(length, drawn):
    page = losses_published([0.5] * length)
    assert [len(run) for run in runs(charts(page)[0], "published")] == drawn
    assert f"Loss: {length} values published for 6 updates" in page


def test_without_a_comparison_only_the_charts_are_drawn():
    page = page_of(training(cosine=None, distance=None, noise=None, modules={}))
    assert (len(charts(page)), "Agreement" in page, "None" in page) == (2, False, False)


def test_layers_are_in_order_and_an_edited_tensor_is_marked():
    modules = dict.fromkeys(sorted(UP.format(layer) for layer in range(32)), CLOSE)
    heat = table(page_of(training(modules=modules, edited=[UP.format(10)])))
    assert texts(heat, "th") == ["layer", "mlp.up_proj", *map(str, range(32))]
    assert texts(heat, "td") == ["0.990"] * 10 + ["0.990*"] + ["0.990"] * 21
    assert [cell.get("title").split(":")[0] for cell in heat.findall(".//td[@class='edited']")] == [UP.format(10)]


@pytest.mark.parametrize(
    ("distance", "noise", "hue"),
    [(0.25, 0.3, 130), (0.25, 0.125, 65), (0.25, 0.01, 0), (0, 0, 130), (0, None, 130), (0.25, None, 65), (9, None, 0)],
)
def test_colour_is_distance_against_our_noise_if_we_have_any(distance, noise, hue):
    page = page_of(training(modules={UP.format(0): CLOSE | {"distance": distance, "noise": noise}}))
    assert f"hsl({hue} " in table(page).find(".//td").get("style")
    assert ("no measure of our noise" in page) == (noise is None)


def test_no_module_hides_another():
    names = [UP.format(0), "mtp.layers.0.mlp.up_proj.weight", "lm_head.weight"]
    heat = table(page_of(training(modules=dict.fromkeys(names, CLOSE))))
    assert [cell.get("title").split(":")[0] for cell in heat.findall(".//td[@title]")] == names


def test_published_text_stays_text():
    names = [HOSTILE, f"layers.0.{HOSTILE}", f"{HOSTILE}.layers.0.mlp"]
    page = page_of(training(modules=dict.fromkeys(names, CLOSE), edited=names))
    assert ("<script" in page, "\x1b" in page) == (False, False)
    assert sum("<script>alert(1)</script>" in text for text in texts(table(page), "th")) == 2
