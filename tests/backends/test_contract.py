"""What a client may count on, whatever serves it: our own workers, Triton servers or OpenAI servers, on one router."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection

import psutil
import pytest

from tests.support.openai_server import MockServer, answer
from tests.support.router import Response, serving, sim, wait_for
from tests.support.tritonserver import existing, triton_servers

LONG = 2000  # tokens: minutes of work for any of them
STEP_S = 0.05


class Kind:
    """Two workers of one model. `held` keeps the first from making a token; `kill` and `revive` act on it too."""

    def __init__(self, router, servers=()):
        self.router, self.servers = router, servers
        self.ids = [worker["id"] for worker in self.workers]

    @property
    def workers(self):
        return [worker for worker in self.router.workers if worker["model"] == self.model]

    def wait_for_loads(self, *loads):
        wait_for(lambda: tuple(worker["in_flight"] for worker in self.workers) == loads, f"loads of {loads}", 30)

    def call(self, prompt, tokens, stream):
        return "/v1/completions", {"model": self.model, "prompt": prompt, "max_tokens": tokens, "stream": stream}

    def piece(self, body):
        return body["choices"][0]["text"]

    def ask(self, prompt="Once", tokens=4, stream=False, worker=None):
        return self.router.post(*self.call(prompt, tokens, stream), {"x-router-worker": worker} if worker else {})

    def text(self, response):
        assert response.status == 200, response.body
        return "".join(self.piece(body) for body in response.events or [response.json])

    @contextmanager
    def begin(self, prompt, tokens, stream, worker=None):
        path, body = self.call(prompt, tokens, stream)
        with closing(HTTPConnection("127.0.0.1", self.router.listen["http_port"], timeout=90)) as connection:
            connection.request("POST", path, json.dumps(body), {"x-router-worker": worker} if worker else {})
            yield connection


class Own(Kind):
    model = "own"

    def call(self, prompt, tokens, stream):
        path, body = super().call(prompt, tokens, stream)
        return path, body | {"temperature": 0, "ignore_eos": True}

    def expected(self, prompt, tokens):
        """A simulated worker's tokens follow from the prompt, so one that is left alone gives the reference."""
        response = self.ask(prompt, tokens, worker=self.ids[1])
        assert response.json["usage"]["completion_tokens"] == tokens
        return self.text(response)

    def mistake(self, worker):
        return self.ask(tokens=-1, worker=worker)

    def assert_stopped(self, prompt):
        """Its batch has room for two, and the router now believes it empty."""
        with ThreadPoolExecutor(2) as threads:
            assert all(threads.map(lambda _: self.text(self.ask(worker=self.ids[0])), range(2), timeout=30))

    def wait_started(self):
        pass  # a job and its cancellation travel in order

    @contextmanager
    def held(self):
        process = psutil.Process(self.workers[0]["pid"])
        self._family = [process, *process.children(recursive=True)]
        for one in self._family:
            one.suspend()
        try:
            yield
        finally:
            for one in self._family:
                with suppress(psutil.NoSuchProcess):
                    one.resume()

    def kill(self):
        for one in self._family:
            with suppress(psutil.NoSuchProcess):
                one.kill()

    def revive(self):
        wait_for(lambda: self.workers[0]["restarts"], "the supervisor to replace it")


class Triton(Kind):
    model = "triton"

    def call(self, prompt, tokens, stream):
        route = "generate_stream" if stream else "generate"
        return f"/v2/models/ensemble/{route}", {"text_input": prompt, "max_tokens": tokens, "stream": stream}

    def piece(self, body):
        return body["text_output"]

    def expected(self, prompt, tokens):
        return "".join(f"t{index} " for index in range(tokens))

    def mistake(self, worker):
        return self.ask("refuse", worker=worker)

    def wait_started(self):
        """The model takes requests in order, so one that came later shows that the first has reached it."""
        self.text(self.ask(tokens=1, worker=self.ids[0]))

    def assert_stopped(self, prompt):
        wait_for(lambda: self.servers[0].events().count(f"cancelled {prompt}") == 2, "the model to stop", 30)

    @contextmanager
    def held(self):
        (hang := self.servers[0].folder / "hang").touch()
        try:
            yield
        finally:
            hang.unlink()

    def kill(self):
        self.servers[0].kill()

    def revive(self):
        self.servers[0].restart()


class OpenAi(Kind):
    model = "openai"

    def expected(self, prompt, tokens):
        return answer(prompt, tokens)

    def mistake(self, worker):
        self.servers[0].set(status=400)
        try:
            return self.ask(worker=worker)
        finally:
            self.servers[0].set(status=200)

    def wait_started(self):
        wait_for(lambda: self.servers[0].state["running"] == 2)

    def assert_stopped(self, prompt):
        wait_for(lambda: not self.servers[0].state["running"], "the server to stop", 30)

    @contextmanager
    def held(self):
        self.servers[0].set(hang=True)
        try:
            yield
        finally:
            if self.servers[0].process.poll() is None:
                self.servers[0].set(hang=False)

    def kill(self):
        self.servers[0].kill()

    def revive(self):
        self.servers[0].start()
        self.servers[0].set(step_s=STEP_S)


