import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

HOSTILE = "<script>alert(1)</script> & [bold]mine[/bold] \x01"


@pytest.fixture
def reports(command, export, wide):
    """Of a run with one pass, a stale entry, and a failure in two of the 7 x 4 cells."""
    rows = np.load(wide / "rows.npy")
    rows[9] *= 1.2
    rows[10] *= 1.1
    np.save(wide / "rows.npy", rows)
    (export / "results" / "backend.txt").write_text(HOSTILE)
    (export / "known.txt").write_text("qwen3vl/second-turn")
    folder = export / "new" / "folder"
    options = [f"--{kind}={folder / kind}.{kind}" for kind in ("json", "junit", "html")]
    result = command("check", export, "--expected-failures", export / "known.txt", *options)
    return result, *(folder / f"{kind}.{kind}" for kind in ("json", "junit", "html"))


def test_terminal(reports):
    result = reports[0]
    assert result.exit_code == 1
    assert "qwen3vl/wide: failed at rows\n  row 9 " in result.stdout
    assert "[bold]mine[/bold]" in result.stdout


def test_json(reports):
    report = json.loads(reports[1].read_text())
    failed = report["cases"][0]
    assert (report["ok"], report["backend"], len(report["stale"])) == (False, HOSTILE, 1)
    assert report["counts"] == {"passed": 1, "failed": 1, "expected failure": 0}
    assert failed["first_fault"] == "rows"
    assert failed["stages"][3]["error"] == pytest.approx(0.2, abs=0.002)


def test_junit(reports):
    suite = ElementTree.parse(reports[2]).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("3", "2", "0")
    assert suite.find("testcase[@name='wide']/failure").get("message").startswith("rows: row 9")


def test_html_is_self_contained_and_marks_the_wrong_cells(reports):
    page = reports[3].read_text(encoding="utf-8")
    assert "<script" not in page
    assert "://" not in page
    assert page.count("<circle") == 2
    assert 'fill="#fe0"><title>x=2 y=1: ' in page


@pytest.mark.tools
def test_html_in_a_browser(reports):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 800})
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(reports[3].as_uri())
        picture = page.locator("svg image").bounding_box()
        disc = page.locator("svg circle").last.bounding_box()
        page_width = page.evaluate("document.documentElement.scrollWidth")
        browser.close()
    assert [url for url in requests if not url.startswith("data:")] == [reports[3].as_uri()]
    assert page_width <= 390
    for edge, size, share in (("x", "width", 3.5 / 7), ("y", "height", 1.5 / 4)):
        centre = disc[edge] + disc[size] / 2 - picture[edge]
        assert centre == pytest.approx(picture[size] * share, abs=1.5)
