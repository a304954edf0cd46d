"""Loads the catalogue's adapters into one vLLM server, and unloads versions that are gone."""

import asyncio
import hashlib
import os
from collections import defaultdict

from router.adapters.served_model import check_fit, find_linears
from router.backends.server import Unable
from router.core.adapter import Adapter
from router.core.errors import Code, Lost, RequestError, quote
from router.core.messages import Weights
from router.sizing.linears import Linears
from router.transport.http_client import Connection

PREFIX = "trtllm-router-"


def loaded_name(weights: Weights) -> str:
    """The folder is one version in one router's store, so neither weights nor cached prefixes can be mixed up."""
    return PREFIX + hashlib.sha256(os.fsencode(weights.folder)).hexdigest()[:24]


class Loader:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._loaded: set[str] = set()
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._stores: set[str] = set()  # other routers may use the server too, and theirs are not ours to unload
        self._source = ""
        self._linears: Linears | None = None  # read on first use

    def runs(self, source: str) -> None:
        """The server has started, with the model from this folder or hub name."""
        self._source, self._linears = source, None

    async def load(self, adapter: Adapter) -> None:
        assert adapter.weights
        name, folder = loaded_name(adapter.weights), adapter.weights.folder
        async with self._locks[name]:
            if name in self._loaded:
                return
            await self._check_fit(adapter.name, folder)
            self._stores.add(os.path.dirname(folder))
            status, body = await self._connection.fetch(
                "/v1/load_lora_adapter", {"lora_name": name, "lora_path": folder}
            )
            if status in (502, 503):
                raise Lost(f"it answered {status} when asked to load an adapter")
            if status != 200 and b"already been loaded" not in body:
                said = body.decode(errors="replace").replace(folder, "its folder")
                needs = "--enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and the right to read the adapter store"
                if "max_lora_rank" in said:
                    needs = f"a --max-lora-rank of at least {adapter.weights.rank}"
                raise Unable(
                    Code.INVALID_ARGUMENT,
                    f"vLLM did not load adapter {quote(adapter.name)} ({status}: {quote(said, 300)}). It needs {needs}",
                )
            self._loaded.add(name)

    async def _check_fit(self, name: str, folder: str) -> None:
        """vLLM loads an adapter of a smaller model without complaint, and answers with it."""
        if (linears := self._linears) is None:
            linears = self._linears = await asyncio.to_thread(find_linears, self._source)
        try:
            if linears:
                await asyncio.to_thread(check_fit, folder, linears)
        except RequestError as error:
            raise Unable(error.code, f"vLLM was not given adapter {quote(name)}: {error}") from error

    def forget(self, name: str) -> None:
        self._loaded.discard(name)

    async def tidy(self, listed: dict[str, str]) -> None:
        """The store deletes a version's folder once no name stands for it and no request holds it."""
        ours = {name: folder for name, folder in listed.items() if os.path.dirname(folder) in self._stores}
        if not ours:
            return
        gone = await asyncio.to_thread(lambda: [name for name in ours if not os.path.exists(ours[name])])
        for name in gone:
            async with self._locks[name]:
                self.forget(name)
                await self._connection.fetch("/v1/unload_lora_adapter", {"lora_name": name})
            del self._locks[name]
