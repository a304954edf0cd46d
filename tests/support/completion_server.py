"""A mock OpenAI server that reads a completion's settings as each real kind does, with SmolLM2's tokenizer.

Each token depends on the tokens before it, on the adapter, and on the settings that are in force. So a setting under
a name that this kind does not know, or a default of the server's own that was left to apply, changes the answer.
"""

import asyncio
import json
import sys
import zlib
from functools import cache

import tokenizers
from aiohttp import web

from tests.support.openai_server import BASE, OWNERS, Mock, MockServer, refusal

START_ID, END_ID, CONTEXT_TOKENS = 1, 2, 512
NEUTRAL = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "seed": None, "guide": None, "logit_bias": {}}
NEUTRAL |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_DEFAULTS = {
    # As from a generation_config.json.
    "vllm": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.05},
    "sglang": {"temperature": 1, "top_k": -1},
    "trtllm-serve": {"temperature": 1},
}
_TRTLLM_FIELDS = {*NEUTRAL} - {"guide"} | {"model", "prompt", "max_tokens", "min_tokens", "stream", "stream_options"}
_TRTLLM_FIELDS |= {"stop", "stop_token_ids", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output"}
_TRTLLM_FIELDS |= {"logprobs", "detokenize", "response_format", "lora_request", "prompt_ignore_length"}


@cache
def tokenizer(folder):
    return tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")


def continuation(prompt, count, adapter="", ends_at=None, **settings):
    """The ids that follow those of `prompt`. The end token is at the position `ends_at` of prompt and answer."""
    ids, state = list(prompt), [adapter, *((NEUTRAL | settings)[name] for name in NEUTRAL)]
    state = [round(float(value), 4) if isinstance(value, int | float) else value for value in state]
    for _ in range(count):
        # The hundred tokens from 1000 on are plain ASCII.
        ids.append(END_ID if len(ids) == ends_at else 1000 + zlib.crc32(json.dumps([state, ids]).encode()) % 100)
    return ids[len(prompt) :]


class CompletionMock(Mock):
    def __init__(self, dialect, adapters, folder, name):
        dialect, _, self.version = dialect.partition(" ")  # "trtllm-serve 1.3.0"; without a version it is 1.2
        super().__init__(dialect, adapters, "")
        self.tokenizer, self.name = tokenizer(folder), name

    async def models(self, _):
        length = {} if self.dialect == "trtllm-serve" else {"max_model_len": CONTEXT_TOKENS}
        cards = [{"id": self.name} | length, *({"id": name, "parent": self.name} for name in self.adapters)]
        return web.json_response({"data": [card | {"owned_by": OWNERS[self.dialect]} for card in cards]})

    async def tell_version(self, _):
        return web.json_response({"version": self.version})

    async def tokenize(self, request):
        body = await request.json()
        if self.mode["status"] != 200:
            return refusal(self.mode["status"], "as told")
        if self.dialect == "trtllm-serve":  # it always adds special tokens, and this model is given a start token
            return web.json_response({"tokens": [START_ID, *self.tokenizer.encode(body["prompt"]).ids]})
        ids = self.tokenizer.encode(body["prompt"], add_special_tokens=body.get("add_special_tokens", True)).ids
        return web.json_response({"tokens": ids, "count": len(ids)})

    def settings(self, body):
        """What is in force. Raises ValueError where the server refuses."""
        if self.dialect == "trtllm-serve" and (unknown := body.keys() - _TRTLLM_FIELDS):
            raise ValueError(f"Extra inputs are not permitted: {unknown}")
        if self.dialect == "vllm" and len(body.get("stop") or ()) > 4:
            raise ValueError("stop: List should have at most 4 items")
        given = NEUTRAL | _DEFAULTS[self.dialect] | {k: v for k, v in body.items() if k in NEUTRAL and v is not None}
        if given["top_k"] == {"sglang": 0, "trtllm-serve": -1}.get(self.dialect):
            raise ValueError(f"top_k cannot be {given['top_k']}")
        if given["temperature"] > 2 or (given["seed"] or 0) >= 2**63:
            raise ValueError("temperature must be in [0, 2], and seed a signed 64-bit integer")
        # SGLang reads a seed only with deterministic inference. TensorRT-LLM 1.2's sampler ignores all these.
        old_sampler = ["seed", "min_p", *(name for name in NEUTRAL if "penalty" in name)]
        ignored = {"sglang": ["seed"], "trtllm-serve": [] if self.version else old_sampler}
        unused = [] if given["temperature"] else ["top_k", "top_p", "min_p", "seed"]
        given |= {name: NEUTRAL[name] for name in (*ignored.get(self.dialect, ()), *unused)}
        return given | {"top_k": max(0, given["top_k"]), "guide": self.guide(body)}

    def guide(self, body):
        wanted = body.get("response_format") or {}
        if self.dialect == "trtllm-serve":
            return None  # unless it was started with a `guided_decoding_backend`
        if wanted.get("type") in ("json_object", "json_schema"):
            return wanted["json_schema"]["schema"] if "json_schema" in wanted else "json"
        holder, grammar = (
            (body, "ebnf") if self.dialect == "sglang" else (body.get("structured_outputs", {}), "grammar")
        )
        return holder.get("regex") or holder.get(grammar)

    def ends(self, body):
        if body.get("ignore_eos"):
            return [] if self.dialect == "sglang" else body.get("stop_token_ids") or []
        return [END_ID, *(body.get("stop_token_ids") or ())]

    async def generate(self, request, body, adapter):
        if "messages" in body:
            return refusal(400, "it has no chat template")
        try:
            settings = self.settings(body)
        except ValueError as error:
            flat = {"object": "error", "message": str(error), "code": 400}
            return refusal(400, str(error)) if self.dialect == "vllm" else web.json_response(flat, status=400)
        mode, prompt, count = self.mode, body["prompt"], body.get("max_tokens") or 16
        prompt = self.tokenizer.encode(prompt).ids if isinstance(prompt, str) else prompt
        ends_at = mode["stops_at"] if (mode["stops_at"] or 0) >= len(prompt) + body.get("min_tokens", 0) else None
        ids, ends = continuation(prompt, count, adapter, ends_at, **settings), self.ends(body)
        ids = ids[: next((at + 1 for at, token in enumerate(ids) if token in ends), count)]
        finish = "stop" if ids[-1] in ends else "length"
        shown = ids[:-1] if finish == "stop" else ids

        def usage(made):
            return {"usage": {"prompt_tokens": len(prompt), "completion_tokens": made}}

        def choice(start, end):
            new = {"index": 0, "text": self.tokenizer.decode(shown[start:end]), "finish_reason": None}
            if self.dialect == "trtllm-serve":
                if not body.get("detokenize", True):
                    new |= {"text": "", "token_ids": ids[start:end]}
            elif body.get("return_token_ids") and "return_token_ids" not in mode["without"]:
                new |= {"token_ids": ids[start:end], "prompt_token_ids": None if start else prompt}
            if body.get("logprobs") is not None and "logprobs" not in mode["without"]:
                tokens = [self.tokenizer.decode([token], False) for token in ids[start:end]]
                new["logprobs"] = {"tokens": tokens, "token_logprobs": [-token / 1024 for token in ids[start:end]]}
            return {"model": body["model"], "choices": [new | {"finish_reason": finish if end >= len(ids) else None}]}

        if not body.get("stream"):
            return web.json_response(choice(0, len(ids)) | usage(len(ids)))
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        options, size = body.get("stream_options") or {}, mode["tokens_per_event"]
        for at in range(0, len(ids), size):
            while mode["after"] == at and mode["then"] == "wait":
                await asyncio.sleep(0.01)
            if mode["after"] == at:
                request.transport.close()
                return stream
            so_far = usage(min(len(ids), at + size)) if options.get("continuous_usage_stats") else {}
            await stream.write(f"data: {json.dumps(choice(at, at + size) | so_far)}\n\n".encode())
        if options.get("include_usage"):
            await stream.write(f"data: {json.dumps({'choices': []} | usage(len(ids)))}\n\n".encode())
        await stream.write(b"data: [DONE]\n\n")
        return stream

    async def detokenize(self, request):
        return web.json_response({"prompt": self.tokenizer.decode((await request.json())["tokens"], False)})

    def app(self):
        app = web.Application()
        app.add_routes([web.route("*", "/mock", self.control), web.get("/health", self.health)])
        app.add_routes([web.get("/v1/models", self.models), web.post("/v1/completions", self.infer)])
        if self.version:
            app.add_routes([web.get("/version", self.tell_version), web.post("/_internal/tokenize", self.tokenize)])
        if self.dialect != "trtllm-serve":
            app.add_routes([web.post("/tokenize", self.tokenize), web.post("/detokenize", self.detokenize)])
        return app


class CompletionServer(MockServer):
    def __init__(self, dialect, folder, adapters=(), name=BASE):
        """`folder` holds the tokenizer, and `name` is what it says that it serves."""
        super().__init__()
        port = self.url.rpartition(":")[2]
        self._command = [sys.executable, "-m", __name__, port, dialect, str(folder), name, *adapters]


if __name__ == "__main__":
    port, dialect, folder, name, *adapters = sys.argv[1:]
    app = CompletionMock(dialect, adapters, folder, name).app()
    web.run_app(app, host="127.0.0.1", port=int(port), print=None, access_log=None, handler_cancellation=True)
