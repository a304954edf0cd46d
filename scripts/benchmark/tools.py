"""Clients that cost little, so that the machine's cores are left for what is measured; and the peers."""

import asyncio
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import grpc
import psutil
from tritonclient.grpc import service_pb2 as pb

from router.protocols.tensors import add_input, pack
from tests.support.router import free_port, serving, sim, wait_for

TOKENS_50_A_SECOND = {"step_s": 0.02, "sequence_s": 0, "context_token_s": 0, "prefill_token_s": 0}
INSTANT = TOKENS_50_A_SECOND | {"step_s": 0, "adapter_s": 0, "host_load_s": 0, "disk_load_s": 0}
STREAMED = ("generate_stream", "completions", "chat", "grpc")

_WORDS = "the of and a to in is it that was for on are with as his they be at one have this from or had by".split()  # noqa: SIM905


def words(count):
    """Each is one token. They are new every time, so that no cache helps."""
    return " ".join(random.choices(_WORDS, k=count))


def show(measure, value, unit, peer=None, peer_name="NGINX"):
    beside = "" if peer is None else f"   {peer_name} {peer:,.1f}   ratio {value / peer:.2f}"
    print(f"  {measure:62} {value:12,.{2 if value < 100 else 0}f} {unit}{beside}", flush=True)


def percentile(values, share):
    return sorted(values)[int(share * (len(values) - 1))]


def router_on(model, replicas, timing, settings=None, **config):
    return serving({"m": sim(model, replicas, engine_args=timing, **settings or {})}, echo_log=False, **config)


