"""Servers that fail, hang, drain and come back."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.openai_servers.conftest import complete, sdk, servers, text_of
from tests.support.openai_server import answer, command
from tests.support.reporting_server import ReportingServer
from tests.support.router import alive, http, serving, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of /v1/completions

USAGE = {"stream_options": {"include_usage": True}}


def stream_until_held(router, mocks, **fields):
    """Returns the first chunks, the rest of the stream, and the server that holds it after 4 tokens."""
    for mock in mocks:
        mock.set(after=4, then="wait", tokens_per_event=2)
    stream = sdk(router).completions.create(
        **{"model": "both", "prompt": "Once", "max_tokens": 12, "stream": True} | fields
    )
    chunks = [next(stream), next(stream)]
    index = int(stream.response.headers["x-router-worker"][-1])
    mocks[1 - index].set(after=None)
    return chunks, stream, mocks[index]


def joined(chunks):
    return "".join(choice.text for chunk in chunks for choice in chunk.choices)


def state_of(router, mocks, mock):
    return router.worker(f"m-{mocks.index(mock)}")["state"]


@pytest.mark.parametrize("how", ["cut", "end", "error", "abort", "killed"])
def test_a_stream_goes_on_elsewhere_as_one_answer(router, mocks, how):
    chunks, stream, server = stream_until_held(router, mocks, **USAGE)
    if how == "killed":
        server.kill()
        server.start()
    else:
        server.set(then=how)
    chunks += stream
    assert joined(chunks) == answer("Once", 12, "both")
    assert len({(chunk.id, chunk.model) for chunk in chunks}) == 1
    assert chunks[-1].usage.to_dict() == {"prompt_tokens": 1, "completion_tokens": 12, "total_tokens": 13}


def test_a_stream_that_cannot_go_on_makes_the_sdk_raise(router, mocks):
    _, stream, server = stream_until_held(router, mocks, presence_penalty=1)
    server.set(then="cut")
    with pytest.raises(openai.APIError, match="cannot be continued"):
        list(stream)


@pytest.mark.parametrize(("then", "message"), [("cut", "cannot be continued"), ("error", "boom")])
def test_a_stream_that_cannot_go_on_has_whole_events_then_an_error_and_no_done(router, mocks, then, message):
    for mock in mocks:
        mock.set(after=3, then=then)
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": True, "presence_penalty": 1}
    response = router.post("/v1/chat/completions", body)
    assert len(response.events) == 5 and message in response.events[-1]["error"]["message"]
    assert b"[DONE]" not in response.body


@pytest.mark.parametrize(
    "fault", [{"after": 0}, {"after": 0, "then": "error"}, *({"status": n} for n in (429, 500, 502, 503))]
)
def test_with_nothing_delivered_any_request_starts_again_elsewhere(router, mocks, fault):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": True, "max_tokens": 3, "seed": 1}
    mocks[0].set(**fault)
    mocks[1].set(step_s=0.02)
    with ThreadPoolExecutor(6) as threads:
        for response in threads.map(lambda _: router.post("/v1/chat/completions", body), range(6)):
            pieces = [event["choices"][0]["delta"]["content"] for event in response.events]
            assert (response.worker, len(pieces), "".join(pieces)) == ("m-1", 4, answer("Hi", 3))
    assert mocks[0].state["seen"]


def test_a_500_is_tried_on_one_other_server_and_then_reaches_the_client(router, mocks):
    response = complete(router, user="provoke-500")
    assert (response.status, response.json["error"]["message"]) == (500, "as told")
    assert [sum("user" in seen["body"] for seen in mock.state["seen"]) for mock in mocks] == [1, 1]


def test_a_500_from_a_dying_server_waits_for_it_if_no_other_will_do(router, mocks):
    _, stream, server = stream_until_held(router, mocks, model="a")
    server.set(then="error", health=503)
    wait_for(lambda: router.status()["queued"])
    server.set(after=None, health=200)
    assert joined(stream) == answer("Once", 12, "a")[16:]


def test_an_error_event_that_blames_the_request_reaches_the_client(router, mocks):
    _, stream, server = stream_until_held(router, mocks)
    server.set(then="error", error_code=400)
    with pytest.raises(openai.APIError, match="boom"):
        list(stream)
    assert router.why(stream.response.headers["x-request-id"])[0]["outcome"] == "invalid_argument"


def test_a_route_that_the_model_lacks_is_no_failure_of_the_servers(router, mocks):
    for mock in mocks:
        mock.set(status=501)
    response = complete(router)
    assert (response.status, router.why(response.headers["x-request-id"])[0]["outcome"]) == (501, "unimplemented")


@pytest.mark.parametrize("dialect", ["llama.cpp", "vllm"])
def test_an_unstreamed_call_leaves_a_server_that_is_out_of_service_and_never_answers_it(dialect):
    with ReportingServer(dialect) as stuck, ReportingServer(dialect) as sound:
        stuck.set(hang=True)
        with serving({"m": servers(stuck, sound, stall_s=0.5)}) as router, ThreadPoolExecutor(1) as thread:

            def ask_until_it_moves():
                while not stuck.state["seen"]:
                    response = complete(router)
                return response

            call = thread.submit(ask_until_it_moves)
            wait_for(lambda: stuck.state["running"])
            stuck.tell(pages={"/health": 503, "/lora-adapters": 503})
            try:
                wait_for(call.done, "the call to move")
            finally:
                stuck.set(hang=False)
            assert (text_of(call.result()), call.result().worker) == (answer("Once", 8), "m-1")


def test_when_every_server_is_full_the_client_gets_their_429(router, mocks):
    for mock in mocks:
        mock.set(status=429)
    response = complete(router)
    assert (response.status, response.headers["retry-after"]) == (429, "7")
    assert [len(mock.state["seen"]) for mock in mocks] == [1, 1]


def test_a_stale_connection_is_tried_again_on_the_same_server(router, mocks):
    mocks[0].set(drop_reused=True)
    for _ in range(6):
        assert text_of(complete(router, {"x-router-worker": "m-0"})) == answer("Once", 8)


def test_500s_take_a_server_out_only_if_it_fails_a_request_of_the_routers_own(router, mocks):
    outages = router.log.count("out of service")
    assert {complete(router, model="a", user="provoke-500").status for _ in range(8)} == {500}
    wait_for(lambda: any(seen["body"]["prompt"] == "Hello" for seen in mocks[0].state["seen"]))
    assert router.log.count("out of service") == outages
    mocks[0].set(status=500)
    wait_for(lambda: complete(router, {"x-router-worker": "m-0"}).status == 503)


def test_a_server_that_answers_probes_and_makes_no_tokens_is_out_until_it_makes_one(router, mocks):
    chunks, stream, server = stream_until_held(router, mocks)
    server.set(hang=True)
    assert joined([*chunks, *stream]) == answer("Once", 12, "both")
    assert state_of(router, mocks, server) == "backoff"
    server.set(hang=False)
    router.wait_ready()


def test_a_frozen_server_is_taken_out_and_returns(router, mocks):
    chunks, stream, server = stream_until_held(router, mocks)
    server.process.send_signal(signal.SIGSTOP)
    try:
        assert joined([*chunks, *stream]) == answer("Once", 12, "both")
        assert state_of(router, mocks, server) == "backoff"
    finally:
        server.process.send_signal(signal.SIGCONT)
    router.wait_ready()


def test_a_long_unstreamed_call_and_a_quiet_stream_on_a_sound_server_are_left_alone(router, mocks):
    chunks, stream, server = stream_until_held(router, mocks)
    other = mocks[1 - mocks.index(server)]
    other.set(step_s=0.3)
    assert text_of(complete(router, {"x-router-worker": f"m-{mocks.index(other)}"}, max_tokens=9)) == answer("Once", 9)
    server.set(after=None)
    assert joined([*chunks, *stream]) == answer("Once", 12, "both")
    assert len(other.state["seen"]) == 1


def test_a_draining_server_finishes_its_streams_and_gets_no_more(router, mocks):
    chunks, stream, server = stream_until_held(router, mocks, seed=1)
    server.set(health=503)
    wait_for(lambda: state_of(router, mocks, server) != "ready")
    assert {complete(router).worker for _ in range(4)} == {f"m-{1 - mocks.index(server)}"}
    server.set(after=None)
    assert joined([*chunks, *stream]) == answer("Once", 12, "both")


def test_servers_from_a_command_are_replaced_and_cleaned_up():
    model = {"engine": "openai", "command": command("{port}"), "replicas": 2, "stall_s": 1}
    with serving({"m": model}) as router:

        def server(name):
            family = psutil.Process(router.worker(name)["pid"])
            return [p for p in (family, *family.children(recursive=True)) if "--key=" in p.cmdline()][-1]

        killed, sick = server("m-0"), server("m-1")
        killed.kill()
        assert text_of(complete(router, stream=True)) == answer("Once", 8)
        http(f"http://127.0.0.1:{sick.cmdline()[-4]}/mock", {"health": 503})
        wait_for(lambda: all(w["restarts"] and w["state"] == "ready" for w in router.workers), "two new servers")
        assert not alive(sick) and text_of(complete(router)) == answer("Once", 8)
        processes = router.descendants()
        router.process.terminate()
        assert router.process.wait(30) == 0
        wait_for(lambda: not any(map(alive, processes)), "every process to end", 10)
