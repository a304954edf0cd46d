"""A process that stores inline adapters, and prints each one that is accepted: `sender STORE MODEL [FILE_LIMIT]`."""

import asyncio
import itertools
import resource
import sys
from pathlib import Path

from router.adapters.catalogue import Catalogue
from router.config.schema import Adapters
from router.core.errors import RequestError
from tests.adapters.conftest import inline, spec_of


async def main(store, model, file_limit=None):
    catalogue = Catalogue(Adapters(), Path(store), spec_of(Path(model)))
    await catalogue.open()
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(file_limit), int(file_limit)))
    for seed in itertools.count(100):
        try:
            await catalogue.put_inline("", seed % 3, *inline(seed))
        except RequestError as error:
            print(error.code.name, error)
            break
        print(seed, flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
