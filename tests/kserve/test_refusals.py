"""On both HTTP APIs, a refusal is counted once, has that API's shape, and leaves no traceback."""

import gzip
import json
import socket
import zlib

import pytest

GENERATE, COMPLETIONS = "/v2/models/tiny/generate", "/v1/completions"
PROMPT = json.dumps({"text_input": "Hi", "max_tokens": 2}).encode()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": "Hi", "top_p": 2}),
        (COMPLETIONS, {"prompt": "Hi", "max_tokens": 10**7, "stream": True}),
        (COMPLETIONS, {"prompt": "Hi", "lora_name": "nope"}),
        (COMPLETIONS, {"prompt": "Hi", "unknown": 1}),
        ("/v1/chat/completions", {"messages": [{"role": "user"}], "top_p": 2}),
        (COMPLETIONS, None),
        (GENERATE, None),
    ],
)
def test_an_invalid_request_counts_as_one_refusal(router, path, body):
    before = router.refusals()
    response = router.post(path, {"model": "tiny"} | body) if body else router.get(path)
    assert (response.status // 100, router.refusals() - before) == (4, 1)


@pytest.mark.parametrize(
    ("encoding", "body", "status"),
    [
        ("zstd", PROMPT, 400),
        ("br", PROMPT, 400),
        ("gzip", PROMPT, 400),
        ("gzip", gzip.compress(PROMPT)[:-4], 400),
        ("deflate", zlib.compress(PROMPT)[:-6], 400),
        ("gzip", gzip.compress(bytes(65 << 20), 1), 413),
    ],
    ids=["zstd", "br", "not gzip", "cut gzip", "cut deflate", "expands past the limit"],
)
def test_a_body_that_cannot_be_read_gets_the_apis_own_error(router, encoding, body, status):
    triton, openai = (router.post(path, body, {"content-encoding": encoding}) for path in (GENERATE, COMPLETIONS))
    assert triton.status == openai.status == status
    assert triton.json["error"] == openai.json["error"]["message"] and "Traceback" not in router.log


def test_a_compressed_body_gets_the_same_answer(router):
    deflated = zlib.compress(PROMPT)
    for encoding, body in (("GZIP", gzip.compress(PROMPT)), ("deflate", deflated), ("deflate", deflated[2:-4])):
        assert router.post(GENERATE, body, {"content-encoding": encoding}).json == router.post(GENERATE, PROMPT).json


def test_malformed_chunks_leave_no_traceback(router):
    with socket.create_connection(("127.0.0.1", router.listen["http_port"])) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n")
        assert b" 400 " in connection.makefile("rb").readline()
    assert "Traceback" not in router.log
