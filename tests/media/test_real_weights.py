"""The default model on a clip and on a document."""

import re

import numpy as np
import pytest
from PIL import Image, ImageOps

import mlx_vischat as vc
from support.clips import document, printed_page, write_clip
from support.photos import photo_path

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def pair():
    return vc.load(max_image_tokens=320)


def test_a_clip_of_two_photographs_is_described_in_order(pair, tmp_path):
    names = ("chelsea.png", "motorcycle_left.png")
    photos = [ImageOps.fit(Image.open(photo_path(name)), (640, 480)) for name in names]
    frames = [np.asarray(photo) for photo in photos for _ in range(20)]
    text = pair.ask(write_clip(tmp_path / "a.mp4", frames), "Describe this video.", max_tokens=100)
    print(text)
    assert re.findall(r"\b(cat|motorcycle)\b", text)[0] == "cat"
    assert "motorcycle" in text


def test_a_pdf_of_large_print_is_transcribed_page_by_page(pair):
    texts = ["The harbour opens\nat seven", "Bring warm boots\nand a map", "Dinner costs\n42 euros"]
    pages = vc.load_pages(document(list(map(printed_page, texts))))
    for page, text in zip(pages, texts, strict=True):
        read = pair.ask(page, "Transcribe the text on this page.", max_tokens=30)
        print(read)
        assert " ".join(text.lower().split()) in " ".join(read.lower().split())
