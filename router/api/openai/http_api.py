"""The routes under /v1/."""

from aiohttp import web

from router.api.access import Gate


class OpenAiApi:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    def routes(self) -> list[web.RouteDef]:
        return []
