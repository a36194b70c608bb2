"""A crowded page as Chromium lays it out, on a phone and a desktop, in light and dark."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from replay.rendering.page import render_page
from tests.pages import crowded_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars --dump-dom"
)
PHONE, DESKTOP = 390, 1280
MODES = [(width, scheme) for width in (PHONE, DESKTOP) for scheme in ("light", "dark")]

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no chromium is on PATH")
in_every_mode = pytest.mark.parametrize(("width", "scheme"), MODES)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Each mode is a frame, since a window cannot be as narrow as a phone."""
    folder = tmp_path_factory.mktemp("layout")
    page = html.escape(render_page(crowded_report()))
    frames = "".join(
        f'<iframe style="width: {width}px; color-scheme: {scheme}" srcdoc="{page}"></iframe>' for width, scheme in MODES
    )
    probe = Path(__file__).with_name("layout_probe.js").read_text()
    (file := folder / "frames.html").write_text(f'<meta charset="utf-8"><script>{probe}</script>{frames}', "utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *FLAGS.split(), *as_root, f"--user-data-dir={folder / 'profile'}", file.as_uri()]
    dumped = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return dict(zip(MODES, json.loads(html.unescape(re.search("<body>(.*)</body>", dumped)[1])), strict=True))


@in_every_mode
def test_the_page_fits_its_width_and_no_word_breaks(measured, width, scheme):
    found = measured[width, scheme]
    assert (found["width"], found["broken_words"]) == (width, [])


@in_every_mode
def test_chart_labels_are_legible_and_apart(measured, width, scheme):
    found = measured[width, scheme]
    assert found["smallest_label"] >= 11
    assert found["clashing_labels"] == []


def test_a_failure_has_the_width_of_a_phone(measured):
    assert measured[PHONE, "light"]["failure_width"] > 0.8 * PHONE


def test_only_a_heat_map_on_a_phone_scrolls_and_it_shows_that(measured):
    assert measured[PHONE, "light"]["scrolling"] == [{"table": "heat", "is_marked": True}] * 2
    assert measured[DESKTOP, "light"]["scrolling"] == []


def test_the_page_follows_the_readers_scheme(measured):
    light, dark = (max(map(int, re.findall(r"\d+", measured[mode]["background"]))) for mode in MODES[:2])
    assert dark < 64 < 192 < light
