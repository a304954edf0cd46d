"""A mock OpenAI server that also has the pages on which real ones tell their limits, and refuses adapters as vLLM does.

POST /pages sets some of `pages`, `card` and `max_rank`, and tells the paths that were asked for. A page is text, JSON,
a status, or "wait" until it changes.
"""

import asyncio
import json
import sys
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from tests.support.openai_server import Mock, MockServer, refusal
from tests.support.router import http, wait_for


def vllm_metrics(blocks, max_lora=None, prefix_cache=True):
    cache = f'block_size="16",enable_prefix_caching="{prefix_cache}",engine="0",mamba_block_size="1"'
    lines = [f'vllm:cache_config_info{{{cache},num_gpu_blocks="{blocks}",num_gpu_blocks_override="None"}} 1.0']
    if max_lora:
        lines.append(f'vllm:lora_requests_info{{max_lora="{max_lora}",running_lora_adapters=""}} 1.8e+09')
    return "\n".join(lines) + "\n"


class Reporting(Mock):
    def __init__(self, dialect, adapters, told):
        super().__init__(dialect, adapters, "")
        self.told = {"pages": {}, "card": {}, "max_rank": 64} | told
        self.asked = []

    @web.middleware
    async def report(self, request, handler):
        if request.path == "/pages":
            self.told |= await request.json()
            return web.json_response(self.asked)
        self.asked.append(request.path)
        while (page := self.told["pages"].get(request.path)) == "wait":
            await asyncio.sleep(0.01)
        if page is None:
            return await handler(request)
        if isinstance(page, int):
            return web.Response(status=page)
        return web.Response(text=page if isinstance(page, str) else json.dumps(page))

    async def models(self, request):
        listing = json.loads((await super().models(request)).body)
        listing["data"][0] |= self.told["card"]
        return web.json_response(listing)

    async def load(self, request):
        rank = json.loads(Path((await request.json())["lora_path"], "adapter_config.json").read_text())["r"]
        if rank > (most := self.told["max_rank"]):
            return refusal(500, f"LoRA rank {rank} is greater than max_lora_rank {most}.")
        return await super().load(request)


class ReportingServer(MockServer):
    def __init__(self, dialect="vllm", adapters=(), **told):
        super().__init__()
        self._command = [sys.executable, "-m", __name__, json.dumps([self.url, dialect, adapters, told])]

    def tell(self, **told):
        """Returns the paths that it has been asked for."""

        def ask():
            with suppress(OSError):
                return http(f"{self.url}/pages", told)

        return wait_for(ask, "the mock server").json


if __name__ == "__main__":
    url, *arguments = json.loads(sys.argv[1])
    mock = Reporting(*arguments)
    app = mock.app()
    app.middlewares.append(mock.report)
    port = int(url.rpartition(":")[2])
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, handler_cancellation=True)
