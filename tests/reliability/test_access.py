"""Keys, the admin token, TLS, and what stays out of the log."""

import json
import ssl
import stat

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpcclient
import trustme
from tritonclient.utils import InferenceServerException

from tests.support.files import write_adapter
from tests.support.router import http, serving, sim, wait_for
from tests.support.triton import open_stream, tensors, texts

KEYS = [
    {"key": "key-of-red", "tenant": "red"},
    {"key": "key-of-blue", "tenant": "blue"},
    {"key": "key-of-guest", "tenant": "guest", "models": ["tiny"], "adapters": ["public-*"]},
    {"key": "key-of-slow", "tenant": "slow", "requests_per_s": 0.001},
]


def key(tenant):
    return {"authorization": f"Bearer key-of-{tenant}"}


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("public-1", "private")):
        write_adapter(root / name, tiny_model, seed)
    return {"tiny": sim(tiny_model, 1, aliases=["ensemble"], adapters={"dir": str(root)}), "secret": sim(tiny_model, 1)}


@pytest.fixture(scope="module")
def router(models):
    with serving(models, keys=KEYS, log={"level": "debug"}) as router:
        yield router


def test_everything_listens_on_loopback_by_default(router):
    sockets = [one for process in router.descendants() for one in process.net_connections("inet")]
    addresses = [one.laddr.ip.removeprefix("::ffff:") for one in sockets if one.status == psutil.CONN_LISTEN]
    assert addresses == ["127.0.0.1"] * 3


def test_a_key_is_needed_on_every_api_but_not_for_health(router):
    for headers in (None, key("nobody"), {"authorization": "key-of-red"}):
        assert router.generate(headers=headers).status == 401
        assert [router.get(path, headers).status for path in ("/v2", "/v2/models/tiny", "/v1/models")] == [401] * 3
    assert router.generate(headers={"x-api-key": "key-of-red"}).status == router.get("/v2/health/ready").status == 200
    with grpcclient.InferenceServerClient(router.grpc) as client, open_stream(router.grpc) as stream:
        assert client.is_server_ready() and client.infer(
            "tiny", tensors(text_input="Hi", max_tokens=1), headers=key("red")
        )
        for call in (
            client.get_model_repository_index,
            lambda: client.infer("tiny", tensors(text_input="Hi", max_tokens=1)),
        ):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call()
        assert stream.next().status() == "StatusCode.UNAUTHENTICATED"


def test_a_key_reaches_only_its_models_and_adapters(router):
    guest = key("guest")
    assert [router.generate(model=name, headers=guest).status for name in ("ensemble", "public-1")] == [200, 200]
    assert [router.generate(model=name, headers=guest).status for name in ("secret", "private")] == [403, 403]
    assert router.generate(lora_name="private", headers=guest).status == 403
    assert (
        router.post("/v1/completions", {"model": "tiny", "prompt": "Hi", "lora_name": "private"}, guest).status == 403
    )
    assert {one["name"] for one in router.post("/v2/repository/index", {}, guest).json} == {
        "tiny",
        "ensemble",
        "public-1",
    }


def test_a_rate_limit_is_the_keys_own(router):
    assert [router.generate(headers=key(tenant)).status for tenant in ("slow", "slow", "red")] == [200, 429, 200]


def test_tenants_do_not_share_inline_ids(router):
    def ask(tenant, value=None):
        inputs = {"text_input": "Hi", "max_tokens": 8, "lora_task_id": 1}
        if value:
            inputs |= {
                "lora_weights": np.full((1, 1, 96), value, "float16"),
                "lora_config": np.array([[[1, 0, 1]]], "int32"),
            }
        with grpcclient.InferenceServerClient(router.grpc) as client:
            return texts(client.infer("tiny", tensors(**inputs), headers=key(tenant)))

    red = ask("red", 0.5)
    with pytest.raises(InferenceServerException, match="LoRA task 1 not found in cache"):
        ask("blue")
    assert ask("blue", 0.25) == ask("blue") != red == ask("red")


