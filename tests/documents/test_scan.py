"""Levelling and whitening a scan."""

import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import mlx_vischat as vc
from mlx_vischat.documents.scan import straightened
from mlx_vischat.media.text_layer import Box
from support.documents import ScriptedReader, lines_of, text_pdf
from support.known_pages import photograph

WORDS = "the harbour office inspected 212 containers before winter storms and replaced old pumps"
LINES = [" ".join(random.Random(n).sample(WORDS.split(), 8)) for n in range(22)]
# A blue bar under the text, to tell where the page went.
PDF = text_pdf(f"{lines_of(LINES)} 0 0 1 rg 40 60 200 8 re f")
PAGE = Image.fromarray(vc.load_pages(PDF, long_side=1000)[0].pixels)


def blue_box(pixels):
    red, _, blue = np.moveaxis(np.asarray(pixels).astype(int), 2, 0)
    points = np.argwhere(blue > red + 60)[:, ::-1] / red.shape[::-1]
    return Box(*points.min(axis=0), *points.max(axis=0))


def turned(angle):
    return np.asarray(PAGE.rotate(angle, Image.Resampling.BICUBIC, True, fillcolor="white"))


@pytest.mark.parametrize("angle", [1.5, -7, 91, -88])
def test_lines_end_up_level_and_upright_and_boxes_map_back(angle):
    sheet = straightened(given := turned(angle))
    bar = blue_box(sheet.pixels)
    assert (bar.bottom - bar.top) * len(sheet.pixels) < 19  # It is 16 pixels thick.
    assert bar.top > 0.75 and bar.left < 0.2
    assert sheet.on_page(bar) == pytest.approx(blue_box(given), abs=0.004)
    flipped = sheet.upside_down()
    assert flipped.on_page(blue_box(flipped.pixels)) == pytest.approx(blue_box(given), abs=0.004)


@pytest.mark.parametrize("angle", [19, -19])
def test_the_steepest_slopes_are_levelled(angle):
    pixels = straightened(turned(angle)).pixels
    bar = blue_box(pixels)
    assert (bar.bottom - bar.top) * len(pixels) < 19


def test_a_photograph_loses_its_shadow_and_its_figures_keep_their_colours():
    sheet = straightened(vc.load_image_rgb(photograph(PDF, 1)).pixels)
    bar, (height, width, _) = blue_box(sheet.unbleached), sheet.pixels.shape
    assert (bar.bottom - bar.top) / (bar.right - bar.left) * height / width < 0.06  # 0.04 in print
    paper = np.s_[int(bar.top * height) - 60 : int(bar.top * height) - 20, width // 4 : -width // 4]
    assert (sheet.pixels[paper] == 255).mean() > 0.99 and sheet.unbleached[paper].max() < 250


@pytest.mark.parametrize("banner", [20, 110, 160])
def test_light_text_on_a_banner_survives_the_whitening(banner):
    page = PAGE.point(lambda value: value * 0.9)
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, 800, 140), (banner,) * 3)
    draw.text((200, 50), "Annual report", (229,) * 3, ImageFont.load_default(40))
    title = straightened(np.asarray(page)).pixels[45:100, 190:460, 0].astype(int)
    assert (abs(title - np.median(title)) > 50).mean() > 0.08


@pytest.mark.parametrize("is_slip", [True, False], ids=["slip on a desk", "light on tinted paper"])
def test_what_is_lighter_than_the_background_keeps_its_contrast(is_slip):
    given = Image.new("RGB", (2000, 2000), (110, 110, 110))
    given.paste(PAGE if is_slip else PAGE.point(lambda value: 255 - value * 145 // 255), (100, 100))
    text = straightened(np.asarray(given)).pixels[270:850, 180:600, 0]
    assert text.std() >= 0.9 * np.asarray(given)[270:850, 180:600, 0].std()


def test_what_needs_no_levelling_keeps_its_pixels():
    cat = Path(vc.__file__).parent / "assets/cat.jpg"
    noise = np.random.default_rng(0).integers(0, 256, (300, 200, 3), np.uint8)
    thin = [np.zeros(shape, np.uint8) for shape in ((1, 1, 3), (2, 900, 3), (900, 1, 3))]
    for pixels in (np.asarray(PAGE), vc.load_image_rgb(cat).pixels, noise, *thin):
        assert np.array_equal(straightened(pixels).pixels, pixels)


def test_a_typeset_page_on_its_side_is_turned_and_still_checked(tiny, monkeypatch):
    reader = ScriptedReader(monkeypatch, lambda r: r.params.prediction.replace("212", "213", 1))
    (page,) = tiny("gemma3").read(text_pdf(LINES, extra="/Rotate 90")).pages
    shown = reader.requests[0].messages[0].content[0].source
    assert shown.height > shown.width
    assert page.flags == ['differs: the PDF has "212" where the output has "213".']
