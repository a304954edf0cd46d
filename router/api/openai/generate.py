"""Completions and chats as Generate requests, for every backend that does not speak OpenAI's protocol."""

from typing import Any, cast

from msgspec.structs import replace

from router.api.access import WORKER_HEADER, Client
from router.api.answers import Answers
from router.api.generation import Generator
from router.api.openai.errors import error_event
from router.api.openai.fields import ChatFields, CompletionFields, Text, Tokens, read_fields
from router.api.openai.replies import ChatReply, Choice, CompletionReply, Reply
from router.api.openai.sampling import max_tokens, names_for_messages, read_sampling
from router.chat.conversation import render_for
from router.core.errors import invalid
from router.core.json import convert
from router.core.messages import Sampling
from router.core.passthrough import CHAT, COMPLETIONS
from router.core.request import MOST_SEQUENCES
from router.dispatch.service import Target
from router.model.language import open_tokenizer
from router.transport.http_server import HttpRequest, Response
from router.transport.web import EVENT_STREAM_HEADERS, JSON_TYPE, json_response, stream

ROUTES: dict[str, type[CompletionFields | ChatFields]] = {COMPLETIONS: CompletionFields, CHAT: ChatFields}

Prompts = tuple[list[str | list[int]], list[Choice]]


async def generate(http: HttpRequest, client: Client, target: Target, body: dict[str, Any]) -> Response | None:
    try:
        reply, answers = await _start(client, target, read_fields(body, cast(Any, ROUTES[http.path.rstrip("/")])), http)
    except RecursionError as error:
        raise invalid("the request is nested too deeply") from error
    body.clear()  # it may be large, and the answer long
    try:
        first = await reply.outbox.next()
        headers = client.response_headers | {WORKER_HEADER: reply.worker}
        if answers.whole:
            return Response(first or b"", 200, [JSON_TYPE, *headers.items()])
        return await stream(http, (headers | EVENT_STREAM_HEADERS).items(), first, reply.outbox, error_event)
    finally:
        answers.cancel()


async def tokenize(client: Client, target: Target, body: dict[str, Any]) -> Response:
    """A router in front asks this for its clients of Triton's API."""
    text = convert(body, Text, "the request")
    async with Generator(client, target, client.caller(), {}) as generator:
        tokens = await generator.tokenize(text.prompt, text.add_special_tokens)
    return json_response({"tokens": tokens, "count": len(tokens)})


async def detokenize(client: Client, target: Target, body: dict[str, Any]) -> Response:
    """A router in front asks this before it resumes an answer."""
    async with Generator(client, target, client.caller(), {}) as generator:
        assert generator.language.tokenizer
        encoder = target.pool.encoder or await open_tokenizer(generator.language.tokenizer.folder)
    return json_response({"prompt": await encoder.decode(convert(body, Tokens, "the request").tokens)})


async def _start(
    client: Client, target: Target, fields: CompletionFields | ChatFields, http: HttpRequest
) -> tuple[Reply, Answers]:
    caller = client.caller(priority=fields.priority)
    caller.cache_salt = fields.cache_salt or caller.cache_salt
    async with Generator(client, target, caller, names_for_messages(fields)) as generator:
        sampling = await read_sampling(fields, generator)
        if fields.return_token_ids:
            generator.need_ids("return_token_ids")
        if isinstance(fields, ChatFields):
            prompts, choices = await _chat(fields, generator, sampling, http.size_bytes)
        else:
            prompts, choices = _completion(fields)
        adapter = await generator.adapter({"lora_name": fields.lora_name, "lora_task_id": fields.lora_task_id})
        prompt_tokens = 0
        for index, prompt in enumerate(prompts):
            ids = await generator.tokenize(prompt, fields.add_special_tokens) if isinstance(prompt, str) else prompt
            checked = generator.check(ids, replace(sampling, max_tokens=max_tokens(fields, ids, generator)))
            await generator.add(ids, checked, fields.n, fields.stream, adapter)
            prompt_tokens += len(ids)
            if fields.return_token_ids:
                for choice in choices[index * fields.n : (index + 1) * fields.n]:
                    choice.prompt_ids = ids
        kind = ChatReply if isinstance(fields, ChatFields) else CompletionReply
        reply = kind(fields, fields.model or target.pool.name, prompt_tokens, choices)
        return reply, Answers(target.pool, generator.requests, reply.outbox, reply, whole=not fields.stream)


async def _chat(fields: ChatFields, generator: Generator, sampling: Sampling, size_bytes: int) -> Prompts:
    """Also changes `sampling` as the tools need."""
    assert generator.language.tokenizer  # only OpenAI servers may lack one, and their chats pass through
    text, tools = await render_for(generator.language.tokenizer, fields.chat, size_bytes)
    if tools:
        sampling.guide = tools.guide
        sampling.skip_special_tokens = not tools.needs_special_tokens
    prompt = fields.kv_transfer_params.prompt_token_ids if fields.kv_transfer_params else text
    return [prompt], [Choice(reader=tools.reader() if tools else None) for _ in range(fields.n)]


def _completion(fields: CompletionFields) -> Prompts:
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
