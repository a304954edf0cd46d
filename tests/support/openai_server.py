"""A mock OpenAI server in each dialect: python -m tests.support.openai_server PORT [--dialect D] [--adapters a,b].

Four characters are one token, and each token depends on the adapter and on all the text before it. So a wrong adapter,
a gap or a repeat shows. The vLLM dialect gives and takes token ids, holds text back for stop strings, parses reasoning
and calls, and has vLLM's fault with a prompt that ends in mid-character. SGLang's gives ids in completions only.
POST /mock changes `Mock.mode`, and GET /mock tells what it has seen.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

from aiohttp import web

OWNERS = {"vllm": "vllm", "sglang": "sglang", "llama.cpp": "llamacpp", "trtllm-serve": "tensorrt_llm", "other": "me"}
SPECIAL = "<|s>"  # a token that streams leave out, and /detokenize spells
BASE = "served-base"
MODE = {
    "step_s": 0.0,
    "tokens_per_event": 1,
    "health": 200,
    "status": 200,  # of inference routes
    "hang": False,  # makes no tokens, though it answers probes
    "after": None,  # after this many tokens of a stream, does what `then` says
    "then": "cut",  # cut (in mid-event) | end | error | abort | wait (until `after` changes)
    "afterwards": {},  # changes to this mode, made when it does so
    "sampled": False,  # no two answers are alike
    "marks": {},  # the length of prompt and answer -> the token that follows; see `parse`
    "parser_reads_prompt": True,  # most of vLLM's reasoning parsers do, but not all
    "stops_at": None,  # the length of prompt and answer at which a stream ends by itself
    "wide": False,  # every two tokens of an answer are one character
    "without": [],  # what an older vLLM lacks: return_token_ids, kv_transfer_params, detokenize
    "error_code": 500,  # of an error event
    "drop_reused": False,  # closes a connection at its second request
    "newline": "\n",
    "padding": 0,  # bytes added to each event
}


def answer(prompt, tokens, adapter="", wide=False, marks=None):
    state, text = zlib.crc32(f"{adapter}|{prompt}".encode()), ""
    for _ in range(tokens):
        lead = " " if not wide else ">" if (prompt + text)[-4:-3] == "<" else "<"
        text += (token := (marks or {}).get(str(len(f"{prompt}{text}") // 4), f"{lead}{state % 4096:03x}"))
        state = zlib.crc32(token.encode(), state)
    return text


def encode(text):
    data = text.encode()
    return [int.from_bytes(b"\1" + data[at : at + 4], "big") for at in range(0, len(data), 4)]


def spell(ids):
    return b"".join(token.to_bytes(5, "big").lstrip(b"\0")[1:] for token in ids).decode(errors="replace")


def readable(spelling):
    """In a wide answer, "<abc>def" is one character, and "<abc" the first half of one."""
    return re.sub(r"<\w{3}(>\w{3})?", lambda m: chr(0x4E00 + int(m[1][1:], 16)) if m[1] else "\ufffd", spelling)


def parse(prompt, made, whole):
    """An answer's texts: its "reasoning", its "content", and each call under its index.

    [th] and [/t] enclose reasoning, and [cl] and [/c] a call, whose first token is its name. As in vLLM, the prompt
    tells only whether reasoning is open, and a newline is held back until text follows it.
    """
    kind, texts = "reasoning" if prompt.rfind("[th]") > prompt.rfind("[/t]") else "content", {}
    for part in re.split(r"(\[..\])", made if whole else made.rstrip("\n")):
        if part == "[cl]":
            kind = sum(type(key) is int for key in texts)
        elif part in ("[th]", "[/t]", "[/c]"):
            kind = "reasoning" if part == "[th]" else "content"
        elif part:
            texts[kind] = texts.get(kind, "") + part
    return texts


def delta_between(before, after):
    delta = {}
    for kind, text in after.items():
        if (new := text[len(before.get(kind, "")) :]) and type(kind) is str:
            delta[kind] = new
        elif new:
            call = {"index": kind, "function": {"arguments": new}}
            if kind not in before:
                call |= {
                    "id": uuid.uuid4().hex,
                    "type": "function",
                    "function": {"name": new[:4], "arguments": new[4:]},
                }
            delta.setdefault("tool_calls", []).append(call)
    return delta


def weights_of(folder):
    """What stands for a loaded adapter in `answer`."""
    return str(zlib.crc32(Path(folder, "adapter_model.safetensors").read_bytes()))


def refusal(status, message):
    headers = {"Retry-After": "7", "Location": "/v1/models"}
    return web.json_response({"error": {"message": message, "code": status}}, status=status, headers=headers)


class Mock:
    def __init__(self, dialect, adapters, key):
        self.dialect, self.key = dialect, key
        self.adapters = {name: name for name in adapters}
        self.folders = {}
        self.mode = dict(MODE)
        self.seen, self.loads, self.running, self.sent = [], 0, 0, 0
        self.used = set()

    async def control(self, request):
        if request.method == "POST":
            changes = await request.json()
            if changes.pop("reset", False):
                self.mode, self.seen, self.loads, self.sent = dict(MODE), [], 0, 0
            if "adapters" in changes:
                self.adapters, self.folders = {name: name for name in changes.pop("adapters")}, {}
            self.mode |= changes
        counts = {"loads": self.loads, "running": self.running, "sent": self.sent}
        return web.json_response({"seen": self.seen, "adapters": list(self.adapters), **counts})

    async def health(self, _):
        return web.Response(status=404 if self.dialect == "other" else self.mode["health"])

    async def models(self, request):
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            return refusal(401, "wrong key")
        listed = [] if self.dialect in ("llama.cpp", "trtllm-serve") else self.adapters
        cards = [{"id": BASE}, *({"id": name, "parent": BASE, "root": self.folders.get(name)} for name in listed)]
        return web.json_response({"data": [card | {"owned_by": OWNERS[self.dialect]} for card in cards]})

    async def lora_adapters(self, _):
        files = [{"id": n, "path": f"/loras/{name}.gguf", "scale": 1.0} for n, name in enumerate(self.adapters)]
        return web.json_response(files)

    async def load(self, request):
        body = await request.json()
        if (name := body["lora_name"]) in self.adapters:
            return refusal(400, f"The lora adapter '{name}' has already been loaded.")
        self.adapters[name], self.folders[name] = weights_of(body["lora_path"]), body["lora_path"]
        self.loads += 1
        return web.Response(text="Success")

    async def unload(self, request):
        return web.Response(status=200 if self.adapters.pop((await request.json())["lora_name"], None) else 404)

    def adapter(self, body):
        """As each real server chooses one, with its silences. Raises KeyError where the server refuses."""
        if self.dialect == "vllm":
            return "" if body["model"] == BASE else self.adapters[body["model"]]
        if self.dialect == "sglang":
            name = body["model"].partition(":")[2] or body.get("lora_path")
            return self.adapters[name] if name else ""
        if self.dialect == "llama.cpp":
            scales = {entry["id"]: entry["scale"] for entry in body.get("lora", [])}
            return "+".join(name for n, name in enumerate(self.adapters) if not scales or scales.get(n))
        return weights_of(body["lora_request"]["lora_path"]) if "lora_request" in body else ""

    async def infer(self, request):
        body = await request.json()
        if self.mode["drop_reused"] and request.transport in self.used:
            request.transport.close()
            return web.Response()
        self.used = {transport for transport in self.used if not transport.is_closing()} | {request.transport}
        headers = {name.lower(): value for name, value in request.headers.items()}
        if "kv_transfer_params" not in body or body.get("stream"):  # else it is the router's trial
            self.seen = [*self.seen[-999:], {"path": request.path_qs, "body": body, "headers": headers}]
        if self.mode["status"] != 200 or body.get("user") == "provoke-500":
            return refusal(500 if self.mode["status"] == 200 else self.mode["status"], "as told")
        try:
            adapter = self.adapter(body)
        except KeyError:
            return refusal(404, "no such model")
        if request.path == "/v1/embeddings":
            data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
            return web.json_response({"model": body["model"], "data": data, "usage": {"prompt_tokens": 1}})
        self.running += 1
        try:
            return await self.generate(request, body, adapter)
        except ConnectionError:
            return web.Response()
        finally:
            self.running -= 1

    async def generate(self, request, body, adapter):
        chat, mode = "messages" in body, self.mode
        has = {"vllm": {"return_token_ids", "kv_transfer_params"}, "sglang": {"return_token_ids"}}.get(
            self.dialect, set()
        )
        has -= set(mode["without"])
        if self.dialect == "sglang" and chat and body.get("stream") and body.get("return_token_ids"):
            return refusal(400, "return_token_ids is not supported with streaming")
        prompt = "".join(str(m["content"]) for m in body["messages"]) if chat else body["prompt"]
        if chat and "kv_transfer_params" in has & body.keys():
            prompt = body["kv_transfer_params"]["prompt_token_ids"]
        given = isinstance(prompt, list) and prompt and all(type(token) is int and token > 255 for token in prompt)
        prompt_ids = prompt if given or (chat and isinstance(prompt, list)) else encode(str(prompt))
        prompt = spell(prompt) if given else str(prompt)
        with_ids = "return_token_ids" in has and body.get("return_token_ids")
        stops = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop") or []
        count = body.get("max_tokens") or body.get("max_completion_tokens") or 16
        reason = "length"
        if body.get("stream") and mode["stops_at"] and mode["stops_at"] - len(prompt) // 4 < count:
            count, reason = mode["stops_at"] - len(prompt) // 4, "stop"
        text = answer(prompt, count, random.random() if mode["sampled"] else adapter, mode["wide"], mode["marks"])
        parses = chat and any(token[0] == "[" for token in mode["marks"].values())
        if ends := [text.index(stop) + len(stop) for stop in stops if stop in text]:
            count, reason = -(-min(ends) // 4), "stop"
        usage = {"prompt_tokens": len(prompt_ids), "completion_tokens": count}
        usage["total_tokens"] = sum(usage.values())
        head = {"id": uuid.uuid4().hex, "created": 1, "model": body["model"], "extra": "x" * mode["padding"]}
        chat_object = "chat.completion.chunk" if body.get("stream") else "chat.completion"
        head["object"] = chat_object if chat else "text_completion"
        headers = {"x-mock": "yes", "Set-Cookie": "mock=1"}

        def choice(piece, reason, key="delta"):
            content = {key: {"role": "assistant", "content": piece}} if chat else {"text": piece}
            return {"choices": [{"index": 0, "finish_reason": reason, **content}]}

        def shown(tokens):
            """The text that a client has after so many."""
            made = readable(text[: 4 * tokens]).replace(SPECIAL, "")
            if mode["wide"] and prompt[-4:-3] == "<" and tokens:
                made = readable(prompt + text[: 4 * tokens])
            if tokens >= count:
                return re.split("|".join(map(re.escape, stops)), made)[0] if stops else made
            made = made.rstrip("\ufffd")
            return made[: max(0, len(made) - max(map(len, stops), default=1) + 1)]

        def tokens_event(start, end):
            piece = (
                shown(end)[len(shown(start)) :] if stops or mode["wide"] or mode["marks"] else text[4 * start : 4 * end]
            )
            event, ids = choice(piece, reason if end >= count else None), encode(text[4 * start : 4 * end])
            event["choices"][0].get("delta", {}).pop("role", None)
            if parses:
                read = prompt if mode["parser_reads_prompt"] else ""
                before, after = (parse(read, shown(tokens), tokens >= count) for tokens in (start, end))
                event["choices"][0]["delta"] = delta_between(before, after)
                if end >= count and reason == "stop" and 0 in after:
                    event["choices"][0]["finish_reason"] = "tool_calls"
            if "return_token_ids" in has and (with_ids or self.dialect == "vllm"):
                event["choices"][0]["token_ids"] = ids if with_ids else None
                if not chat:
                    event["choices"][0]["prompt_token_ids"] = prompt_ids if with_ids and not start else None
            if body.get("logprobs"):
                offsets = [4 * at for at in range(start, start + len(ids))]
                event["choices"][0]["logprobs"] = {"tokens": [spell([token]) for token in ids], "text_offset": offsets}
            if self.dialect == "llama.cpp" and end >= count:
                event["timings"] = {"cache_n": 0, "prompt_n": len(prompt_ids), "predicted_n": count}
            return event

        async def step(tokens):
            await asyncio.sleep(mode["step_s"] * tokens)
            while mode["hang"]:
                await asyncio.sleep(0.01)

        async def send(data):
            data = data if isinstance(data, str) else json.dumps(head | data)
            await stream.write(f"data: {data}{mode['newline'] * 2}".encode())

        echo = {"prompt_token_ids": prompt_ids} if with_ids and chat else {}
        if not body.get("stream"):
            await step(count)
            return web.json_response(
                head | echo | choice(text, "length", "message") | {"usage": usage}, headers=headers
            )
        stream = web.StreamResponse(headers=headers | {"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        if chat:
            await send(choice("", None) | echo)
        for at in range(0, count, size := mode["tokens_per_event"]):
            while mode["after"] == at and mode["then"] == "wait":
                await asyncio.sleep(0.01)
            if mode["after"] == at:
                mode |= mode["afterwards"]
                if mode["then"] == "error":
                    await send(json.dumps({"error": {"message": "boom", "code": mode["error_code"]}}))
                    await send("[DONE]")
                elif mode["then"] == "abort":
                    await send(choice("", "abort"))
                    await send("[DONE]")
                elif mode["then"] == "cut":
                    await stream.write(b'data: {"choices": [{"te')
                    request.transport.close()
                return stream
            await step(size)
            await send(tokens_event(at, at + size))
            self.sent += 1
        if (body.get("stream_options") or {}).get("include_usage"):
            await send({"choices": [], "usage": usage})
        await send("[DONE]")
        return stream

    async def detokenize(self, request):
        text = readable(spell((await request.json())["tokens"]))
        key = "text" if self.dialect == "sglang" else "prompt"
        return web.json_response({key: text}, status=404 if "detokenize" in self.mode["without"] else 200)

    def app(self):
        app = web.Application(client_max_size=1 << 27)
        routes = [web.route("*", "/mock", self.control), web.get("/health", self.health)]
        routes += [web.post(f"/v1/{path}", self.infer) for path in ("completions", "chat/completions", "embeddings")]
        if self.dialect == "llama.cpp":
            routes.append(web.get("/lora-adapters", self.lora_adapters))
        if self.dialect == "vllm":
            routes += [web.post("/v1/load_lora_adapter", self.load), web.post("/v1/unload_lora_adapter", self.unload)]
        if self.dialect in ("vllm", "sglang"):
            routes.append(web.post("/detokenize", self.detokenize))
        app.add_routes([*routes, web.get("/v1/models", self.models)])
        return app


def command(port, dialect="vllm", adapters=(), key=""):
    """`port` may be "{port}", for a config's `command`."""
    options = [f"--dialect={dialect}", f"--adapters={','.join(adapters)}", f"--key={key}"]
    return [sys.executable, "-I", __file__, str(port), *options]


class MockServer:
    """One in a process of its own. As a context manager it starts without waiting; a router waits for it."""

    def __init__(self, dialect="vllm", adapters=(), key=""):
        from tests.support.router import free_port

        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._command = command(port, dialect, adapters, key)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.process = subprocess.Popen(self._command)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def set(self, **changes):
        """Returns what it has seen."""
        from tests.support.router import http, wait_for

        def ask():
            with suppress(OSError):
                return http(f"{self.url}/mock", changes).json

        return wait_for(ask, "the mock server")

    @property
    def state(self):
        return self.set()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("port", type=int)
    parser.add_argument("--dialect", choices=OWNERS, default="vllm")
    parser.add_argument("--adapters", default="")
    parser.add_argument("--key", default="")
    args = parser.parse_args()
    mock = Mock(args.dialect, filter(None, args.adapters.split(",")), args.key)
    web.run_app(mock.app(), host="127.0.0.1", port=args.port, print=None, access_log=None, handler_cancellation=True)
