"""Completions that lend their slot on another's server."""

import time

import pytest

from tests.openai_servers.conftest import complete, sdk, servers, text_of
from tests.support.openai_server import MockServer, answer
from tests.support.router import LENDING, serving, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of /v1/completions


@pytest.fixture(scope="module")
def _one_slot():
    with MockServer(adapters=["lender", "borrower"]) as mock:
        model = servers(mock, max_batch_size=8, adapters={"gpu_slots": 1})
        with serving({"m": model}, latency_targets=LENDING, queue={"no_worker_s": 600}) as router:
            complete(router, model="lender")
            time.sleep(1)  # so that the adapter counts as one that returns
            yield router, mock


@pytest.fixture
def one_slot(_one_slot):
    router, mock = _one_slot
    mock.set(reset=True, after=8, then="wait", tokens_per_event=2)
    router.wait_ready()
    yield router, mock
    mock.set(after=None)
    router.wait_idle()
    assert "could not be relayed" not in router.log


def held_stream(router, model, max_tokens):
    """Its first eight tokens, and the rest to come."""
    stream = sdk(router).completions.create(
        model=model, prompt="Once", max_tokens=max_tokens, stream=True, stream_options={"include_usage": True}
    )
    return [next(stream) for _ in range(4)], stream


def assert_whole(chunks, tokens):
    assert "".join(choice.text for chunk in chunks for choice in chunk.choices) == answer("Once", tokens, "lender")
    assert len({chunk.id for chunk in chunks}) == 1
    assert sum(bool(choice.finish_reason) for chunk in chunks for choice in chunk.choices) == 1
    assert chunks[-1].usage.to_dict() == {"prompt_tokens": 1, "completion_tokens": tokens, "total_tokens": tokens + 1}


@pytest.mark.parametrize(("max_tokens", "tokens"), [(200, 30), (20, 20)], ids=["it stops", "it runs to its limit"])
def test_a_paused_completion_keeps_its_text_limit_and_usage(one_slot, max_tokens, tokens):
    router, mock = one_slot
    before = router.pauses()
    mock.set(stops_at=1 + tokens if tokens < max_tokens else None)
    chunks, stream = held_stream(router, "lender", max_tokens)
    assert text_of(complete(router, model="borrower", max_tokens=2, stream=True)) == answer("Once", 2, "borrower")
    mock.set(after=None)
    assert_whole([*chunks, *stream], tokens)
    wait_for(lambda: router.pauses() == before + 1, "the pause to be counted")


def test_a_chat_is_paused_once_its_server_has_shown_that_it_takes_token_ids(one_slot):
    router, mock = one_slot
    before = router.pauses()
    messages = [{"role": "user", "content": "Once"}]
    stream = sdk(router).chat.completions.create(model="lender", messages=messages, max_tokens=20, stream=True)
    chunks = [next(stream) for _ in range(5)]
    assert text_of(complete(router, model="borrower", max_tokens=2, stream=True)) == answer("Once", 2, "borrower")
    mock.set(after=None)
    assert "".join(chunk.choices[0].delta.content for chunk in [*chunks, *stream]) == answer("Once", 20, "lender")
    wait_for(lambda: router.pauses() == before + 1, "the pause to be counted")


def test_a_stop_string_that_spans_a_pause_ends_the_answer(one_slot):
    router, mock = one_slot
    before, text = router.pauses(), answer("Once", 20, "lender")
    mock.set(tokens_per_event=1)
    stop = text[30:35]
    stream = sdk(router).completions.create(model="lender", prompt="Once", max_tokens=20, stream=True, stop=stop)
    chunks = [next(stream) for _ in range(8)]
    assert text_of(complete(router, model="borrower", max_tokens=2, stream=True)) == answer("Once", 2, "borrower")
    mock.set(after=None)
    chunks += stream
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[:30]
    assert chunks[-1].choices[0].finish_reason == "stop"
    wait_for(lambda: router.pauses() == before + 1, "the pause to be counted")


def test_a_paused_completion_outlives_its_server(one_slot):
    router, mock = one_slot
    chunks, stream = held_stream(router, "lender", 200)
    _, borrower = held_stream(router, "borrower", 200)
    wait_for(lambda: mock.state["running"] == 1, "the server to stop the paused answer")
    mock.kill()
    mock.start()
    assert_whole([*chunks, *stream], 200)
    borrower.close()


def test_a_client_that_leaves_while_paused_is_not_served_again(one_slot):
    router, mock = one_slot
    _, stream = held_stream(router, "lender", 200)
    _, borrower = held_stream(router, "borrower", 10)
    stream.close()
    wait_for(lambda: router.workers[0]["in_flight"] == 1, "the cancel")
    mock.set(after=None)
    list(borrower)
    router.wait_idle()
    assert [seen["body"]["model"] for seen in mock.state["seen"]] == ["lender", "borrower"]
