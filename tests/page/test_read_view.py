"""The Read view in Chromium, against a real server."""

import pytest
from playwright.sync_api import expect

from mlx_vischat.documents import page_reading
from support.documents import text_pdf

pytestmark = pytest.mark.tools


def test_each_page_is_shown_beside_its_markdown_and_outlives_a_reload(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(page_reading, "_MAX_TOKENS", 5)
    (tmp_path / "<b>a.pdf").write_bytes(text_pdf(["<img src=x> 15,932.75"], ""))
    read = visit("read")
    read.button("Read").click()
    expect(read.view.locator(".error")).to_contain_text("Choose a PDF")
    read.choose("Choose file", tmp_path / "<b>a.pdf")
    read.button("Read").click()
    for _ in range(2):
        expect(read.view.locator(".status")).to_have_text("<b>a.pdf · 2 of 2 pages · 1 flagged")
        expect(read.view.locator(".page h3")).to_have_text(["Page 1", "Page 2"])
        expect(read.view.locator(".flags")).to_contain_text("15,932.75")
        expect(read.view.locator("img")).to_have_count(2)
        read.reload()
    assert read.download("Save Markdown").read_text().startswith("> **Page 1**, truncated")
    assert [page["number"] for page in read.saved_json()["pages"]] == [1, 2]

    read.expected_statuses.add(400)
    (tmp_path / "b.pdf").write_bytes(text_pdf(["Cut"])[:300])
    read.choose("Choose file", tmp_path / "b.pdf")
    read.button("Read").click()
    expect(read.view.locator(".error")).to_contain_text("cut off")
    expect(read.view.locator(".page")).to_have_count(2)
