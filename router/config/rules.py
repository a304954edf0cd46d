"""The rules that join one setting to another."""

import re
from urllib.parse import urlsplit

from router.config.schema import SERVER_ENGINES, Config, Model, ServerTls
from router.core.errors import SetupError, quote, suggest

Place = tuple[str | int, ...]

_OWN_WORKERS = (
    *("model", "trust_remote_code", "dtype", "max_beam_width"),
    *("host_kv_cache_gib", "engine_args", "python", "mpirun"),
)
_TRITON_DEFAULTS = ("add_special_tokens", "exclude_input_in_output", "accumulate_tokens")
_SUPERVISED = ("gpus", "replicas", "tensor_parallel", "pipeline_parallel", "gpu_memory_gib", "env", "start_timeout_s")
_SERVERS = ("urls", "command", "server", "api_key", "follow_dns", "server_tls")


class Mistake(SetupError):
    def __init__(self, place: Place, problem: str) -> None:
        super().__init__(f"{'.'.join(map(str, place))}: {problem}" if place else problem)
        self.place = place


def check_rules(config: Config) -> None:
    listen = config.listen
    if len({listen.http_port, listen.grpc_port, listen.metrics_port}) < 3:
        raise Mistake(
            ("listen",), f"ports {listen.http_port}, {listen.grpc_port} and {listen.metrics_port} must differ"
        )
    for index, origin in enumerate(listen.allowed_origins):
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin):
            problem = (
                f'{quote(origin)} is not "*" or an origin such as https://chat.example, in lower case with no path'
            )
            raise Mistake(("listen", "allowed_origins", index), problem)
    owners = {name: name for name in config.models}
    for name, model in config.models.items():
        if not re.fullmatch(r"\w[\w.:/@+-]{0,199}", name, re.ASCII):
            raise Mistake(("models", name), "a model's name takes letters, digits and _ . : / @ + -")
        for alias in model.aliases:
            if owners.setdefault(alias, name) != name:
                raise Mistake(("models", name, "aliases"), f"{alias!r} already names {owners[alias]!r}; remove one")
        _check_model(("models", name), model)
    for index, key in enumerate(config.keys):
        if any(key.key == other.key for other in config.keys[:index]):
            raise Mistake(("keys", index, "key"), "this key is already given above")
        for name in key.models or ():
            if name not in config.models:
                raise Mistake(("keys", index, "models"), f"there is no model {name!r}; {suggest(name, config.models)}")


def _check_model(place: Place, model: Model) -> None:
    def refuse(keys: tuple[str, ...], why: str) -> None:
        for key in keys:
            if getattr(model, key) != getattr(Model(), key):
                raise Mistake((*place, key), why)

    if model.engine != "openai":
        refuse(("open_routes",), "this is for `engine: openai`; remove it")
    for index, route in enumerate(model.open_routes):
        if not re.fullmatch(r"([A-Z]+ )?/(?!v2/)(\S*[^\s/])?", route):
            problem = f"{quote(route)} is not a route such as /sleep or GET /v1/videos/*, outside Triton's /v2/"
            raise Mistake((*place, "open_routes", index), problem)
    adapters = model.adapters
    if adapters and adapters.host_slots and adapters.host_slots < (adapters.gpu_slots or 0):
        raise Mistake((*place, "adapters", "host_slots"), f"it must be at least gpu_slots ({adapters.gpu_slots})")
    if model.engine not in SERVER_ENGINES:
        refuse(_SERVERS, "this is for other servers; set `engine` to triton or openai")
        if not model.model:
            raise Mistake(place, "`model` is missing; give a hub name or a folder, or `urls` with `engine`")
        return
    refuse(_OWN_WORKERS, f"this is for our own workers, not for `engine: {model.engine}`; remove it")
    if model.engine == "triton":
        refuse(_TRITON_DEFAULTS, "Triton servers have this in their own model config; remove it")
    if adapters and adapters.pinned:
        raise Mistake((*place, "adapters", "pinned"), "only our own workers can keep an adapter warm; remove it")
    if model.api_key and not model.api_key.isprintable():
        raise Mistake((*place, "api_key"), "it holds a line break or another control character; remove that")
    if bool(model.urls) == bool(model.command):
        raise Mistake(place, f"`engine: {model.engine}` needs either `urls` or `command`")
    if model.command and "{port}" not in "".join(model.command):
        raise Mistake((*place, "command"), "it must hold {port}, the port on which the router will reach the server")
    if model.urls:
        refuse(_SUPERVISED, "the router does not start the servers in `urls`; remove it, or use `command`")
    if model.server_tls:
        _check_server_tls((*place, "server_tls"), model, model.server_tls)
    for index, url in enumerate(model.urls):
        if url in model.urls[:index]:
            raise Mistake((*place, "urls", index), f"{quote(url)} is already in the list")
        if model.follow_dns and url.startswith("https:"):
            raise Mistake((*place, "urls", index), "`follow_dns` connects by address, which no certificate names")
        if not _is_address(url, model.engine == "openai"):
            example = (
                "http://127.0.0.1:9000"
                if model.engine == "openai"
                else "127.0.0.1:8001, its gRPC port, after https:// for TLS"
            )
            raise Mistake((*place, "urls", index), f"{quote(url)} is not an address such as {example}")


def _check_server_tls(place: Place, model: Model, tls: ServerTls) -> None:
    if model.engine != "triton":
        raise Mistake(place, "this is for `engine: triton`; name a private authority in the variable SSL_CERT_FILE")
    if not any(url.startswith("https://") for url in model.urls):
        raise Mistake(place, "no server is reached by TLS; write its address in `urls` as https://host:port")
    if bool(tls.cert) != bool(tls.key):
        raise Mistake(place, "`cert` and `key` go together; give both or neither")


def _is_address(url: str, http: bool) -> bool:
    try:
        parts = urlsplit(url if http else f"//{url.removeprefix('https://')}")
        port = parts.port
    except ValueError:
        return False
    return bool(parts.hostname and (parts.scheme in ("http", "https") if http else port and not parts.path))
