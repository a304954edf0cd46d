"""Passes a call on to OpenAI servers."""

from typing import Any

from aiohttp import web

from router.api.access import Client
from router.dispatch.service import Target

ROUTES = ("/v1/completions", "/v1/chat/completions")  # the POST routes that pass through


async def forward(http: web.Request, client: Client, target: Target, body: dict[str, Any]) -> web.StreamResponse:
    """Raises RequestError for what the router itself refuses."""
    raise NotImplementedError
