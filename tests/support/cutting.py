"""Cuts a real server's stream at a chosen event, and sums up a streamed chat so that two can be compared."""

import threading
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Proxy(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0))) or None
        request = urllib.request.Request(self.server.target + self.path, body, {"content-type": "application/json"})
        try:
            response = urllib.request.urlopen(request)
        except urllib.error.HTTPError as error:
            response = error
        with response, suppress(ConnectionError):
            self.send_response(response.status)
            self.send_header("content-type", kind := response.headers.get("content-type", ""))
            self.end_headers()
            lines = None
            if "event-stream" in kind and self.server.cut_after is not None:
                lines, self.server.cut_after = 2 * self.server.cut_after, None
            for number, line in enumerate(response):
                # A busy server puts several tokens in one event, so its last one may come before the count is reached.
                if lines is not None and (number == lines or b'"finish_reason":"' in line):
                    break
                self.wfile.write(line)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def cutting(target):
    """A proxy with a `url`. Set its `cut_after`, and it hangs up after that many events of the next stream."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Proxy) as proxy:
        proxy.target, proxy.url, proxy.cut_after = target, f"http://127.0.0.1:{proxy.server_port}", None
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def gist_of(response):
    """All that a client makes of it, except the ids that the server chose. It must have one, and one for each call."""
    events = response.events
    assert response.body.endswith(b"[DONE]\n\n") and "error" not in events[-1], response.body[-500:]
    assert len({event["id"] for event in events}) == 1
    choices = [choice for event in events for choice in event["choices"]]
    deltas, calls = [choice["delta"] for choice in choices], {}
    for call in (call for delta in deltas for call in delta.get("tool_calls") or ()):
        assert ("id" in call) == ("name" in call["function"]) == (call["index"] not in calls)
        name, arguments = calls.get(call["index"]) or (call["function"]["name"], "")
        calls[call["index"]] = name, arguments + call["function"].get("arguments", "")
    logprobs = [choice["logprobs"] for choice in choices if choice.get("logprobs")]
    usage = events[-1].get("usage") or {}
    return {
        **{kind: "".join(delta.get(kind) or "" for delta in deltas) for kind in ("role", "reasoning", "content")},
        "calls": calls,
        "finishes": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        "ids": [token for choice in choices for token in choice.get("token_ids") or ()],
        "logprobs": [t for one in logprobs for t in one.get("tokens") or (e["token"] for e in one["content"])],
        "usage": (usage.get("prompt_tokens"), usage.get("completion_tokens")),
    }
