import os

import pytest

from tests.support.files import write_tiny_model

os.environ["OMP_NUM_THREADS"] = "1"  # beside the workers, more threads for the reference answers only spin


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))
