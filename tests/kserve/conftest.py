import pytest
import tritonclient.grpc as grpcclient

from router.model.tokenizer import find_tokenizer, load_tokenizer
from tests.support.files import write_adapter
from tests.support.router import serving, sim
from tests.support.triton import open_stream


@pytest.fixture(scope="package")
def shared_router(tiny_model, tmp_path_factory):
    adapters = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("legal", "poet", "quiet", "hot")):
        write_adapter(adapters / name, tiny_model, seed)
    model = sim(tiny_model, 4, max_batch_size=32, max_seq_len=200_000, adapters={"dir": str(adapters)})
    with serving({"tiny": model}, share_messages=False) as router:
        yield router


@pytest.fixture
def router(shared_router):
    """No test may leave load behind, or cost a worker its life."""
    yield shared_router
    shared_router.wait_idle()
    assert not any(worker["restarts"] for worker in shared_router.workers)


@pytest.fixture
def client(router):
    with grpcclient.InferenceServerClient(router.grpc) as client:
        yield client


@pytest.fixture
def stream(router):
    with open_stream(router.grpc) as stream:
        yield stream


@pytest.fixture(scope="package")
def tokenizer(tiny_model):
    return load_tokenizer(find_tokenizer(tiny_model, False))
