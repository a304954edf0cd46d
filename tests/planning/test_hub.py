"""Models by their hub name, through the real hub client and a hub of one model on loopback."""

import asyncio
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from router.adapters.served_model import find_linears

NAME, COMMIT = "org/tiny", "1" * 40
IMPORTS = "from router.adapters.served_model import find_linears; from router.model.files import fetch; "
FETCH = f"fetch({NAME!r}, 'model', weights=True)"


@pytest.fixture
async def with_hub(tiny_model, tmp_path):
    """Runs code in a new process, as the hub client reads its variables when it is imported."""
    files = {name: (tiny_model / name).read_bytes() for name in ("config.json", "model.safetensors")}
    files["README.md"] = b"No server downloads this."
    ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}

    async def answer(request):
        if "/resolve/" in request.path:
            name = request.path.rpartition("/")[2]
            return web.Response(body=files[name], headers={"X-Repo-Commit": COMMIT, "ETag": ids[name]})
        if "/tree/" in request.path:
            return web.json_response([{"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in files])
        return web.json_response({"id": NAME, "sha": COMMIT})

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1"}

        async def run(code, **variables):
            command, options = [sys.executable, "-c", IMPORTS + code], {"capture_output": True, "text": True}
            done = await asyncio.to_thread(subprocess.run, command, env=env | variables, **options)
            assert done.returncode == 0, done.stderr
            return done.stdout.strip()

        yield run


async def test_a_mirrors_timeout_of_years_does_not_stop_a_download(with_hub):
    folder = Path(await with_hub(f"print({FETCH})", HF_HUB_ETAG_TIMEOUT="1500000000"))
    assert sorted(file.name for file in folder.iterdir()) == ["config.json", "model.safetensors"]


async def test_a_servers_model_is_read_from_a_cache_that_has_only_the_files_it_needs(with_hub, tiny_model):
    assert await with_hub(f"{FETCH}; print(find_linears({NAME!r}))") == str(find_linears(str(tiny_model))) != "{}"
