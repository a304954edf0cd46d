"""Every route of the servers: which are open, and what holds on each."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection, IncompleteRead
from types import SimpleNamespace

import openai
import pytest

from tests.openai_servers.conftest import counts_of, sdk, servers
from tests.support.llama_cpp import LlamaServer, write_adapter, write_model
from tests.support.recording_server import CUT, EVENTS, Answer, RecordingServer
from tests.support.router import http, serving, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of translations

KEYS = {
    "any": {"tenant": "any"},
    "low": {"tenant": "low", "priority": 9, "adapters": ["open-*"]},
    "sglang": {"tenant": "sglang", "models": ["sglang"]},
}
OPENED = ["/v1/load_lora_adapter", "GET /server_info", "/v1/videos/*", "/mine"]
HELLO = [{"role": "user", "content": "hello"}]
SOUND = b"RIFF\r\n--\r\n\r\n" + bytes(range(256)) * 40


@pytest.fixture(scope="module")
def _site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model, adapter = write_model(folder / "tiny.gguf"), write_adapter(folder / "sql.gguf", 0)
    with ExitStack() as stack:
        start = stack.enter_context
        mocks = {
            "vllm": start(RecordingServer("vllm", ["open-v", "secret-v"])),
            "spare": start(RecordingServer("vllm")),
            "sglang": start(RecordingServer("sglang", ["open-s", "secret-s"])),
            "trtllm": start(RecordingServer("trtllm-serve", lists_models=False)),
        }
        real = {
            "tuned": start(LlamaServer(folder, "-m", model, "--lora", adapter, "-c", 1024)),
            "plain": start(LlamaServer(folder, "-m", model, "-c", 1024)),
            "ranker": start(LlamaServer(folder, "-m", model, "--embeddings", "--pooling", "mean")),
        }
        models = {
            "vllm": servers(mocks["vllm"], mocks["spare"], open_routes=OPENED),
            "sglang": servers(mocks["sglang"], max_batch_size=1),
            "trtllm": servers(mocks["trtllm"], server="trtllm-serve"),
        } | {name: servers(server) for name, server in real.items()}
        keys = [{"key": f"{name}-key-123"} | key for name, key in KEYS.items()]
        yield SimpleNamespace(router=start(serving(models, keys=keys)), mocks=mocks.values(), **mocks, **real)


@pytest.fixture
def site(_site):
    for mock in _site.mocks:
        mock.reset()
    yield _site
    _site.router.wait_idle()
    assert "Traceback" not in _site.router.log
    assert {worker["state"] for worker in _site.router.workers} == {"ready"}


def call(site, path, body=None, key="any", method=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return http(site.router.url + path, body, {"authorization": f"Bearer {key}-key-123"} | headers, method)


def seen(site):
    return [request for mock in site.mocks for request in mock.seen]


def form(*parts, boundary="b0"):
    """Each part is the rest of its Content-Disposition, and its content."""
    body = "".join(f"--{boundary}\r\nContent-Disposition: form-data; {head}\r\n\r\n{text}\r\n" for head, text in parts)
    return f"{body}--{boundary}--\r\n".encode()


# Which routes are open

INFERENCE = {
    "vllm": """/v1/completions /v1/chat/completions /v1/chat/completions/batch /v1/responses /v1/messages /invocations
        /cohere/v2/chat /inference/v1/generate /v1/embeddings /v2/embed /pooling /classify /score /v1/score /rerank
        /v1/rerank /v2/rerank /generative_scoring /v1/systemone /v1/audio/transcriptions /v1/audio/translations
        /v1/audio/speech /tokenize /detokenize /v1/messages/count_tokens /v1/completions/render /v1/messages/render
        /v1/chat/completions/render /v1/responses/render /v1/completions/derender /v1/chat/completions/derender""",
    "sglang": """/generate /encode /classify /v1/classify /v1/decisions /vertex_generate /api/chat /api/generate
        /api/show /v1/tokenize /v1/detokenize /separate_reasoning /parse_function_call""",
    "trtllm": "/v1/completions /v1/images/generations /v1/images/edits /v1/videos/sync /v1/videos/generations",
}
CLOSED = """/v1/unload_lora_adapter /load_lora_adapter /lora-adapters /sleep /pause /collective_rpc /abort_requests
    /reset_prefix_cache /flush_cache /update_weights /update_weights_from_disk /start_profile /slots/0 /props /tools
    /models/load /cors-proxy /predict /metrics /kv_cache_events /get_server_info /v1/responses/r1 /v1/videos /v1/novel
    /novel / /v1/videos/../../sleep /v1/videos/%2e%2e/%2e%2e/sleep /v1/completions/%2e%2e/%2e%2e/sleep"""


@pytest.mark.parametrize("model", INFERENCE)
def test_every_inference_route_reaches_a_server_and_needs_a_key_for_its_model(site, model):
    for path in INFERENCE[model].split():
        for given in (path, f"{path}/"):
            response = call(site, given, {"model": model, "novel": 1})
            assert (response.status, response.json) == (200, {"ok": True}), given
            assert response.worker.startswith(model)
        assert call(site, path, {"model": model}, key="wrong").status == 401
        assert call(site, path, {"model": "vllm"}, key="sglang").status == 403
    assert sorted(request.path for request in seen(site)) == sorted(INFERENCE[model].split() * 2)
    assert all(request.json["novel"] == 1 for request in seen(site))


def test_other_routes_are_closed_and_the_error_names_the_setting(site):
    for path in CLOSED.split():
        for body in (None, {"model": "vllm"}):
            response = call(site, path, body)
            assert response.status == 404 and "open_routes" in response.json["error"]["message"], path
    assert call(site, "/v1/completions").status == 405
    assert not seen(site)


def test_the_setting_opens_routes_for_its_own_model_and_methods(site):
    load = {"lora_name": "new", "lora_path": "/adapters/new"}
    assert call(site, "/v1/load_lora_adapter", load, x_router_worker="vllm-1").status == 200
    assert [request.json for request in site.spare.seen] == [load]
    for method, path in (("GET", "/server_info?deep=1"), ("DELETE", "/v1/videos/v1"), ("GET", "/v1/videos/v1/content")):
        assert call(site, path, method=method, x_router_worker="vllm-0").status == 200
        assert (site.vllm.seen[-1].method, site.vllm.seen[-1].path, site.vllm.seen[-1].body) == (method, path, b"")
    assert call(site, "/mine", {"model": "open-v"}).status == 200
    assert site.vllm.seen[-1].json["model"] == "open-v"
    count = len(seen(site))
    assert call(site, "/server_info", {}).status == 404
    assert call(site, "/mine", {"model": "sglang"}).status == 404
    assert call(site, "/server_info", key="sglang").status == 404
    assert call(site, "/mine", {"model": "secret-v"}, key="low").status == 403
    assert call(site, "/mine", {"model": "vllm", "lora_request": load}).status == 400
    assert call(site, "/v1/load_lora_adapter", load, key="low").status == 403
    assert len(seen(site)) == count


def test_a_call_that_may_change_a_server_is_not_tried_on_another(site):
    site.vllm.answers = site.spare.answers = {"/mine": Answer(status=500)}
    assert call(site, "/mine", b"").status == 500 and len(seen(site)) == 1


def test_probes_are_the_routers_own_and_need_no_key(site):
    assert {site.router.get(path).status for path in ("/ping", "/health/", "/v1/health", "/health_generate")} == {200}
    assert site.router.post("/ping", b"").status == 200
    assert not seen(site)


def test_the_version_is_a_servers_and_the_context_length_too(site):
    site.sglang.answers["/version?model=sglang"] = site.sglang.answers["/version"] = Answer(b'{"version":"1.2"}')
    assert call(site, "/version", key="sglang").json == call(site, "/version?model=sglang").json == {"version": "1.2"}
    assert call(site, "/version", method="HEAD").status == 200
    assert call(site, "/v1/models/vllm").json["max_model_len"] == 4096
    assert call(site, "/models").json == call(site, "/v1/models/").json


def test_sglangs_own_routes_take_put_and_need_no_model_where_there_is_only_one(site):
    assert call(site, "/generate", {"text": "Once"}, key="sglang", method="PUT").status == 200
    assert "model" not in site.sglang.seen[0].json


def test_a_call_that_needs_no_gpu_does_not_wait_for_room_in_the_batch(site):
    site.sglang.answers["/generate"] = Answer([finish := threading.Event(), b"{}"])
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(call, site, "/generate", {"model": "sglang", "text": "Once"})
        wait_for(lambda: site.sglang.seen)
        statuses = [call(site, "/tokenize", {"model": "sglang"}).status, call(site, "/version", key="sglang").status]
        in_flight, done = site.router.worker("sglang-0")["in_flight"], running.done()
        finish.set()
    assert (statuses, in_flight, done) == ([200, 200], 1, False)


# Adapters, tenants and files


def test_an_adapter_is_applied_where_the_server_can_and_refused_elsewhere(site):
    for path in ("/v1/messages", "/pooling", "/v2/rerank", "/invocations"):
        assert call(site, path, {"model": "vllm", "lora_name": "open-v"}, key="low").status == 200
        assert site.vllm.seen[-1].json["model"] == "open-v"
        assert call(site, path, {"model": "secret-v"}, key="low").status == 403
    for path in ("/generate", "/encode", "/invocations"):
        assert call(site, path, {"model": "open-s"}, key="low").status == 200
        assert site.sglang.seen[-1].json["lora_path"] == "open-s"
        assert call(site, path, {"model": "sglang", "lora_path": "secret-s"}, key="low").status == 403
    for path in ("/v1/messages", "/api/chat", "/v1/rerank", "/vertex_generate"):
        assert call(site, path, {"model": "open-s"}).status == 400
    assert len(seen(site)) == 7


def test_sagemakers_header_chooses_an_adapter_within_the_keys_list(site):
    def invoke(name):
        return call(site, "/invocations", {"model": "vllm"}, key="low", x_amzn_sagemaker_adapter_identifier=name)

    assert (invoke("secret-v").status, invoke("open-v").status) == (403, 200)
    (request,) = seen(site)
    assert request.json["model"] == "open-v" and "x-amzn-sagemaker-adapter-identifier" not in request.headers


def part(**fields):
    return {"messages": [{"role": "user", "content": [fields]}]}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/vertex_generate", {"parameters": {"lora_path": "secret-s"}}),
        ("/generate", {"sampling_params": [{"lora_name": "open-s"}]}),
        ("/generate?lora_name=open-s", {}),
        ("/generate", {"lora_id": "1"}),
        ("/v1/completions", {"extra_body": {"lora": "open-s"}}),
        ("/v1/completions", {"nvext": {"agent_hints": {"adapter_id": 1}}}),
        ("/generate", {"session_params": {"id": "s"}}),
        ("/generate", {"image_data": "/pictures/cat.png"}),
        ("/generate", {"video_data": [["cat.mp4"]]}),
        ("/encode", {"audio_data": [{"url": "file:///sounds/cat.wav"}]}),
        ("/vertex_generate", {"instances": [{"image_data": "cat.png"}]}),
        ("/v1/embeddings", {"input": [{"image": "cat.png"}]}),
        ("/v1/messages", part(type="image", source={"type": "url", "url": "file:///cat.png"})),
        ("/v1/messages", part(type="tool_result", content=[{"source": {"type": "url", "url": "cat.png"}}])),
        ("/v1/chat/completions", part(type="input_audio", input_audio={"data": "file://cat.wav"})),
        ("/inference/v1/generate", {"content_parts": [{"type": "image_url", "url": "file:///cat.png"}]}),
        ("/v2/embed", {"images": ["file:///cat.png"]}),
        ("/v1/audio/speech", {"ref_audio": "/sounds/cat.wav"}),
        ("/v1/images/generations", {"extra_params": {"image_path": "cat.png"}}),
        ("/v1/videos/sync", {"image_reference": [{"format": "path", "content": "cat.png"}]}),
        ("/v1/videos/sync", {"image_reference": {"format": "url", "content": "file:///cat.png"}}),
    ],
)
def test_a_nested_adapter_or_a_servers_file_is_refused(site, path, fields):
    assert call(site, path, {"model": "sglang"} | fields).status == 400
    assert not seen(site)


@pytest.mark.parametrize(
    "fields",
    [
        part(type="tool_use", input={"adapter": "usb", "file_path": "a.py", "image": "cat.png"}),
        part(type="image", source={"type": "base64", "data": "/9j/"}),
        part(type="search_result", source="notes.txt"),
        part(type="input_audio", input_audio={"data": "UklG", "format": "wav"}),
        {"tools": [{"input_schema": {"properties": {"lora": {}, "image": {"url": "x"}}}}], "metadata": {"adapter": 1}},
        {"documents": [{"text": "a", "url": "www.example"}], "image_data": [["data:image/png;base64,AA"]]},
    ],
)
def test_a_clients_own_data_is_not_taken_for_either(site, fields):
    assert call(site, "/v1/messages", {"model": "sglang"} | fields).status == 200
    assert site.sglang.seen[0].json.items() >= fields.items()


def test_tenants_get_their_own_salt_and_no_better_priority_than_their_key(site):
    best = {"priority": 1, "nvext": {"agent_hints": {"priority": 99, "strict_priority": 9, "osl": 5}}}
    for path in ("/v1/messages", "/pooling", "/inference/v1/generate"):
        for key in ("any", "low"):
            call(site, path, {"model": "vllm"} | best, key, x_router_worker="vllm-0", x_dynamo_request_priority="9")
        other, low = site.vllm.seen[-2:]
        assert low.json["priority"] == 9 and low.json["cache_salt"] != other.json["cache_salt"]
        assert low.json["nvext"] == {"agent_hints": {"osl": 5}} and "x-dynamo-request-priority" not in low.headers
    for key in ("any", "low"):
        call(site, "/generate", {"model": "sglang", "priority": 1, "cache_salt": "same"}, key)
        call(site, "/vertex_generate", {"model": "sglang", "parameters": {"priority": 1, "cache_salt": "same"}}, key)
    bodies = [request.json.get("parameters", request.json) for request in site.sglang.seen]
    assert not any("priority" in body for body in bodies)
    assert {body["cache_salt"] for body in bodies[:2]}.isdisjoint(body["cache_salt"] for body in bodies[2:])


# Bodies that are not JSON


def test_the_sdk_sends_a_form_whose_model_chooses_the_adapter(site):
    site.vllm.answers = {
        "/v1/audio/transcriptions": Answer(b'{"text":"Hi","usage":{"type":"duration","seconds":1}}'),
        "/v1/audio/translations": Answer(b"Hello\n", "text/plain"),
    }
    audio, file = sdk(site.router, "low-key-123").audio, ("é 1.wav", SOUND, "audio/wav")
    whole = audio.transcriptions.create(model="open-v", file=file, timestamp_granularities=["word", "segment"])
    assert whole.text == "Hi"
    assert sorted(site.vllm.seen[0].form) == [
        ("file", "é 1.wav", SOUND),
        ("model", None, b"open-v"),
        ("timestamp_granularities[]", None, b"segment"),
        ("timestamp_granularities[]", None, b"word"),
    ]
    first = {"x-router-worker": "vllm-0"}
    assert audio.translations.create(model="vllm", file=file, response_format="text", extra_headers=first) == "Hello\n"
    assert ("model", None, site.vllm.base.encode()) in site.vllm.seen[1].form
    with pytest.raises(openai.PermissionDeniedError):
        audio.transcriptions.create(model="secret-v", file=file)
    with pytest.raises(openai.BadRequestError, match="lora_id"):
        audio.transcriptions.create(model="vllm", file=file, extra_body={"lora_id": 1})
    with pytest.raises(openai.BadRequestError, match="open-s"):
        audio.transcriptions.create(model="open-s", file=file)
    assert len(seen(site)) == 2


def test_the_sdk_streams_a_transcription_and_uploads_an_image(site):
    pieces = [event({"type": "transcript.text.delta", "delta": text}) for text in ("H", "i")]
    site.vllm.answers["/v1/audio/transcriptions"] = Answer([*pieces, DONE], EVENTS)
    client = sdk(site.router, "any-key-123")
    chunks = client.audio.transcriptions.create(model="open-v", file=SOUND, stream=True)
    assert [chunk.delta for chunk in chunks] == ["H", "i"]
    assert ("stream", None, b"true") in site.vllm.seen[0].form
    client.images.edit(model="trtllm", image=("cat.png", SOUND), prompt="a hat", background="opaque")
    assert ("image", "cat.png", SOUND) in site.trtllm.seen[0].form


@pytest.mark.parametrize(
    "body",
    [
        b"",
        form(('name="model"', "vllm"))[:-8],
        form(('name="model"', "vllm"), ('name="model"', "secret-v")),
        form(('name="model"', "vllm"), ('name="model"; filename="a"', "secret-v")),
        form(('name="model"', "vllm"), ("", "nameless")),
        form(('name="model"', "vllm"), ('name="image"', "/pictures/cat.png")),
        form(('name="model"', "vllm"), ('name="image[]"', "/pictures/cat.png")),
        form(('name="model"', "vllm"), ('name="extra_params"', '{"lora_path": "x"}')),
        form(('name="model"', "vllm"), ('name="extra_params"', "{}"), ('name="extra_params"', '{"lora_id": 1}')),
        form(('name="model"', "vllm"), ('name="lora"', '{"path": "x"}')),
        form(('name="model"', "vllm"), *[('name="a[]"', "")] * 2000),
    ],
    ids=lambda body: str(len(body)),
)
def test_a_form_that_is_broken_or_could_be_read_two_ways_is_refused(site, body):
    response = call(site, "/v1/images/edits", body, content_type="multipart/form-data; boundary=b0")
    assert response.status == 400 and response.json["error"]["message"]
    assert not seen(site)


def test_a_compressed_form_reaches_the_server_plain(site):
    body = gzip.compress(form(("name=model", "open-v"), boundary="b 0"))
    kind = 'Multipart/Form-Data; boundary="b 0"'
    assert call(site, "/v1/audio/translations", body, content_type=kind, content_encoding="gzip").status == 200
    assert site.vllm.seen[0].form == [("model", None, b"open-v")]
    assert "content-encoding" not in site.vllm.seen[0].headers


def open_stream(site, path, body):
    link = HTTPConnection("127.0.0.1", site.router.listen["http_port"], timeout=60)
    link.request("POST", path, json.dumps(body), {"authorization": "Bearer any-key-123", "user-agent": "test"})
    return closing(link)


def test_a_binary_answer_is_not_touched(site):
    sound = SOUND + f'"model":"{site.sglang.base}" "finish_reason":"abort"'.encode()
    for body in (sound, [sound[:99], sound[99:]]):
        site.sglang.answers["/v1/audio/speech"] = Answer(body, "audio/wav")
        response = call(site, "/v1/audio/speech", {"model": "sglang", "input": "Hi"})
        assert (response.status, response.headers["content-type"], response.body) == (200, "audio/wav", sound)


@pytest.mark.parametrize(("path", "kind"), [("/v1/audio/speech", "audio/pcm"), ("/api/chat", "application/x-ndjson")])
def test_a_stream_without_events_comes_as_it_is_made_and_a_cut_shows(site, path, kind):
    site.sglang.answers[path] = Answer([b"first\n", received := threading.Event(), CUT], kind)
    with open_stream(site, path, {"model": "sglang"}) as link:
        response = link.getresponse()
        assert response.read(6) == b"first\n"
        received.set()
        with pytest.raises(IncompleteRead):
            response.read()
    assert len(seen(site)) == 1


# Streams in other formats


def event(body):
    name = f"event: {body['type']}\n" if "type" in body else ""
    return f"{name}data: {json.dumps(body, separators=(',', ':'))}\n\n".encode()


DONE = b"data: [DONE]\n\n"
STREAMS = {  # each has 31 tokens in and 7 out
    "/v1/messages": [
        event({"type": "message_start", "message": {"usage": {"input_tokens": 30, "cache_read_input_tokens": 1}}}),
        event({"type": "content_block_delta", "delta": {"type": "text_delta", "text": "message_stop"}}),
        event({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 7}}),
        event({"type": "message_stop"}),
    ],
    "/generate": [
        event({"text": "a", "meta_info": {"prompt_tokens": 31, "completion_tokens": 1, "finish_reason": None}}),
        event({"text": "a b", "meta_info": {"prompt_tokens": 31, "completion_tokens": 7, "finish_reason": {}}}),
        DONE,
    ],
    "/completion": [
        event({"content": "a", "stop": False, "tokens_predicted": 1, "tokens_evaluated": 31}),
        event({"content": "", "stop": True, "tokens_predicted": 7, "tokens_evaluated": 31}),
    ],
    "/inference/v1/generate": [
        event({"choices": [{"token_ids": [1, 2]}]}),
        event({"choices": [], "usage": {"prompt_tokens": 31, "completion_tokens": 7}}),
        DONE,
    ],
}


def stream(site, path, *answers):
    """The server that gets the request first gives the first answer."""
    left = [Answer(pieces, EVENTS) for pieces in answers]
    site.vllm.answers = site.spare.answers = SimpleNamespace(get=lambda *_: left.pop(0))
    return call(site, path, {"model": "vllm", "stream": True})


@pytest.mark.parametrize("path", STREAMS)
def test_a_stream_is_relayed_whole_with_the_servers_counts(site, path):
    whole = b"".join(STREAMS[path])
    response = stream(site, path, [whole[:20], whole[20:-1], whole[-1:]])
    assert (response.status, response.body) == (200, whole)
    assert counts_of(site.router, response) == (31, 7)


@pytest.mark.parametrize("path", STREAMS)
def test_a_stream_that_fails_before_its_first_event_starts_again_elsewhere(site, path):
    error = event({"type": "error", "error": {"type": "internal_error", "message": "the engine died"}})
    for failure in ([STREAMS[path][0][:20], CUT], [], [error]):
        assert stream(site, path, failure, STREAMS[path]).body == b"".join(STREAMS[path])
    assert len(site.vllm.seen) == len(site.spare.seen) == 3


@pytest.mark.parametrize("path", STREAMS)
@pytest.mark.parametrize("ending", [[b'data: {"te', CUT], []], ids=["cut", "ended early"])
def test_a_stream_that_fails_later_ends_with_an_error_and_is_not_repeated(site, path, ending):
    begun = b"".join(STREAMS[path][:-1])
    body = stream(site, path, [begun, *ending]).body
    assert body.startswith(begun) and len(seen(site)) == 1
    name, _, data = body[len(begun) :].partition(b"data: ")
    assert json.loads(data)["error"]["message"]
    assert name == (b"event: error\n" if path == "/v1/messages" else b"")  # Anthropic's SDK goes by the name


def test_a_servers_own_error_event_ends_its_stream(site):
    pieces = [STREAMS["/v1/messages"][0], event({"type": "error", "error": {"type": "internal_error"}})]
    assert stream(site, "/v1/messages", pieces).body == b"".join(pieces)
    assert len(seen(site)) == 1


@pytest.mark.parametrize("path", ["/v1/completions", "/generate"])
def test_a_ping_reaches_the_client_before_the_first_token(site, path):
    last = event({"choices": [{"text": "a", "finish_reason": "length"}]}) + DONE
    site.sglang.answers[path] = Answer([b": ping\n\n", received := threading.Event(), last], EVENTS)
    with open_stream(site, path, {"model": "sglang", "prompt": "Once", "stream": True}) as link:
        response = link.getresponse()
        assert response.read(8) == b": ping\n\n"
        received.set()
        assert response.read() == last


@pytest.mark.parametrize("status", [500, 501, 503])
def test_a_route_that_a_server_always_fails_does_not_take_it_out(site, status):
    site.sglang.answers = dict.fromkeys(("/v1/audio/speech", "/tokenize"), Answer(status=status))
    for path in [*site.sglang.answers] * 6:
        assert call(site, path, {"model": "sglang"}).status == status
    assert call(site, "/generate", {"model": "sglang"}).status == 200
    assert "sglang-0 is out of service" not in site.router.log


# Real llama.cpp

GREEDY = {"temperature": 0, "cache_prompt": False, "n_predict": 8, "max_tokens": 8, "max_output_tokens": 8}


def test_llama_cpps_own_routes_apply_only_the_adapter_that_is_asked_for(site):
    asks = {"/completion": {"prompt": "once"}, "/completions": {"prompt": "once"}}
    asks |= {"/chat/completions": {"messages": HELLO}, "/responses": {"input": "hello"}}

    def text(response):
        body = response.json
        return body.get("content") or body.get("choices") or body["output"][0]["content"]

    for path, ask in asks.items():
        base, tuned = (text(http(server.url + path, ask | GREEDY)) for server in (site.plain, site.tuned))
        assert base != tuned
        assert text(call(site, path, ask | GREEDY | {"model": "tuned"})) == base
        assert text(call(site, path, ask | GREEDY | {"model": "sql"})) == tuned
        assert call(site, path, ask | {"model": "tuned", "lora": [{"id": 0, "scale": 1}]}, key="low").status == 403


def test_llama_cpp_with_adapters_is_not_asked_for_messages_since_it_would_apply_them_all(site):
    ask = {"messages": HELLO, "lora": [{"id": 0, "scale": 0}]} | GREEDY
    direct = [http(f"{server.url}/v1/messages", ask).json["content"] for server in (site.plain, site.tuned)]
    assert direct[0] != direct[1]
    for model in ("tuned", "sql"):
        assert call(site, "/v1/messages", {"model": model, "messages": HELLO} | GREEDY).status == 400
    assert call(site, "/v1/messages", {"model": "plain", "messages": HELLO} | GREEDY).json["content"] == direct[0]


@pytest.mark.parametrize(
    ("path", "ask", "last"),
    [
        ("/completion", {"prompt": "hello"}, b'"stop":true'),
        ("/v1/messages", {"messages": HELLO}, b"message_stop"),
        ("/responses", {"input": "hello"}, b"response.completed"),
        ("/chat/completions", {"messages": HELLO}, b"[DONE]"),
    ],
)
def test_llama_cpps_streams_end_cleanly_with_its_counts(site, path, ask, last):
    counts = (7 if "prompt" in ask else 14, 8)
    whole = call(site, path, {"model": "plain"} | ask | GREEDY)
    streamed = call(site, path, {"model": "plain", "stream": True} | ask | GREEDY)
    assert last in streamed.body.split(b"\n\n")[-2]
    assert counts_of(site.router, whole) == counts_of(site.router, streamed) == counts


def test_llama_cpps_stream_may_leave_out_the_field_that_marks_its_end(site):
    ask = {"prompt": ["a", "b"], "stream": True, "response_fields": ["content"]} | GREEDY
    events = call(site, "/completion", ask | {"model": "plain"}).events
    assert len(events) == 18 and events[-1] == {"content": ""}


@pytest.mark.parametrize(
    ("model", "path", "ask"),
    [
        ("ranker", "/embedding", {"content": "hello"}),
        ("ranker", "/embeddings", {"input": ["a", "b"]}),
        ("ranker", "/reranking", {"query": "a", "documents": ["b"]}),
        ("ranker", "/v1/reranking", {"query": "a", "documents": ["b"]}),
        ("tuned", "/infill", {"input_prefix": "a", "input_suffix": "b"}),
        ("tuned", "/apply-template", {"messages": HELLO}),
        ("tuned", "/tokenize", {"content": "hello"}),
        ("tuned", "/detokenize", {"tokens": [260]}),
        ("tuned", "/v1/messages/count_tokens", {"messages": HELLO}),
        ("plain", "/audio/transcriptions", {}),
    ],
)
def test_llama_cpps_other_answers_and_refusals_equal_direct_ones(site, model, path, ask):
    direct, relayed = http(getattr(site, model).url + path, ask), call(site, path, ask | {"model": model})
    assert (relayed.status, relayed.body) == (direct.status, direct.body)
