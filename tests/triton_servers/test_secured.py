"""Triton servers with TLS, and with restricted calls."""

import pytest
import trustme

from router.config.load import parse_config
from router.config.schema import ServerTls
from router.core.errors import SetupError
from router.transport.grpc_tls import credentials
from tests.support.router import serving, wait_for
from tests.support.tritonserver import existing, triton_servers


def echoes(router, model="echo"):
    return router.post(f"/v2/models/{model}/generate", {"data": [7]}).json.get("data_out") == 7


def restricted(calls):
    return triton_servers(1, models=["echo"], flags=[f"--grpc-restricted-protocol={calls}:admin-key=k1"])


@pytest.mark.parametrize(("calls", "name"), [("model-repository", "pool"), ("model-repository,statistics", "echo")])
def test_a_restricted_index_is_done_without(calls, name):
    with restricted(calls) as servers, serving({name: existing(servers)}) as router:
        assert echoes(router)


def test_the_api_key_opens_restricted_calls_and_a_wrong_one_is_explained():
    with restricted("health,metadata,model-config,model-repository,statistics") as servers:
        models = {"wrong": existing(servers, api_key="k2"), "right": existing(servers, api_key="k1")}
        with serving(models, wait=False) as router:
            wait_for(lambda: "set `api_key` to the value of its header triton-grpc-protocol-admin-key" in router.log)
            wait_for(lambda: router.get("/v2/models/right/ready").status == 200)
            assert echoes(router, "right") and router.worker("wrong-0")["state"] != "ready"


def test_mutual_tls_with_a_private_authority(tmp_path):
    authority, tls = trustme.CA(), {name: str(tmp_path / name) for name in ("ca", "cert", "key")}
    authority.cert_pem.write_to_path(tls["ca"])
    identity = authority.issue_cert("127.0.0.1")
    identity.cert_chain_pems[0].write_to_path(tls["cert"])
    identity.private_key_pem.write_to_path(tls["key"])
    flags = ["--grpc-use-ssl=1", "--grpc-use-ssl-mutual=1", f"--grpc-root-cert={tls['ca']}"]
    flags += [f"--grpc-server-cert={tls['cert']}", f"--grpc-server-key={tls['key']}"]
    with triton_servers(1, models=["echo"], flags=flags) as [server]:
        model = {"engine": "triton", "urls": [f"https://{server.grpc}"]}
        models = {"trusting": model | {"server_tls": tls}, "doubting": model | {"server_tls": tls | {"ca": None}}}
        with serving(models, wait=False) as router:
            wait_for(lambda: "CERTIFICATE_VERIFY_FAILED" in router.log)
            wait_for(lambda: router.get("/v2/models/trusting/ready").status == 200)
            assert echoes(router, "trusting") and router.worker("doubting-0")["state"] != "ready"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"urls": ["host:8001"], "server_tls": {"ca": "ca.pem"}}, "https://host:port"),
        ({"server_tls": {"cert": "router.pem"}}, "both or neither"),
        ({"engine": "openai", "server_tls": {"ca": "ca.pem"}}, "SSL_CERT_FILE"),
        ({"urls": ["http://host:8000"]}, "its gRPC port"),
    ],
)
def test_tls_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        parse_config({"models": {"m": {"engine": "triton", "urls": ["https://host:8001"]} | settings}})


def test_a_file_that_is_no_certificate_is_named():
    with pytest.raises(SetupError, match=r"test_secured\.py must be readable PEM"):
        credentials(ServerTls(ca=__file__))
