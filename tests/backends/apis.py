"""One greedy request through each client API, as a call that a test can leave open."""

import json
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection

from tests.support.triton import open_stream, parameter, texts

APIS = ("completions", "chat", "generate", "grpc")


@dataclass
class Call:
    events: object  # yields (text, worker), and raises Refused
    pieces: list = field(default_factory=list)
    worker: str | None = None  # the first to answer

    def begun(self):
        for text, worker in self.events:
            self.worker = worker
            self.pieces.append(text)
            if text:
                break
        return self

    @property
    def text(self):
        for text, worker in self.events:
            self.pieces.append(text)
            self.worker = self.worker or worker
        return "".join(self.pieces)


class Refused(Exception):
    """`status` is None where the answer had begun, or the API has no status."""

    def __init__(self, message, status=None):
        super().__init__(message)
        self.status = status


@contextmanager
def begin(router, api, model, prompt, tokens, stream=False, headers=None, request_id="1", **fields):
    """Leaving the block hangs up."""
    fields["max_tokens"] = tokens
    if api in ("generate", "grpc"):
        fields |= {"text_input": prompt, "stream": stream, "exclude_input_in_output": True}
    else:
        fields |= {"model": model, "stream": stream, "temperature": 0}
        fields |= {"prompt": prompt} if api == "completions" else {"messages": [{"role": "user", "content": prompt}]}
    if api == "grpc":
        with open_stream(router.grpc, headers) as responses:
            responses.send(request_id, model, {"enable_empty_final_response": True}, **fields)
            yield Call(_grpc_events(responses))
        return
    path = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}.get(api)
    path = path or f"/v2/models/{model}/generate{'_stream' * stream}"
    with closing(HTTPConnection("127.0.0.1", router.listen["http_port"], timeout=90)) as connection:
        connection.request("POST", path, json.dumps(fields), headers or {})
        yield Call(_http_events(connection, stream))


def _grpc_events(responses):
    while True:
        if isinstance(result := responses.next(), Exception):
            raise Refused(str(result))
        yield "".join(texts(result)) if result.get_response().outputs else "", parameter(result, "router_worker")
        if parameter(result, "triton_final_response"):
            return


def _http_events(connection, stream):
    with connection.getresponse() as response:
        if response.status != 200:
            raise Refused(response.read().decode(), response.status)
        for data in (line[6:] for line in response if line.startswith(b"data: {")) if stream else [response.read()]:
            if "error" in (body := json.loads(data)):
                raise Refused(str(body["error"]))
            choice = (body.get("choices") or [{}])[0]
            message = choice.get("delta") or choice.get("message") or {}
            text = body.get("text_output") or choice.get("text") or message.get("content") or ""
            yield text, response.headers["x-router-worker"]
