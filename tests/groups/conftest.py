import pytest

from tests.support.files import write_tiny_model


@pytest.fixture(scope="package")
def tiny_model(tmp_path_factory):
    """With heads that two ranks can divide."""
    return write_tiny_model(tmp_path_factory.mktemp("even-model"), num_key_value_heads=2)
