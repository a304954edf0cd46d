"""A server in a thread that takes any route, keeps each request as it came, and answers as a test tells it."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from email import policy
from email.message import Message
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.openai_server import BASE, OWNERS
from tests.support.router import free_port

CUT = object()  # in a stream: the connection closes here
EVENTS = "text/event-stream"


@dataclass
class Seen:
    method: str
    path: str
    headers: Message
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def form(self):
        """Its parts as (name, file name, content), by another parser than the router's."""
        head = f"content-type: {self.headers['content-type']}\r\n\r\n".encode()
        parts = BytesParser(policy=policy.HTTP).parsebytes(head + self.body).iter_parts()
        return [(p["content-disposition"].params["name"], p.get_filename(), p.get_payload(decode=True)) for p in parts]


@dataclass
class Answer:
    """A list as its `body` is sent in chunks. A threading.Event in the list is waited for."""

    body: bytes | list = b'{"ok":true}'
    content_type: str = "application/json"
    status: int = 200


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        answer = self.server.answer_to(Seen(self.command, self.path, self.headers, body))
        with suppress(OSError):
            self.send_response(answer.status)
            self.send_header("content-type", answer.content_type)
            if "origin" in self.headers:  # as a server that allows every page does
                self.send_header("access-control-allow-origin", "*")
                self.send_header("access-control-allow-methods", "THEIRS")
            self.send_body(answer.body)

    do_GET = do_POST = do_PUT = do_DELETE = do_OPTIONS = serve

    def send_body(self, body):
        whole = isinstance(body, bytes)
        self.send_header(*(("content-length", len(body)) if whole else ("transfer-encoding", "chunked")))
        self.end_headers()
        for piece in [body] if whole else [*body, b""]:
            if piece is CUT:
                self.close_connection = True
                return
            if isinstance(piece, threading.Event):
                piece.wait(60)
            else:
                self.wfile.write(piece if whole else b"%x\r\n%b\r\n" % (len(piece), piece))

    def log_message(self, *_):
        pass


class RecordingServer(ThreadingHTTPServer):
    def __init__(self, dialect="vllm", adapters=(), lists_models=True):
        super().__init__(("127.0.0.1", free_port()), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        cards = [{"id": f"{dialect}-{BASE}", "max_model_len": 4096}]
        self.base = cards[0]["id"]
        cards += [{"id": name, "parent": self.base} for name in adapters if dialect != "llama.cpp"]
        listing = {"data": [card | {"owned_by": OWNERS[dialect]} for card in cards]}
        files = [{"id": number, "path": f"{name}.gguf"} for number, name in enumerate(adapters)]
        self._pages = {"/health": {}, "/ready": {}, "/lora-adapters": files}
        self._pages |= {"/v1/models": listing} if lists_models else {}
        self.reset()

    def reset(self):
        self.seen, self.answers = [], {}  # by path

    def answer_to(self, request):
        if request.method == "GET" and request.path in self._pages:
            return Answer(json.dumps(self._pages[request.path]).encode())
        if not (request.headers["user-agent"] or request.headers["origin"]):  # the router's own question
            return Answer(status=404 if request.method == "GET" else 200)
        self.seen.append(request)
        return self.answers.get(request.path, Answer())

    def handle_error(self, *_):
        pass  # the router hangs up whenever it likes

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
