"""What `doctor` asks of a worker. A check raises SetupError if it fails, and may return a detail for the report."""

import json
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from router.cli.admin_client import AdminClient
from router.core.errors import SetupError

_PROMPT = "The capital of France is"
_PROMPT_TOKENS = 16  # at most
_LONG_TOKENS = 2200  # more than the router asks an engine for at once


class Refused(Exception):
    """The worker said that it cannot do this, which is no fault."""


@dataclass
class Client:
    url: str
    model: str
    admin: AdminClient

    def worker(self) -> dict[str, Any]:
        return dict(self.admin.call("GET", "status")["workers"][0])

    def longest(self, tokens: int) -> int:
        return min(tokens, int(self.worker()["max_seq_len"]) - _PROMPT_TOKENS)

    def events(self, **fields: Any) -> Iterator[dict[str, Any]]:
        """Of a streamed completion, greedy unless `fields` say otherwise."""
        body = {"model": self.model, "prompt": _PROMPT, "max_tokens": 16, "temperature": 0, "stream": True} | fields
        body |= {"cache_salt": str(time.time_ns()), "stream_options": {"include_usage": True}}
        request = urllib.request.Request(f"{self.url}/v1/completions", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                for line in response:
                    if line.startswith(b"data: {"):
                        _expect("error" not in (event := json.loads(line[6:])), f"the answer broke off: {event}")
                        yield event
        except urllib.error.HTTPError as error:
            message = json.load(error)["error"]["message"]
            raise (Refused if error.code == 400 else SetupError)(message) from error

    def text(self, **fields: Any) -> str:
        return "".join(choice["text"] for event in self.events(**fields) for choice in event["choices"])


def _greedy(client: Client) -> str:
    first, second = client.text(), client.text()
    _expect(bool(first) and first == second, f"it gave {first!r}, and then {second!r}")
    return f"{_PROMPT!r} goes on {first!r}"


def _seeds(client: Client) -> None:
    one, same, other = (client.text(temperature=1.5, seed=seed, ignore_eos=True) for seed in (1, 1, 2))
    _expect(one == same, f"one seed gave {one!r}, and then {same!r}")
    _expect(one != other, f"two seeds both gave {one!r}")


def _bad_words(client: Client) -> None:
    start = client.text(max_tokens=2, ignore_eos=True)
    _expect(client.text(max_tokens=2, ignore_eos=True, bad_words=[start]) != start, f"it still began with {start!r}")


def _bias_and_penalty(client: Client) -> None:
    forced = {"logit_bias": {"1000": 100}, "ignore_eos": True}
    one, eight = client.text(max_tokens=1, **forced), client.text(max_tokens=8, **forced)
    _expect(eight.count(one.strip()) >= 8, f"a bias of 100 for {one!r} gave {eight!r}")
    _expect(client.text(max_tokens=8, repetition_penalty=1000, **forced) != eight, "a penalty changed nothing")


def _logprobs(client: Client) -> None:
    events = client.events(logprobs=0, max_tokens=8, ignore_eos=True)
    scores = [each["logprobs"] for event in events for each in event["choices"] if each.get("logprobs")]
    values = [value for each in scores for value in each["token_logprobs"]]
    _expect(len(values) == 8 and all(-20 < value <= 0 for value in values), f"8 greedy tokens had {values}")


def _schema(client: Client) -> None:
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    form = {"type": "json_schema", "json_schema": {"schema": schema | {"additionalProperties": False}}}
    text = client.text(response_format=form, max_tokens=100)
    _expect("".join(text.split()) in ('{"city":"Paris"}', '{"city":"Rome"}'), f"it gave {text!r}")


def _long_answer(client: Client) -> str:
    start_s, count = time.monotonic(), client.longest(_LONG_TOKENS)
    _expect_whole(client.events(max_tokens=count, ignore_eos=True), count)
    return f"{count} tokens, at {1000 * (time.monotonic() - start_s) / count:.1f} ms each"


def _under_load(client: Client) -> str:
    findings = client.admin.call("POST", "verify", {})["findings"]
    # One that names no worker is about an adapter's files, and not about the install.
    faults = [each["message"] for each in findings if each["worker"]]
    _expect(not faults, "; ".join(faults[:3]))
    return "; ".join(each["message"] for each in findings[:3])


def _killed_rank(client: Client) -> str:
    before, count = client.worker(), client.longest(500)
    events, worker = client.events(max_tokens=count, ignore_eos=True), psutil.Process(before["pid"])
    next(events)
    # A rank is the largest process. It is this command's own, by way of the router that it started.
    max(worker.children(recursive=True) or [worker], key=lambda process: process.memory_info().rss).kill()
    start_s = time.monotonic()
    _expect_whole(events, count)
    client.text()  # the first answer may have ended before the kill
    _expect(client.worker()["pid"] != before["pid"], "the worker was not replaced")
    return f"in {time.monotonic() - start_s:.0f} s"


def _expect_whole(events: Iterator[dict[str, Any]], count: int) -> None:
    *_, last = events
    _expect((made := last["usage"]["completion_tokens"]) == count, f"the answer ended after {made} tokens of {count}")


def _expect(met: bool, otherwise: str) -> None:
    if not met:
        raise SetupError(otherwise)


CHECKS: dict[str, Callable[[Client], str | None]] = {
    "greedy answers repeat": _greedy,
    "seeds repeat, and differ": _seeds,
    "bad words are avoided": _bad_words,
    "logit bias and penalties apply": _bias_and_penalty,
    "log probabilities are given": _logprobs,
    "a JSON schema is followed": _schema,
    "a long answer is whole": _long_answer,
    "answers under load equal those alone": _under_load,
    "an answer survives a killed rank": _killed_rank,
}
