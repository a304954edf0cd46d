"""What a client may count on, for every pair of client API and backend, on one router.

The backends are our own workers, real Triton servers, and two more routers as OpenAI servers. On each of them a token
depends on all the tokens before it, so a gap, a repeat or a wrong resume changes the text.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice, product

import psutil
import pytest

from tests.backends.apis import APIS, Refused, begin
from tests.support.router import serving, sim, wait_for
from tests.support.triton import open_stream, parameter
from tests.support.triton_llm import ToyModel, llm_servers
from tests.support.tritonserver import existing

LONG = 1500  # tokens: half a minute of work for any of them
STEP_S = 0.02
ROOM = 8  # requests at once on one worker


class Backend:
    """Two workers of one model. `held` keeps the first from making a token; `kill` and `revive` act on it too."""

    def __init__(self, router, servers=()):
        self.router, self.servers = router, servers
        self.ids = [worker["id"] for worker in self.workers]

    @property
    def workers(self):
        return [worker for worker in self.router.workers if worker["model"] == self.name]

    def wait_for_loads(self, *loads):
        wait_for(lambda: tuple(worker["in_flight"] for worker in self.workers) == loads, f"loads of {loads}", 30)

    def begin(self, api, prompt="Once", tokens=4, stream=False, worker=None, headers=None, **fields):
        headers = (headers or {}) | ({"x-router-worker": worker} if worker else {})
        return begin(self.router, api, self.model, prompt, tokens, stream, headers, **fields)

    def ask(self, *arguments, **options):
        """Returns the text, and the worker that gave it."""
        with self.begin(*arguments, **options) as call:
            return call.text, call.worker

    def resumes(self, api):
        return True

    @contextmanager
    def held(self):
        self._family = self.processes()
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


class Local(Backend):
    name = model = "local"

    def processes(self):
        process = psutil.Process(self.workers[0]["pid"])
        return [process, *process.children(recursive=True)]

    def expected(self, prompt, tokens):
        return self.ask("completions", prompt, tokens, worker=self.ids[1])[0]

    @contextmanager
    def stopping_a_batch(self):
        """Had they gone on, the engine would have no room for another for half a minute."""
        yield
        assert self.ask("completions", worker=self.ids[0], headers={"x-router-timeout": "20"})[0]

    def revive(self):
        wait_for(lambda: self.workers[0]["restarts"], "the supervisor to replace it")


class OpenAi(Backend):
    name = model = "openai"

    def processes(self):
        return [psutil.Process(self.servers[0].process.pid), *self.servers[0].descendants()]

    def expected(self, prompt, tokens):
        return self.servers[1].text(prompt, max_tokens=tokens)

    @contextmanager
    def stopping_a_batch(self):
        yield
        wait_for(lambda: not self.servers[0].workers[0]["in_flight"], "the server to stop", 20)

    def revive(self):
        self.servers[0].process.wait()
        self.servers[0].start()


class Triton(Backend):
    name, model = "triton", "tensorrt_llm_bls"

    def resumes(self, api):
        """Its text models give a Triton client no token ids."""
        return api in ("completions", "chat")

    def expected(self, prompt, tokens):
        return self.toy.text(prompt, tokens)

    @contextmanager
    def stopping_a_batch(self):
        before = self.servers[0].events().count("cancelled")
        yield
        wait_for(lambda: self.servers[0].events().count("cancelled") >= before + ROOM, "the model to stop", 20)

    @contextmanager
    def held(self):
        self.servers[0].hold()
        try:
            yield
        finally:
            self.servers[0].release()

    def kill(self):
        self.servers[0].kill()

    def revive(self):
        self.servers[0].restart()


@pytest.fixture(scope="module")
def backends(tiny_model):
    def simulated(replicas):
        return sim(tiny_model, replicas, max_batch_size=ROOM, engine_args={"step_s": STEP_S})

    with ExitStack() as stack:
        routers = [stack.enter_context(serving({"behind": simulated(1)}, wait=False)) for _ in range(2)]
        tritons = stack.enter_context(llm_servers(tiny_model, layout="bls", token_s=STEP_S))
        models = {
            "local": simulated(2),
            "triton": existing(tritons, max_batch_size=ROOM),
            "openai": {"engine": "openai", "urls": [one.url for one in routers], "max_batch_size": ROOM},
        }
        models["openai"]["tokenizer"] = str(tiny_model)  # or a server that is held could be asked to tokenize
        patient = {name: model | {"stall_s": 120, "prefill_stall_s": 120} for name, model in models.items()}
        router = stack.enter_context(serving(patient))  # or a worker that is held could be taken for hung
        found = {one.name: one for one in (Local(router), Triton(router, tritons), OpenAi(router, routers))}
        found["triton"].toy = ToyModel(tiny_model)
        yield found


@pytest.fixture(params=["local", "triton", "openai"])
def backend(backends, request):
    backend = backends[request.param]
    backend.router.wait_ready()
    yield backend
    backend.router.wait_idle()


every_api = pytest.mark.parametrize("api", APIS)


@every_api
def test_every_worker_gives_the_models_own_answer(backend, api):
    answers = [backend.ask(api, tokens=6, worker=worker) for worker in backend.ids]
    assert [worker for _, worker in answers] == backend.ids
    assert answers[0][0] == answers[1][0] != ""
    if api != "chat":  # whose prompt has a template around it
        assert answers[0][0] == backend.expected("Once", 6)


@every_api
def test_a_stream_joins_to_the_whole_answer(backend, api):
    prompt = "Say «one two three four five six seven»"  # Triton's text models would split the toy's wide characters
    assert backend.ask(api, prompt, 6, stream=True)[0] == backend.ask(api, prompt, 6)[0] != ""


@every_api
def test_a_request_is_logged_under_its_id_with_its_tokens(backend, api):
    name = f"{backend.name}-{api}"
    backend.ask(api, tokens=5, stream=True, headers={"x-request-id": name}, request_id=name)
    [record] = wait_for(lambda: [one for one in backend.router.why(name) if one["outcome"] != "running"])
    assert (record["outcome"], record["model"], record["output_tokens"]) == ("ok", backend.name, 5)


@every_api
def test_requests_are_spread_over_the_workers(backend, api):
    with ExitStack() as stack:
        calls = [stack.enter_context(backend.begin(api, f"prompt {index}", LONG, True)) for index in range(ROOM + 1)]
        assert {call.begun().worker for call in calls} == set(backend.ids)


@every_api
def test_a_client_that_leaves_frees_its_lease_and_stops_the_work(backend, api):
    with backend.stopping_a_batch():
        with ExitStack() as stack:
            for count in range(1, ROOM + 1):
                call = stack.enter_context(backend.begin(api, "Once", LONG, count > 2, backend.ids[0]))
                backend.wait_for_loads(count, 0)
                if count > 2:  # so the two unstreamed ones have reached the engine too
                    call.begun()
        backend.wait_for_loads(0, 0)


@every_api
def test_a_clients_mistake_is_told_to_it_and_counts_against_no_worker(backend, api):
    before, logged = backend.workers, len(backend.router.log)
    for _ in range(6):
        with pytest.raises(Refused):
            backend.ask(api, "word " * 5000, worker=backend.ids[0])
    for was, now in zip(before, backend.workers, strict=True):
        assert (now["state"], now["restarts"], now["error"]) == ("ready", was["restarts"], was["error"])
    assert "out of service" not in backend.router.log[logged:]
    assert backend.ask(api, worker=backend.ids[0])[0]


@every_api
def test_an_unknown_adapter_is_refused_and_not_answered_by_the_base_model(backend, api):
    with pytest.raises(Refused, match=r"adapter|lora_name"):
        backend.ask(api, lora_name="absent")


@every_api
def test_a_deadline_ends_a_request(backend, api):
    with pytest.raises(Refused, match="deadline") as refusal:
        backend.ask(api, tokens=LONG, headers={"x-router-timeout": "0.2"})
    assert refusal.value.status == (None if api == "grpc" else 504)


def test_a_drained_worker_finishes_its_work_and_gets_no_more(backend):
    first, second = backend.ids
    for api in APIS:  # a first request may ask the server something before it runs, and a held one does not answer
        backend.ask(api, worker=first)
    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        with backend.held():
            calls = {api: stack.enter_context(backend.begin(api, worker=first)) for api in APIS}
            backend.wait_for_loads(len(APIS), 0)
            draining = thread.submit(backend.router.cli, "drain", first)
            wait_for(lambda: backend.workers[0]["state"] == "draining")
            others = {api: backend.ask(api) for api in APIS}
            assert not draining.done()
        assert {api: (call.text, second) for api, call in calls.items()} == others
        draining.result()
    backend.router.cli("drain", first, "--undo")
    assert backend.ask("completions", worker=first)[1] == first


def test_answers_outlive_a_killed_worker_and_it_serves_again_after_a_restart(backend):
    """A stream that has begun goes on exactly where its token ids can be had, and ends with an error elsewhere."""
    (first, second), tokens = backend.ids, 150
    kinds = list(product(APIS, (False, True)))
    with ExitStack() as stack:
        backend.router.cli("drain", second)
        calls = [stack.enter_context(backend.begin(api, "Once", tokens, stream)) for api, stream in kinds]
        for call, (_, stream) in zip(calls, kinds, strict=True):
            assert not stream or call.begun().worker == first
        with backend.held():
            backend.wait_for_loads(len(kinds), 0)
            backend.router.cli("drain", second, "--undo")
            backend.kill()
        got = {}
        for call, (api, stream) in zip(calls, kinds, strict=True):
            if stream and not backend.resumes(api):
                with pytest.raises(Refused, match="cannot be continued"):
                    print(call.text)
            else:
                got[api, stream] = call.text
    with ThreadPoolExecutor(len(APIS)) as threads:
        expected = dict(zip(APIS, threads.map(lambda api: backend.ask(api, "Once", tokens)[0], APIS), strict=True))
    assert got == {(api, stream): expected[api] for api, stream in got}
    backend.revive()
    backend.router.wait_ready()
    assert [backend.ask(api, worker=first)[1] for api in APIS] == [first] * len(APIS)


def test_a_triton_clients_stream_of_token_ids_outlives_a_killed_triton_unless_a_penalty_would_differ(backends):
    backend = backends["triton"]
    router, prompt, first = backend.router, backend.toy.encode("Once"), backend.servers[0]
    inputs = {"input_ids": prompt, "input_lengths": len(prompt), "request_output_len": 12, "streaming": True}
    router.wait_ready()
    router.cli("drain", backend.ids[1])
    first.hold(5)
    with open_stream(router.grpc) as plain, open_stream(router.grpc) as penalised:
        plain.send("1", "tensorrt_llm", return_log_probs=False, **inputs)
        penalised.send("2", "tensorrt_llm", presence_penalty=0.5, **inputs)
        begun, _ = ([stream.next() for _ in range(5)] for stream in (plain, penalised))
        router.cli("drain", backend.ids[1], "--undo")
        first.kill()
        results = begun + plain.collect()["1"]
        assert "cannot be continued" in str(penalised.next())
    first.release()
    first.restart()
    ids = [token for result in results for token in result.as_numpy("output_ids").flat]
    assert ids == [token for token, _ in islice(backend.toy.tokens(prompt), 12)]
    assert parameter(results[-1], "router_worker") == backend.ids[1]
