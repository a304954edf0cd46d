"""One server."""

from router.adapters.catalogue import Catalogue
from router.backends.base import Attempt, Watcher
from router.config.schema import Model


class TritonBackend:
    def __init__(self, address: str, watcher: Watcher, settings: Model, catalogue: Catalogue) -> None:
        raise NotImplementedError

    async def run(self) -> None: ...

    def start(self, attempt: Attempt) -> None: ...

    def cancel(self, attempt: Attempt) -> None: ...
