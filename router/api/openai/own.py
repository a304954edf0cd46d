"""Completions and chats on our own workers."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, cast

from aiohttp import web
from msgspec.structs import replace

from router.adapters.adapter import Adapter
from router.api.access import REQUEST_ID_HEADER, WORKER_HEADER, Client
from router.api.adapter_choice import choose_adapter
from router.api.answers import Answers
from router.api.generation import MOST_SEQUENCES, Generator
from router.api.openai.conversation import Conversations
from router.api.openai.errors import error_body, error_event
from router.api.openai.fields import ChatFields, CompletionFields, Tokens, convert, read_fields
from router.api.openai.replies import ChatReply, Choice, CompletionReply, Reply
from router.api.openai.sampling import max_tokens, names_for_messages, read_sampling
from router.api.web import EVENT_STREAM_HEADERS, EventResponse, error_response, json_response, stream
from router.dispatch.service import Target
from router.errors import RequestError, invalid
from router.messages import Sampling
from router.request import Caller, Request

ROUTES: dict[str, type[CompletionFields | ChatFields]] = {
    "/v1/completions": CompletionFields,
    "/v1/chat/completions": ChatFields,
}


@dataclass(slots=True)
class Call:
    client: Client
    target: Target
    conversations: Conversations

    async def serve(self, http: web.Request, body: dict[str, Any]) -> web.StreamResponse:
        fields: CompletionFields | ChatFields = read_fields(body, cast(Any, ROUTES[http.path]))
        caller = self.client.caller(priority=fields.priority)
        caller.cache_salt = fields.cache_salt or caller.cache_salt
        headers = {REQUEST_ID_HEADER: caller.request_id}
        try:
            reply, answers = await self._start(fields, caller, http.content.total_bytes)
            streamed = fields.stream
            body.clear()  # it may be large, and the answer long
            del fields
            try:
                return await _respond(http, reply, streamed, headers)
            finally:
                answers.cancel()
        except RequestError as error:
            self.client.refused(error)
            response = error_response(error, error_body(error))
            response.headers.update(headers)
            return response

    async def _start(self, fields: CompletionFields | ChatFields, caller: Caller, size: int) -> tuple[Reply, Answers]:
        pool = self.target.pool
        generator = Generator(pool, names_for_messages(fields))
        sampling = await read_sampling(fields, generator)
        if isinstance(fields, ChatFields):
            prompts, choices = await self._chat(fields, sampling, size)
        else:
            prompts, choices = _completion(fields)
        requests: list[Request] = []
        prompt_tokens = 0
        with ExitStack() as holds:
            if adapter := await self._adapter(fields, generator):
                pool.catalogue.hold(adapter)
                holds.callback(pool.catalogue.release, adapter)
            for prompt in prompts:
                if requests:
                    await asyncio.sleep(0)  # a large batch takes turns with other clients
                ids = await generator.tokenize(prompt, fields.add_special_tokens) if isinstance(prompt, str) else prompt
                checked = generator.check(ids, replace(sampling, max_tokens=max_tokens(fields, ids, generator)))
                requests += generator.requests(ids, checked, fields.n, fields.stream, adapter, caller)
                prompt_tokens += len(ids)
                if fields.return_token_ids:
                    for choice in choices[len(requests) - fields.n : len(requests)]:
                        choice.prompt_ids = ids
            kind = ChatReply if isinstance(fields, ChatFields) else CompletionReply
            reply = kind(fields, fields.model or pool.name, prompt_tokens, choices)
            return reply, Answers(pool, requests, reply.outlet, reply, whole=not fields.stream)

    async def _chat(
        self, fields: ChatFields, sampling: Sampling, size_bytes: int
    ) -> tuple[list[str | list[int]], list[Choice]]:
        """Also changes `sampling` as the tools need."""
        assert self.target.pool.encoder
        text, tools = await self.conversations.render(self.target.pool.encoder, fields, size_bytes)
        if tools:
            sampling.guide = tools.guide
            sampling.skip_special_tokens = not tools.needs_special_tokens
        prompt = fields.kv_transfer_params.prompt_token_ids if fields.kv_transfer_params else text
        return [prompt], [Choice(reader=tools.reader() if tools else None) for _ in range(fields.n)]

    async def _adapter(self, fields: CompletionFields | ChatFields, generator: Generator) -> Adapter | None:
        if self.target.adapter or fields.lora_name or fields.lora_task_id is not None:
            generator.check_adapters_are_on()
        given = {"lora_name": fields.lora_name, "lora_task_id": fields.lora_task_id}
        return await choose_adapter(self.target, self.client, given)


async def detokenize(target: Target, body: dict[str, Any]) -> web.Response:
    """A router in front asks this before it resumes an answer."""
    if not (encoder := target.pool.encoder):
        raise invalid(f"model {target.pool.name!r} has no tokenizer in the router")
    return json_response({"prompt": await encoder.decode(convert(body, Tokens, "the request").tokens)})


def _completion(fields: CompletionFields) -> tuple[list[str | list[int]], list[Choice]]:
    given = fields.prompt
    single = isinstance(given, str) or not given or isinstance(given[0], int)
    prompts = cast(list[str | list[int]], [given] if single else given)
    if len(prompts) * fields.n > MOST_SEQUENCES:
        raise invalid(f"{len(prompts)} prompts times 'n' ({fields.n}) is over the limit of {MOST_SEQUENCES} answers")
    if not isinstance(given, str) and len(set(map(type, given))) > 1:
        raise invalid("'prompt' mixes kinds; give a string, a list of strings, of tokens, or of lists of tokens")
    if fields.echo and (fields.logprobs is not None or not isinstance(prompts[0], str)):
        raise invalid("'echo' cannot be honoured with 'logprobs', or with a prompt of tokens")
    echoes = [prompt if fields.echo and isinstance(prompt, str) else "" for prompt in prompts]
    return prompts, [Choice(echo) for echo in echoes for _ in range(fields.n)]


async def _respond(http: web.Request, reply: Reply, streamed: bool, headers: dict[str, str]) -> web.StreamResponse:
    def events() -> web.StreamResponse:
        return EventResponse(headers=headers | {WORKER_HEADER: reply.worker} | EVENT_STREAM_HEADERS)

    if streamed:
        return await stream(http, reply.outlet, events, error_event)
    body = await reply.outlet.next()
    return web.Response(body=body, headers=headers | {WORKER_HEADER: reply.worker}, content_type="application/json")
