"""Which backend reaches each engine, and the APIs that serve them."""

import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

import grpc

from router.adapters.catalogue import Catalogue
from router.api.access import Gate
from router.api.cors import allow_origins
from router.api.grpc_standard import standard_handlers
from router.api.kserve.endpoint import Endpoint
from router.api.kserve.grpc_api import GrpcApi
from router.api.kserve.http_api import HttpApi
from router.api.openai.http_api import OpenAiApi
from router.backends.base import Backend
from router.backends.local import LocalBackend
from router.backends.openai.backend import OpenAiBackend
from router.backends.triton.backend import TritonBackend
from router.config.schema import Adapters, Config
from router.config.state import store_folder
from router.control import ToSupervisor
from router.core.errors import SetupError, suggest
from router.dispatch.live import LiveRequest
from router.dispatch.pool import Pool
from router.model.encoder import Encoder
from router.plan import ModelPlan
from router.protocols.openai_routes import METHODS
from router.supervisor.launch import python_env
from router.transport.grpc_tls import credentials
from router.transport.http_server import Handler, HttpRequest, Response

_BACKENDS: dict[str, type[Backend]] = {"triton": TritonBackend, "openai": OpenAiBackend}


def inference_apis(gate: Gate) -> tuple[Handler, list[grpc.GenericRpcHandler]]:
    endpoint = Endpoint(gate)
    rpc = [GrpcApi(endpoint).handler(), *standard_handlers(gate.service)]
    kserve, openai = HttpApi(endpoint), OpenAiApi(gate)

    def handle(http: HttpRequest) -> Awaitable[Response | None]:
        """OpenAI servers have a few routes under /v2/ too."""
        is_tritons = f"{http.path}/".startswith("/v2/") and http.path.rstrip("/") not in METHODS
        return kserve.handle(http) if is_tritons else openai.handle(http)

    return allow_origins(handle, gate.service.config.listen.allowed_origins), rpc


async def open_pool(
    tell: Callable[[ToSupervisor], None],
    observe: Callable[[LiveRequest], None],
    model: ModelPlan,
    config: Config,
    run_folder: Path,
) -> Pool:
    settings, spec = model.settings, model.spec
    adapters = settings.adapters or Adapters()
    store = store_folder(config.listen.grpc_port, model.name, adapters)
    env = python_env(run_folder, settings.env)
    encoder = Encoder(spec.tokenizer, settings.python or sys.executable, env) if spec else None
    pool = Pool(
        model,
        config,
        Catalogue(adapters, store, spec),
        encoder,
        _BACKENDS.get(model.engine, LocalBackend),
        tell,
        observe,
    )
    try:
        if settings.server_tls:
            credentials(settings.server_tls)  # a bad file stops the start, or the reload
        await pool.catalogue.open()
        _check_pinned(pool, adapters.pinned)
        if encoder:
            await encoder.open()
    except SetupError as error:
        pool.close()
        raise SetupError(f"models.{model.name}: {error}") from error
    pool.tasks.spawn(pool.catalogue.watch())
    return pool


def _check_pinned(pool: Pool, pinned: list[str]) -> None:
    for name in pinned:
        if name not in pool.catalogue:
            raise SetupError(
                f"adapters.pinned: there is no adapter {name!r}; {suggest(name, pool.catalogue.names()[:1000])}"
            )
    slots = pool.plan.spec.slots if pool.plan.spec else None
    if pinned and slots and len(pinned) >= min(slots.host, (slots.lifetime or 1 << 60) / 2):
        raise SetupError(f"adapters.pinned: {len(pinned)} leave no room for others; raise `host_slots` ({slots.host})")
