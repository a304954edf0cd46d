"""The services that gRPC's own tools expect: health and reflection. Probes carry no key, so these ask for none."""

import asyncio
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2  # type: ignore[import-untyped]
from grpc_reflection.v1alpha import reflection, reflection_pb2  # type: ignore[import-untyped]

from router.api.kserve.grpc_api import SERVICE, Context
from router.core.errors import quote
from router.dispatch.service import Service

_LIVE = "live"
_HEALTH = "grpc.health.v1.Health"
_REFLECTION = ("grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME)  # their messages are the same
_POLL_S = 0.1

_Response = health_pb2.HealthCheckResponse


def standard_handlers(service: Service) -> list[grpc.GenericRpcHandler]:
    health = _Health(service)
    codec = health_pb2.HealthCheckRequest.FromString, _Response.SerializeToString
    checks: dict[str, Any] = {
        "Check": grpc.unary_unary_rpc_method_handler(health.check, *codec),
        "Watch": grpc.unary_stream_rpc_method_handler(health.watch, *codec),
    }
    servicer = reflection.aio.ReflectionServicer([SERVICE.full_name, _HEALTH, reflection.SERVICE_NAME], _Descriptors())
    info: Any = grpc.stream_stream_rpc_method_handler(
        servicer.ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    services = {_HEALTH: checks} | {name: {"ServerReflectionInfo": info} for name in _REFLECTION}
    return [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]


class _Descriptors:
    """The default pool, except that it also finds a method's file, which `grpcurl describe` asks for."""

    def __getattr__(self, name: str) -> Any:
        return getattr(descriptor_pool.Default(), name)

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        try:
            return self.FindMethodByName(symbol).containing_service.file
        except KeyError:
            return descriptor_pool.Default().FindFileContainingSymbol(symbol)


class _Health:
    """The library's servicer must be told of each change; this one reads the service, so it cannot be out of date."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._seen: dict[str, bool] = {}
        self._change: asyncio.Task[None] | None = None  # one poll serves every watcher

    async def check(self, request: Any, context: Context) -> Any:
        if (serving := self._now().get(request.service)) is None:
            message = f"there is no service {quote(request.service)}; use '', {_LIVE!r} or a model's name"
            await context.abort(grpc.StatusCode.NOT_FOUND, message)
        return _response(serving)

    async def watch(self, request: Any, context: Context) -> None:
        told = None
        while True:
            if self._change is None or self._change.done():
                self._seen = self._now()
                self._change = asyncio.create_task(self._until_changed())
            change = self._change
            if (response := _response(self._seen.get(request.service))) != told:
                await context.write(told := response)
            await asyncio.shield(change)

    async def _until_changed(self) -> None:
        while self._now() == self._seen:
            await asyncio.sleep(_POLL_S)

    def _now(self) -> dict[str, bool]:
        service = self._service
        models = {name: pool.ready and not service.closed for name, pool in service.names.items()}
        return models | {"": service.ready, SERVICE.full_name: service.ready, _LIVE: True}


def _response(serving: bool | None) -> Any:
    return _Response(status="SERVICE_UNKNOWN" if serving is None else "SERVING" if serving else "NOT_SERVING")
