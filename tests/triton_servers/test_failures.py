import signal

import pytest

from tests.support.router import alive, serving, wait_for
from tests.support.tritonserver import existing, triton_servers
from tests.triton_servers.wire import echo, inline, llm, output, request, run, stream, text, tokens, worker


@pytest.fixture(scope="module")
def pair(servers):
    """A server that has only `ensemble` and will be harmed, beside one that has every model."""
    with (
        triton_servers(1, models=["ensemble"]) as (victim,),
        serving({"pool": existing([victim, servers[0]], stall_s=2)}) as router,
    ):
        yield victim, router


@pytest.fixture
def victim(pair):
    pair[1].wait_ready()
    return pair[0]


@pytest.fixture
def router(pair):
    return pair[1]


def on_victim(router):
    return {"router_worker": router.workers[0]["id"]}


def victim_is_out(router):
    return router.workers[0]["state"] != "ready"


def all_succeed(router, count=8):
    got = run(router.grpc, *(llm(str(index), tokens=10) for index in range(count)))
    return [text(messages) for messages in got.values()] == [tokens(10)] * count


def test_a_model_goes_only_to_the_servers_that_have_it(victim, router):
    got = run(router.grpc, *(echo(str(index), sleep_ms=10) for index in range(6)))
    assert {worker(messages[0]) for messages in got.values()} == {router.workers[1]["id"]}


def test_errors_and_slow_answers_do_not_count_against_a_server(victim, router):
    (victim.folder / "hold").touch()
    forged = request("ensemble", "Stub process 'a' is not healthy.", on_victim(router), text_input="hi")
    with stream(router.grpc) as opened:
        opened.send(llm("late", "wait", parameters=on_victim(router)), echo("slow", sleep_ms=3000), forged)
        opened.send(*(llm(f"bad {index}", "fail", parameters=on_victim(router)) for index in range(20)))
        opened.read_until("slow")
        (victim.folder / "hold").unlink()
        got = opened.finish()
    assert text(got["late"]) == tokens(3) and output(got["slow"][0].infer_response, "data_out")
    assert "out of service" not in router.log


def test_only_answers_that_had_begun_fail_when_a_server_is_killed(victim, router):
    (victim.folder / "hold").touch()
    with stream(router.grpc) as opened:
        begun = [f"begun {index}" for index in range(6)]
        opened.send(*(llm(name, tokens=400) for name in begun))
        opened.read_until(*begun)
        opened.send(*(llm(f"silent {index}", "wait") for index in range(10)))
        doomed = {name for name in begun if worker(opened.got[name][0]) == router.workers[0]["id"]}
        wait_for(lambda: router.workers[0]["in_flight"] > len(doomed))
        victim.kill()
        opened.send(llm("after"))
        got = opened.finish()
    assert doomed and {name for name, messages in got.items() if messages[-1].error_message} == doomed
    for name in got.keys() - doomed:
        assert text(got[name]) == tokens(400 if name in begun else 3)
    assert len(got) == 17
    (victim.folder / "hold").unlink()
    victim.restart()


def test_a_request_that_was_moved_to_a_server_that_dies_goes_back(servers, victim):
    (victim.folder / "hold").touch()
    with (
        serving({"pool": existing([victim, servers[0]], max_batch_size=3)}, queue={"no_worker_s": 1}) as router,
        stream(router.grpc) as opened,
    ):
        first, second = ({"router_worker": one["id"]} for one in router.workers)
        with stream(router.grpc) as crowding:  # two adapters fill the other server's cache
            crowding.send(*(llm(str(n), tokens=100_000, parameters=second, **inline(n, n)) for n in (81, 82)))
            crowding.read_until("81", "82")
            with stream(router.grpc) as busy:
                busy.send(*(llm(str(n), tokens=100_000, parameters=first) for n in range(3)))
                busy.read_until(*"012")
                refusals = servers[0].events().count("full")
                opened.send(llm("moved", "wait", **inline(83, 83)))
                wait_for(lambda: servers[0].events().count("full") > refusals and router.status()["queued"])
            wait_for(lambda: any(event.startswith("weights") for event in victim.events()))
        victim.kill()
        (victim.folder / "hold").unlink()
        moved = opened.finish()["moved"]
        victim.restart()
    assert text(moved) == tokens(3, "w83:"), moved[-1].error_message


def test_a_server_that_shuts_down_finishes_its_streams(victim, router):
    with stream(router.grpc) as opened:
        opened.send(llm("long", tokens=300, parameters=on_victim(router)))
        opened.read()
        victim.process.terminate()
        assert all(all_succeed(router) for _ in range(5))
        assert text(opened.finish()["long"]) == tokens(300)
    wait_for(lambda: victim_is_out(router))
    victim.restart()


def test_a_server_whose_model_process_died_stays_out(victim, router):
    for stub in victim.stubs():
        stub.kill()
    assert all_succeed(router)
    assert victim_is_out(router) and "is not healthy" in router.log
    assert all(all_succeed(router) and victim_is_out(router) for _ in range(10))
    victim.restart()


def test_a_frozen_server_is_taken_out_and_comes_back(victim, router):
    victim.process.send_signal(signal.SIGSTOP)
    try:
        assert all_succeed(router) and victim_is_out(router)
    finally:
        victim.process.send_signal(signal.SIGCONT)
    router.wait_ready()


def test_a_server_whose_streams_stop_is_out_until_it_generates(victim, router):
    with stream(router.grpc) as opened:
        opened.send(llm("hung", tokens=100_000, parameters=on_victim(router)))
        opened.read()
        (victim.folder / "hang").touch()
        assert "no progress for 2 s" in opened.finish()["hung"][-1].error_message
    assert all(all_succeed(router) and victim_is_out(router) for _ in range(10))
    (victim.folder / "hang").unlink()
    router.wait_ready()


def test_the_supervisor_starts_and_replaces_real_servers():
    with triton_servers(1, start=False, models=["ensemble"]) as (template,):
        command = template.command("{port}", "{http_port}")
        with serving({"llama": {"engine": "triton", "command": command, "replicas": 1, "env": template.env}}) as router:
            assert router.text(model="llama") == tokens(8)
            (stub,) = (one for one in router.descendants() if one.name().startswith("triton_python"))
            server = stub.parent()
            stub.kill()
            assert router.text() == tokens(8)
            assert router.workers[0]["restarts"] == 1 and not alive(server)
