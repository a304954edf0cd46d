import pytest

from tests.support.router import free_port, serving
from tests.support.tritonserver import existing, triton_servers


@pytest.fixture(scope="package")
def servers():
    with triton_servers() as both:
        yield both


@pytest.fixture(scope="package")
def router(servers):
    """Default settings, and a proxy in the environment that would refuse every connection."""
    with serving(
        {"pool": existing(servers)}, env={"grpc_proxy": f"http://127.0.0.1:{free_port()}", "no_grpc_proxy": "x"}
    ) as one:
        yield one
