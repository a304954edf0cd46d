"""What a browser is told: by the servers, or by the router once it has `allowed_origins`."""

import pytest

from router.config.load import load_config
from router.core.errors import SetupError
from tests.openai_servers.conftest import servers
from tests.support.recording_server import EVENTS, Answer, RecordingServer
from tests.support.router import http, serving

PAGE, KEY = "https://chat.example", {"authorization": "Bearer a-key-123"}
ASKS = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-stainless-os"}
ALLOWED = "access-control-allow-origin"


def site(**listen):
    keys = [{"key": "a-key-123", "tenant": "a"}]
    with RecordingServer() as server, serving({"m": servers(server)}, keys=keys, listen=listen) as router:
        last = b'data: {"choices":[{"text":"a","finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
        server.answers["/v1/completions"] = Answer([last], EVENTS)
        yield router, server


@pytest.fixture(scope="module")
def unset():
    yield from site()


@pytest.fixture(scope="module")
def listed():
    yield from site(allowed_origins=[PAGE])


def preflight(router, path, origin=PAGE):
    return http(router.url + path, None, ASKS | {"origin": origin}, "OPTIONS")


def answers(router, origin):
    """A server's whole answer, its stream, and the router's list."""
    headers = KEY | {"origin": origin}
    whole = router.post("/v1/embeddings", {"input": "a"}, headers)
    return [whole, router.post("/v1/completions", {"stream": True}, headers), router.get("/v1/models", headers)]


def test_by_default_a_server_answers_the_preflight_which_has_no_key(unset):
    router, server = unset
    for path in ("/v1/chat/completions", "/v1/models", "/v2/rerank"):
        response = preflight(router, path)
        assert (response.status, response.headers["access-control-allow-methods"]) == (200, "THEIRS")
        request = server.seen[-1]
        assert (request.method, request.path, request.headers["origin"]) == ("OPTIONS", path, PAGE)
    assert preflight(router, "/sleep").status == 404 and server.seen[-1] is request


def test_by_default_a_servers_headers_pass_and_the_router_adds_none(unset):
    router, _ = unset
    assert [(r.status, r.headers.get_all(ALLOWED)) for r in answers(router, PAGE)] == [(200, ["*"])] * 3
    assert ALLOWED not in router.get("/v2", KEY | {"origin": PAGE}).headers
    assert ALLOWED not in preflight(router, "/v2/models/m/generate").headers


def test_with_the_setting_the_router_answers_the_preflight_of_every_api(listed):
    router, server = listed
    for path in ("/v1/chat/completions", "/v2/models/m/generate", "/tokenize"):
        response = preflight(router, path)
        assert (response.status, response.headers[ALLOWED]) == (204, PAGE)
        assert response.headers["access-control-allow-headers"] == ASKS["access-control-request-headers"]
        assert response.headers["access-control-allow-methods"] == "POST"
    assert not any(request.method == "OPTIONS" for request in server.seen)


def test_a_listed_page_may_read_answers_errors_and_the_routers_headers(listed):
    router, _ = listed
    errors = [router.get(path, {"origin": PAGE}) for path in ("/v1/models", "/v2")]
    errors.append(router.get("/novel", KEY | {"origin": PAGE}))
    assert [response.status for response in errors] == [401, 401, 404]
    for response in answers(router, PAGE) + errors:
        assert response.headers.get_all(ALLOWED) == [PAGE] and "Origin" in response.headers.get_all("vary")
        exposed = response.headers["access-control-expose-headers"].lower().split(", ")
        assert {"x-request-id", "x-router-worker", "retry-after"} <= set(exposed)


def test_another_page_gets_nothing_whatever_the_server_allows(listed):
    router, _ = listed
    other = f"{PAGE}.other.example"
    refused = preflight(router, "/v1/completions", other)
    assert refused.status == 403 and b"allowed_origins" in refused.body
    admin = http(f"{router.metrics_url}/admin/status", headers={"origin": PAGE})
    for response in (refused, admin, *answers(router, other)):
        assert not [name for name in response.headers if name.lower().startswith("access-control-")]


@pytest.mark.parametrize("origin", ["chat.example", f"{PAGE}/", "https://*.example"])
def test_an_origin_that_no_browser_would_send_is_a_mistake(tmp_path, origin):
    path = tmp_path / "router.yaml"
    path.write_text(f"listen: {{allowed_origins: ['{origin}']}}\nmodels: {{m: {{model: x}}}}")
    with pytest.raises(SetupError, match=r"allowed_origins.*https://chat\.example"):
        load_config(path)