def test_changes_need_the_token_and_so_does_a_read_under_another_name(router):
    token = router.cli("token").stdout.strip()
    for method, path in (
        ("POST", "reload"),
        ("POST", "drain"),
        ("POST", "restart"),
        ("POST", "verify"),
        ("DELETE", "adapters/x"),
    ):
        assert http(f"{router.metrics_url}/admin/{path}", b"{}", key("red"), method).status == 401
    assert http(f"{router.metrics_url}/admin/status", headers={"host": "attacker.example"}).status == 401
    assert http(f"{router.metrics_url}/admin/status", headers={"host": "localhost:99999"}).status == 400
    assert http(f"{router.metrics_url}/admin/reload", b"", {"authorization": f"Bearer {token}"}).status == 200
    [file] = (router.folder / "state").glob("*/admin-*")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_a_revoked_key_stops_working_on_an_open_stream(router, models):
    router.write_config(
        {"models": models, "keys": [*KEYS, {"key": "key-of-new", "tenant": "new"}], "log": {"level": "debug"}}
    )
    router.cli("reload")
    with open_stream(router.grpc, key("new")) as stream:
        stream.send("1", text_input="Hi", max_tokens=1)
        assert list(stream.collect()) == ["1"]
        router.write_config({"models": models, "keys": KEYS, "log": {"level": "debug"}})
        router.cli("reload")
        stream.send("2", text_input="Hi", max_tokens=1)
        assert "API key" in str(stream.next())


def test_prompts_keys_and_forged_lines_stay_out_of_the_log(router):
    forged = "x\r\nx-forged: 1\n00:00:00 forged \x1b[31m"
    responses = [
        router.generate("a secret prompt", headers=key("red"), **one)
        for one in ({"id": forged}, {"lora_name": forged}, {"top_k": -1})
    ]
    assert [response.status for response in responses] == [200, 404, 400] and "x-forged" not in responses[0].headers
    router.generate(headers=key("red") | {"x-request-id": "the-last"})
    wait_for(lambda: "the-last" in router.log)
    assert not any(text in router.log for text in ("secret prompt", "key-of-", "\n00:00:00", "\x1b"))


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(tiny_model, tmp_path, mutual):
    authority, files = (
        trustme.CA(),
        {name: str(tmp_path / name) for name in ("ca", "cert", "key", "client", "client-key")},
    )
    authority.cert_pem.write_to_path(files["ca"])
    for names, made in (
        (("cert", "key"), authority.issue_cert("localhost")),
        (("client", "client-key"), authority.issue_cert("client")),
    ):
        made.cert_chain_pems[0].write_to_path(files[names[0]])
        made.private_key_pem.write_to_path(files[names[1]])
    tls = {"cert": files["cert"], "key": files["key"], "client_ca": files["ca"] if mutual else None}
    with serving({"tiny": sim(tiny_model, 1)}, tls=tls, wait=False) as router:
        wait_for(lambda: "Try it" in router.log)
        assert json.loads(router.cli("status", "--json").stdout)["ready"]

        def works(with_certificate):
            context = ssl.create_default_context(cafile=files["ca"])
            identity = (
                {"certificate_chain": files["client"], "private_key": files["client-key"]} if with_certificate else {}
            )
            if identity:
                context.load_cert_chain(*identity.values())
            client = grpcclient.InferenceServerClient(
                f"localhost:{router.listen['grpc_port']}", ssl=True, root_certificates=files["ca"], **identity
            )
            calls = (
                client.is_server_ready,
                lambda: http(f"https://localhost:{router.listen['http_port']}/v2", context=context),
            )
            return [succeeds(call) for call in calls]

        assert (works(True), works(False)) == ([True, True], [not mutual, not mutual])
        assert not succeeds(lambda: router.get("/v2"))


def succeeds(call):
    try:
        return bool(call())
    except OSError, InferenceServerException:
        return False


def test_a_keys_priority_holds_on_the_router_behind(tiny_model, tmp_path):
    keys, log = [{"key": "key-of-batch", "tenant": "batch", "priority": 9}], tmp_path / "requests"
    with serving({"llama": sim(tiny_model, 1)}, log={"requests": str(log)}, wait=False) as host:
        models = {"t": {"engine": "triton", "urls": [host.grpc]}, "o": {"engine": "openai", "urls": [host.url]}}
        with serving(models, keys=keys) as front:
            for claim in ({"priority": 1}, {}, {"priority": 20}):
                assert front.generate(model="t", headers=key("batch"), **claim).status == 200
                body = {"model": "o", "prompt": "Hi", "max_tokens": 1} | claim
                assert front.post("/v1/completions", body, key("batch")).status == 200
            wait_for(lambda: log.read_text().count("\n") >= 6)
    assert [json.loads(line)["priority"] for line in log.read_text().splitlines()] == [9, 9, 9, 9, 20, 20]
