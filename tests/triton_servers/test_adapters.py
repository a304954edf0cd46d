"""The servers' model keeps two adapters, and marks each token with its adapter's first weight."""

import shutil
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file
from tritonclient.grpc import service_pb2 as pb

from router.backends.triton.lora import with_weights
from router.core.errors import RequestError
from router.protocols.tensors import raw_inputs, unpack
from tests.support.files import write_adapter
from tests.support.router import serving, sim
from tests.support.tritonserver import existing
from tests.triton_servers.wire import inline, llm, run, stream, text, tokens, worker

NOT_CACHED = "LoRA task {} not found in cache. Please send LoRA weights with request"


def answer(address, metadata=None, **values):
    messages = run(address, llm("r", tokens=1, **values), metadata=metadata)["r"]
    return messages[0].error_message or text(messages)


def test_weights_once_and_then_a_thousand_requests_by_id(servers, router):
    with stream(router.grpc) as opened:
        opened.send(*(llm(f"first {task}", tokens=1, **inline(task, task)) for task in range(1, 6)))
        for start in range(0, 1000, 20):
            names = range(start, start + 20)
            opened.send(*(llm(str(name), tokens=1, lora_task_id=1 + name // 4 % 5) for name in names))
            opened.read_until(*map(str, names))
        got = opened.finish()
    assert [text(got[str(name)]) for name in range(1000)] == [f"w{1 + name // 4 % 5}:0 " for name in range(1000)]
    assert len({worker(messages[0]) for messages in got.values()}) == 2


def test_weights_are_not_sent_again_while_the_server_has_them(servers, router):
    here = [("x-router-worker", router.workers[0]["id"])]
    assert answer(router.grpc, here, **inline(20, 20)) == "w20:0 "
    before = servers[0].events()
    assert answer(router.grpc, here, **inline(20, 20)) == answer(router.grpc, here, lora_task_id=20) == "w20:0 "
    assert servers[0].events() == before


def test_new_weights_under_an_old_id_are_used(router):
    assert [answer(router.grpc, **inline(30, value)) for value in (1, 2)] == ["w1:0 ", "w2:0 "]
    for one in router.workers:
        assert answer(router.grpc, [("x-router-worker", one["id"])], lora_task_id=30) == "w2:0 "


def test_requests_wait_for_a_full_cache(servers, router):
    before = sum(server.events().count("full") for server in servers)
    got = run(router.grpc, *(llm(str(task), tokens=60, **inline(task, task)) for task in range(40, 48)))
    assert {name: text(got[name]) for name in got} == {str(task): tokens(60, f"w{task}:") for task in range(40, 48)}
    assert sum(server.events().count("full") for server in servers) > before


def test_an_id_that_one_server_was_given_directly_is_found(servers, router):
    for task, server in enumerate(servers, 50):
        assert answer(server.grpc, **inline(task, task)) == answer(router.grpc, lora_task_id=task) == f"w{task}:0 "
    assert NOT_CACHED.format(59) in answer(router.grpc, lora_task_id=59)


def test_a_dropped_id_never_falls_back_to_what_a_server_was_given_directly(servers):
    with serving({"llm": existing(servers[:1], adapters={"store_limit_gib": 30_000 / 2**30})}) as small:
        for task_id in range(70, 74):
            large = inline(task_id, 2) | {"lora_weights": np.full((1, 1, 6000), task_id, "float16")}
            assert answer(small.grpc, **large) == f"w{task_id}:0 "
        assert answer(servers[0].grpc, **inline(70, 1)) == "w1:0 "
        assert NOT_CACHED.format(70) in answer(small.grpc, lora_task_id=70)


def test_weights_without_an_id_never_get_the_base_model(router):
    values = inline(1, 1)
    del values["lora_task_id"]
    assert "needs a 'lora_task_id'" in answer(router.grpc, **values)
    assert router.generate(lora_name="nope").status == 404


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    write_adapter(folder / "poet", tiny_model, 1, modules=["q_proj"])
    shutil.copytree(folder / "poet", folder / "secret")
    return folder


@pytest.fixture(scope="module")
def keyed(servers, folders):
    keys = [{"key": f"key-of-{tenant}", "tenant": tenant, "adapters": ["poet", "task-*"]} for tenant in "ab"]
    with serving({"pool": existing(servers, adapters={"dir": str(folders)})}, keys=keys) as router:
        yield router


A, B = ([("x-api-key", f"key-of-{tenant}")] for tenant in "ab")


def test_folder_adapters_are_converted(keyed, folders):
    saved = load_file(folders / "poet/adapter_model.safetensors")
    wanted = f"w{np.float16(saved[min(saved)].flat[0]):g}:0 "
    assert answer(keyed.grpc, A, model="poet") == answer(keyed.grpc, A, lora_name="poet") == wanted
    assert keyed.generate(lora_name="poet", max_tokens=1, headers=dict(A)).json["text_output"] == wanted
    assert "may not use" in answer(keyed.grpc, A, lora_name="secret")
    assert "secret" not in keyed.post("/v2/repository/index", {}, dict(A)).body.decode()


def test_another_routers_alias_is_no_way_to_its_ids(tiny_model, tmp_path):
    write_adapter(tmp_path / "7", tiny_model, 1)
    with (
        serving({"llama": sim(tiny_model, 1, aliases=["other"], adapters={"dir": str(tmp_path)})}, wait=False) as host,
        serving({"hosts": existing([host])}, keys=[{"key": "key-of-a", "tenant": "a"}]) as front,
    ):
        assert host.text(model="other", lora_task_id=7) != front.text(model="other", headers=dict(A))
        assert answer(front.grpc, A, model="other", lora_task_id=7) == NOT_CACHED.format(7)


def test_a_tenant_cannot_reach_anothers_weights(servers, keyed):
    here = [("x-router-worker", keyed.workers[0]["id"])]
    assert answer(keyed.grpc, A + here, **inline(1, 61)) == "w61:0 "
    upstream_id = int(servers[0].events()[-1].removeprefix("weights "))
    assert answer(servers[0].grpc, lora_task_id=upstream_id) == "w61:0 "
    for guess in (1, upstream_id):
        assert answer(keyed.grpc, B + here, lora_task_id=guess) == NOT_CACHED.format(guess)
    assert answer(keyed.grpc, B + here, **inline(1, 62)) == "w62:0 "
    assert answer(keyed.grpc, A + here, lora_task_id=1) == "w61:0 "


@pytest.mark.parametrize("batch", [(), (1,), (3,)])
def test_weights_are_attached_to_every_row_with_one_copy(batch):
    weights, config = np.random.default_rng(0).normal(size=(2, 1 << 19)).astype("f2"), np.arange(6).reshape(2, 3)
    tracemalloc.start()
    message = with_weights(llm("r").SerializeToString(), weights, config, batch)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.25 * len(message)
    sent = {tensor.name: unpack(tensor, raw) for tensor, raw in raw_inputs(pb.ModelInferRequest.FromString(message))}
    for name, values in (("lora_weights", weights), ("lora_config", config)):
        assert np.array_equal(sent[name], np.broadcast_to(values, batch + values.shape))
    assert sent["text_input"].item() == b"hi"


def test_a_batch_too_large_for_a_message_is_refused_before_it_is_built():
    with pytest.raises(RequestError, match="1024 rows"):
        with_weights(b"", np.zeros((1, 1 << 20), "f2"), np.array([[1, 0, 2]]), (1024,))


def test_an_adapter_named_in_a_parameter_never_gets_the_base_model(keyed):
    """`generate` makes a parameter of any field that is no input of the model."""

    def ask(name):
        return keyed.post("/v2/models/echo/generate", {"data": [1], "lora_name": name}, dict(A))

    assert [ask(name).status for name in ("poet", "secret", "task-of-the-servers")] == [400, 403, 200]
    assert "as an input" in answer(keyed.grpc, A, parameters={"lora_name": "poet"})


@pytest.mark.parametrize("parameters", [{"lora_name": "theirs"}, {"lora_id": 1}, {"adapter_id": "theirs"}])
def test_a_parameter_that_tensorrt_llm_would_ignore_is_refused(router, parameters):
    before = router.refusals()
    assert "would ignore" in answer(router.grpc, parameters=parameters)
    assert router.refusals() == before + 1


def test_a_path_is_no_way_past_a_keys_list_of_adapters(keyed):
    assert "only some adapters" in answer(keyed.grpc, A, lora_name="poet", lora_id=1, lora_path="/adapters/secret")
