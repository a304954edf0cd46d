"""Streams that last long, or pass through a proxy."""

import json
import subprocess
import urllib.request

import pytest

from tests.support.peers import debian_program
from tests.support.router import free_port, http, serving, sim, wait_for
from tests.support.triton import joined, open_stream


def test_an_nginx_with_default_buffering_passes_each_token_on_at_once(tiny_model, tmp_path):
    program, port = debian_program("nginx", "usr/sbin/nginx"), free_port()
    with serving({"tiny": sim(tiny_model, 1, engine_args={"step_s": 0.25})}) as router:
        folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        server = f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {router.url}; }} }}"
        (tmp_path / "conf").write_text(
            f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders} {server} }}"
        )
        nginx = subprocess.Popen([program, "-e", "stderr", "-p", tmp_path, "-c", "conf"])
        try:
            wait_for((tmp_path / "pid").exists)
            assert http(f"http://127.0.0.1:{port}/v2").status == 200
            body = json.dumps({"text_input": "Hi", "max_tokens": 40, "stream": True}).encode()  # under one buffer
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/v2/models/tiny/generate_stream", body) as response:
                assert b"text_output" in response.readline() and router.workers[0]["in_flight"] == 1
        finally:
            nginx.kill()
            nginx.wait()


@pytest.mark.parametrize("seconds", [2, pytest.param(90, marks=pytest.mark.optin)])
def test_a_half_closed_stream_runs_for_as_long_as_its_answer(tiny_model, seconds):
    with serving({"tiny": sim(tiny_model, 1, engine_args={"step_s": seconds / 20})}, share_messages=False) as router:
        with open_stream(router.grpc) as stream:
            stream.send("1", text_input="Hi", max_tokens=20, stream=True)
            stream.client.stop_stream()  # half-closes, and waits for the rest
            results = stream.collect()["1"]
        assert len(results) == 20 and joined(results)
