import re

import pytest

import mlx_vischat as vc
from mlx_vischat.server.routes import page
from mlx_vischat.server.settings import Settings
from support.live_server import live_server
from support.serving import CHAT, b64, call, chat_body, decision_body

FRIEND, STRANGER = "http://friend.test:3000", "https://stranger.test"
KEY = {"Authorization": "Bearer s3cret"}


@pytest.fixture(scope="module")
def guarded(pair):
    with live_server(pair, api_key="s3cret", cors=[FRIEND.upper() + "/"], hosts=["Box"]) as url:
        yield url


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat_body()),
        ("/decision", decision_body()),
        ("/v1/decision", decision_body()),
        *((path, None) for path in ("/props", "/v1/models", "/openapi.json", "/docs")),
    ],
)
def test_the_key_guards_a_route(guarded, path, body):
    for wrong in ("", "Bearer s3cre", "Bearer é", "s3cret", "Basic é"):
        assert "API key" in call(guarded, path, body, {"Authorization": wrong}).refusal(401)
    assert call(guarded, path, body, KEY).status == 200


def test_health_and_the_page_need_no_key(guarded):
    for path in ("/health", "/", "/static/text_samples.json"):
        assert call(guarded, path).status == 200


def test_a_browser_can_give_the_key_for_the_docs(guarded):
    assert call(guarded, "/docs").headers["WWW-Authenticate"].startswith("Basic")
    spec = call(guarded, "/openapi.json", None, {"Authorization": f"Basic {b64(b'me:s3cret')}"})
    assert spec.json["security"] == [{"key": []}]


@pytest.mark.parametrize("origin", [STRANGER, "null", "http://127.0.0.1:1", FRIEND])
def test_another_origin_is_refused(url, origin):
    answer = call(url, CHAT, chat_body(), {"Origin": origin, "Content-Type": "text/plain"})
    assert "--cors" in answer.refusal(403)
    assert "Access-Control-Allow-Origin" not in answer.headers


def test_its_own_page_and_allowed_origins_may_call(url, guarded):
    assert call(url, CHAT, chat_body(), {"Origin": url}).status == 200
    asking = {
        "Origin": FRIEND,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    answers = [
        call(guarded, CHAT, None, asking, "OPTIONS"),
        call(guarded, CHAT, chat_body(), {"Origin": FRIEND, **KEY}),
        call(guarded, CHAT, chat_body(), {"Origin": FRIEND}),
    ]
    assert [answer.status for answer in answers] == [200, 200, 401]
    assert {answer.headers["Access-Control-Allow-Origin"] for answer in answers} == {FRIEND}
    call(guarded, CHAT, None, asking | {"Origin": STRANGER}, "OPTIONS").refusal(403)


def test_a_star_allows_every_site(pair):
    with live_server(pair, cors=["*"]) as url:
        answer = call(url, "/props", None, {"Origin": STRANGER, "Host": "any.test"})
    assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, "*")


@pytest.mark.parametrize("host", ["stranger.test:80", "localhost.stranger.test", "127.0.0.1.test"])
def test_another_name_for_this_address_is_refused(url, host):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert "--allow-host" in call(url, "/props", None, headers).refusal(403)


@pytest.mark.parametrize("host", ["localhost:8080", "[::1]:8080", "[::1]", "box:1", "friend.test"])
def test_its_own_names_are_accepted(guarded, host):
    assert call(guarded, "/health", None, {"Host": host}).status == 200


@pytest.mark.parametrize("settings", [{"api_key": ""}, {"cors": ["friend.test"]}, {"slots": 0}])
def test_settings_that_cannot_work_are_refused(settings):
    with pytest.raises(vc.InvalidInputError):
        Settings(**settings)


def test_a_wrong_route_has_the_error_body(url):
    assert "GET /nowhere" in call(url, "/nowhere").refusal(404)
    assert "GET /decision" in call(url, "/decision").refusal(405)
    for path in ("/static/../page.py", "/static/%00", "/docs/files/none"):
        call(url, path).refusal(404)


def test_the_page_has_a_strict_policy_and_can_be_left_out(url, pair):
    answer = call(url, "/")
    assert answer.text == (page._STATIC / "index.html").read_text()
    policy = answer.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert not re.search(r"unsafe|http|\*", policy)
    with live_server(pair, ui=False) as bare:
        for path in ("/", "/static/index.html", "/static/text_samples.json"):
            call(bare, path).refusal(404)
        assert call(bare, "/decision", decision_body()).status == 200


def test_the_docs_need_nothing_from_outside(url):
    links = re.findall(r'(?:src|href)="([^"]+)"', call(url, "/docs").text)
    assert len(links) == 3
    assert all(link.startswith("/docs/") and call(url, link).status == 200 for link in links)


def test_the_spec_is_whole_and_its_examples_run(url):
    answer = call(url, "/openapi.json")
    schemas = answer.json["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/([\w-]+)", answer.text)) == schemas.keys()
    assert '"422"' not in answer.text
    for path, name in ((CHAT, "ChatBody"), ("/decision", "DecisionBody")):
        assert call(url, path, schemas[name]["examples"][0]).status == 200