@pytest.fixture(scope="module")
def kinds(tiny_model):
    with ExitStack() as stack:
        mocks = [stack.enter_context(MockServer()) for _ in range(2)]
        tritons = stack.enter_context(triton_servers(start=False, models=["ensemble"], token_s=STEP_S))
        for server in tritons:
            server.start()
        models = {
            "own": sim(tiny_model, max_batch_size=2, engine_args={"step_s": STEP_S}),
            "triton": existing(tritons, max_batch_size=3),
            "openai": {"engine": "openai", "urls": [mock.url for mock in mocks], "max_batch_size": 3},
        }
        patient = {name: model | {"stall_s": 120, "prefill_stall_s": 120} for name, model in models.items()}
        router = stack.enter_context(serving(patient))  # or a worker that is held could be taken for hung
        for mock in mocks:
            mock.set(step_s=STEP_S)
        yield {kind.model: kind for kind in (Own(router), Triton(router, tritons), OpenAi(router, mocks))}


@pytest.fixture(params=["own", "triton", "openai"])
def kind(kinds, request):
    kind = kinds[request.param]
    kind.router.wait_ready()
    yield kind
    kind.router.wait_idle()


def whole(connection):
    response = connection.getresponse()
    return Response(response.status, response.headers, response.read())


@pytest.mark.parametrize("stream", [False, True])
def test_answers_are_whole_on_every_worker(kind, stream):
    for worker in kind.ids:
        response = kind.ask(stream=stream, worker=worker)
        assert (kind.text(response), response.worker) == (kind.expected("Once", 4), worker)


def test_requests_are_spread_over_the_workers(kind):
    with ExitStack() as stack:
        calls = [stack.enter_context(kind.begin(f"prompt {index}", LONG, True)) for index in range(4)]
        shares = Counter(stack.enter_context(call.getresponse()).headers["x-router-worker"] for call in calls)
    assert shares.keys() == set(kind.ids)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_lease_and_stops_the_work(kind, stream):
    prompt = f"leaving {stream}"
    with kind.begin(prompt, LONG, stream, kind.ids[0]), kind.begin(prompt, LONG, stream, kind.ids[0]):
        kind.wait_for_loads(2, 0)
        kind.wait_started()
    kind.wait_for_loads(0, 0)
    kind.assert_stopped(prompt)


def test_a_clients_mistake_counts_against_no_worker(kind):
    before, logged = kind.workers, len(kind.router.log)
    assert {kind.mistake(kind.ids[0]).status for _ in range(12)} == {400}
    for was, now in zip(before, kind.workers, strict=True):
        assert (now["state"], now["restarts"], now["error"]) == ("ready", was["restarts"], was["error"])
    assert "out of service" not in kind.router.log[logged:]
    assert kind.text(kind.ask(worker=kind.ids[0])) == kind.expected("Once", 4)


def test_a_drained_worker_finishes_its_work_and_gets_no_more(kind):
    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        with kind.held():
            running = stack.enter_context(kind.begin("Once", 4, False, kind.ids[0]))
            kind.wait_for_loads(1, 0)
            draining = thread.submit(kind.router.cli, "drain", kind.ids[0])
            wait_for(lambda: kind.workers[0]["state"] == "draining")
            assert {kind.ask(tokens=1).worker for _ in range(4)} == {kind.ids[1]}
            assert not draining.done()
        assert kind.text(whole(running)) == kind.expected("Once", 4)
        draining.result()
    kind.router.cli("drain", kind.ids[0], "--undo")
    assert kind.ask(tokens=1, worker=kind.ids[0]).status == 200


def test_unanswered_requests_outlive_a_killed_worker_and_it_serves_again_after_a_restart(kind):
    with ExitStack() as stack:
        with kind.held():
            # The other worker is full, so the next two can only go to the one that will die.
            with ExitStack() as busy:
                for _ in range(room := kind.workers[1]["max_batch_size"]):
                    busy.enter_context(kind.begin("busy", LONG, True, kind.ids[1]))
                kind.wait_for_loads(0, room)
                calls = [stack.enter_context(kind.begin("Once", 4, stream)) for stream in (False, True)]
                kind.wait_for_loads(2, room)
            kind.wait_for_loads(2, 0)
            kind.kill()
        for response in map(whole, calls):
            assert (kind.text(response), response.worker) == (kind.expected("Once", 4), kind.ids[1])
    kind.revive()
    kind.router.wait_ready()
    assert kind.text(kind.ask(worker=kind.ids[0])) == kind.expected("Once", 4)