def cpu_s(*pids):
    """From the kernel's scheduler, to the nanosecond, for every thread."""
    files = (file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def rss_mb(pid):
    return psutil.Process(pid).memory_info().rss / 1e6


@contextmanager
def nginx(addresses, protocol="http"):
    """Tuned as a careful user would. Yields its process, which has a `port`."""
    port, servers = free_port(), "".join(f"server {address};" for address in addresses)
    http = 'proxy_pass http://pool; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;'
    listen, route = ("http2", "grpc_pass grpc://pool;") if protocol == "grpc" else ("", http)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(
            f"""daemon off; master_process off; pid {folder}/pid; error_log /dev/null;
            events {{ worker_connections 8192; }}
            http {{ access_log off; client_max_body_size 0; keepalive_requests 1000000;
              http2_max_concurrent_streams 4096;
              upstream pool {{ least_conn; {servers} keepalive 512; }}
              server {{ listen 127.0.0.1:{port} {listen} backlog=4096; location / {{ {route} }} }} }}"""
        )
        yield from _listening(["nginx", "-e", "stderr", "-c", f"{folder}/nginx.conf"], port)


@contextmanager
def bare_grpcio(address):
    """The least that any relay on our gRPC library can cost: it copies one request and its responses, unread."""
    port = free_port()
    program = f"""
import grpc, uvloop
SERVICE, METHOD = "inference.GRPCInferenceService", "ModelStreamInfer"
async def main():
    upstream = grpc.aio.insecure_channel("{address}").unary_stream(f"/{{SERVICE}}/{{METHOD}}")
    async def relay(_, context):
        async for message in upstream(await context.read()):
            await context.write(message)
    methods = {{METHOD: grpc.stream_stream_rpc_method_handler(relay)}}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)])
    server.add_insecure_port("127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()
uvloop.run(main())
"""
    yield from _listening([sys.executable, "-c", program], port)


def _listening(command, port):
    process = subprocess.Popen(command)
    process.port = port
    try:
        wait_for(lambda: _accepts(port), command[0])
        yield process
    finally:
        process.kill()
        process.wait()


def _accepts(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@dataclass
class Answer:
    sent_s: float = field(default_factory=time.monotonic)
    times_s: list = field(default_factory=list)  # of each read
    counts: list = field(default_factory=list)  # of the messages in each read
    whole: bool = False

    @property
    def messages(self):
        return sum(self.counts)

    def messages_between(self, start_s, end_s):
        return sum(count for time_s, count in zip(self.times_s, self.counts, strict=True) if start_s <= time_s < end_s)

    @property
    def first_s(self):
        return self.times_s[0] - self.sent_s

    @property
    def gaps_s(self):
        return [later - earlier for earlier, later in pairwise(self.times_s)]


def grpc_request(prompt, max_tokens, stream=True, model="m"):
    request = pb.ModelInferRequest(
        model_name=model, parameters={"triton_enable_empty_final_response": {"bool_param": True}}
    )
    inputs = ("text_input", "BYTES", prompt), ("max_tokens", "INT32", max_tokens), ("stream", "BOOL", stream)
    for name, datatype, value in inputs:
        add_input(request, name, datatype, [1, 1], pack(datatype, [value]))
    return request


def http_request(api, prompt, max_tokens, stream=True, model="m"):
    body, path = {"max_tokens": max_tokens, "stream": stream}, f"/v2/models/{model}/{api}"
    if api in ("completions", "chat"):
        path = "/v1/completions" if api == "completions" else "/v1/chat/completions"
        body |= {"model": model, "temperature": 0}
        body |= {"prompt": prompt} if api == "completions" else {"messages": [{"role": "user", "content": prompt}]}
    elif api == "infer":
        inputs = ("text_input", "BYTES", prompt), ("max_tokens", "INT32", max_tokens)
        body = {
            "inputs": [{"name": n, "datatype": kind, "shape": [1, 1], "data": [value]} for n, kind, value in inputs]
        }
    else:
        body["text_input"] = prompt
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


class _Http(asyncio.Protocol):
    def send(self, request):
        self.answer, self.done = Answer(), asyncio.get_running_loop().create_future()
        self._to_go, self._good = None, True
        self.transport.write(request)

    def connection_made(self, transport):
        self.transport, self.done = transport, None

    def data_received(self, data):
        if self.done.cancelled():
            return
        if self._to_go is None:
            head, _, data = data.partition(b"\r\n\r\n")
            _, sized, length = head.lower().partition(b"content-length: ")
            self._good, self._to_go = head.startswith(b"HTTP/1.1 200"), int(length.split()[0]) if sized else 1 << 60
        if data:
            self.answer.times_s.append(time.monotonic())
            self.answer.counts.append(data.count(b"data: "))
            self._good &= b'{"error"' not in data
            self._to_go -= len(data)
        if self._to_go <= 0 or data.endswith(b"\r\n0\r\n\r\n") or data == b"0\r\n\r\n":
            self.answer.whole = self._good
            self.done.set_result(None)

    def connection_lost(self, error):
        if self.done and not self.done.done():
            self.done.set_result(None)


class Client:
    """For one API of one address. Connections are kept, and used again."""

    def __init__(self, api, port, model="m"):
        self._api, self._port, self._model, self._idle = api, port, model, []
        if api.startswith("grpc"):
            self._channel = grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.max_receive_message_length", -1)])
            self._stream = self._channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
            self._unary = self._channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

    @classmethod
    def of(cls, router, api):
        return cls(api, router.listen["grpc_port" if api.startswith("grpc") else "http_port"])

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        if self._api.startswith("grpc"):
            return await self._channel.close()
        for connection in self._idle:
            connection.transport.close()

    async def ask(self, prompt, max_tokens, stream=True, model=None):
        if self._api.startswith("grpc"):
            return await self._ask_grpc(
                grpc_request(prompt, max_tokens, stream, model or self._model).SerializeToString()
            )
        request = http_request(self._api, prompt, max_tokens, stream, model or self._model)
        if self._idle:
            connection = self._idle.pop()
        else:
            _, connection = await asyncio.get_running_loop().create_connection(_Http, "127.0.0.1", self._port)
        connection.send(request)
        try:
            await connection.done
        finally:
            self._idle.append(connection) if connection.answer.whole else connection.transport.close()
        return connection.answer

    async def many(self, count, prompt_tokens, max_tokens, over_s=0.5, stream=True):
        """All must arrive whole."""

        async def one(index):
            await asyncio.sleep(over_s * index / count)
            return await self.ask(words(prompt_tokens), max_tokens, stream)

        answers = await asyncio.gather(*map(one, range(count)))
        assert all(answer.whole for answer in answers), "some answers failed"
        return answers

    async def _ask_grpc(self, request):
        answer, last = Answer(), b""
        with suppress(grpc.RpcError):
            if self._api == "grpc-unary":
                answer.whole = bool(await self._unary(request))
                answer.times_s.append(time.monotonic())
                return answer
            if self._api == "grpc-open":  # a stream is kept, and carries requests in turn
                opened = self._idle.pop() if self._idle else self._stream()
                await opened.write(request)
                while not answer.whole:
                    last = await opened.read()
                    answer.times_s.append(time.monotonic())
                    response = pb.ModelStreamInferResponse.FromString(last)
                    assert not response.error_message, response.error_message
                    answer.whole = response.infer_response.parameters["triton_final_response"].bool_param
                self._idle.append(opened)
                return answer
            async for last in self._stream(iter([request])):  # noqa: B007
                answer.times_s.append(time.monotonic())
            answer.counts = [1] * len(answer.times_s)
            answer.whole = not pb.ModelStreamInferResponse.FromString(last).error_message
        return answer
