import pytest

from tests.support.worker import connect


@pytest.fixture
async def worker(process):
    async with connect(process) as connection:
        yield connection
