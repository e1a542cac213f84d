import base64
import json

import httpx2
import pytest

import mlx_vischat as vc
from support.documents import text_pdf
from support.live_server import live_server

PDF = text_pdf(["One 1"], "", ["Three 3"])
BODY = {"file": base64.b64encode(PDF).decode(), "max_tokens": 4}


@pytest.fixture(scope="module")
def post(tiny):
    with live_server(tiny("qwen3vl", max_image_tokens=24), images=2, slots=2) as url:
        yield lambda **body: httpx2.post(f"{url}/v1/read", json=BODY | body, timeout=120)


def test_the_route_reads_what_python_reads(post, tiny):
    expected = tiny("qwen3vl", max_image_tokens=24).read(
        PDF, "3,2", vc.SamplingParams(max_tokens=4)
    )
    reply = post(pages="3,2").json()
    assert reply["markdown"] == expected.markdown
    assert [(p["number"], p["flags"]) for p in reply["pages"]] == [
        (3, expected.pages[0].flags),
        (2, []),
    ]


def test_a_stream_takes_any_number_of_pages(post):
    lines = post(stream=True, previews=True).text.splitlines()
    start, *pages, done = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
    assert (start, done) == ({"count": 3}, {"flagged": [1, 3]})
    assert sorted(page["number"] for page in pages) == [1, 2, 3]
    assert all(page["preview"].startswith("data:image/jpeg;base64,/9j/") for page in pages)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "3 pages, and the limit is 2"),
        ({"pages": "9"}, "no page 9"),
        ({"pages": "x"}, "Give page numbers"),
        ({"file": "AAAA"}, "file: not a picture"),
        ({"file": base64.b64encode(PDF[:300]).decode()}, "cut off"),
    ],
)
def test_bad_requests_name_their_cause(post, body, cause):
    reply = post(**body)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True)
