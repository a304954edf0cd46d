from contextlib import ExitStack

import openai
import pytest

from tests.support.openai_server import MockServer
from tests.support.router import http, serving, wait_for


def servers(*mocks, **settings):
    return {"engine": "openai", "urls": [mock.url for mock in mocks]} | settings


def sdk(router, key="unused"):
    return openai.OpenAI(base_url=f"{router.url}/v1", api_key=key, max_retries=0)


def complete(router, headers=None, **fields):
    return router.post("/v1/completions", {"model": "m", "prompt": "Once", "max_tokens": 8} | fields, headers)


def text_of(response):
    assert response.status == 200, response.body
    bodies = response.events or [response.json]
    assert not response.events or response.body.endswith(b"data: [DONE]\n\n"), response.body[-300:]
    return "".join(choice["text"] for body in bodies for choice in body["choices"])


def counts_of(router, response):
    """The tokens in and out that the router has on record."""
    url = f"{router.metrics_url}/admin/requests/{response.headers['x-request-id']}"
    wait_for(lambda: http(url).json["requests"][0]["outcome"] == "ok", "its record")
    record = http(url).json["requests"][0]
    return record["prompt_tokens"], record["output_tokens"]


@pytest.fixture(scope="package")
def _pair():
    with ExitStack() as stack:
        mocks = [stack.enter_context(MockServer(adapters=names)) for names in (["a", "both"], ["both"])]
        urls = [mocks[0].url + "/", mocks[1].url + "/v1"]
        model = {"engine": "openai", "urls": urls, "stall_s": 1.5, "prefill_stall_s": 2}
        proxy = {"http_proxy": "http://127.0.0.1:1", "no_proxy": ""}
        yield stack.enter_context(serving({"m": model}, env=proxy)), mocks


@pytest.fixture
def mocks(_pair):
    return _pair[1]


@pytest.fixture
def router(_pair):
    """Two vLLM-like servers, of which only the first has the adapter `a`."""
    router, mocks = _pair
    for mock in mocks:
        mock.set(reset=True)
    router.wait_ready()
    yield router
    for mock in mocks:
        mock.set(hang=False, after=None)
    router.wait_idle()
    assert "could not be relayed" not in router.log
