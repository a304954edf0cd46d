"""Runs a Generate on a Triton server: by token ids where its model takes them, and otherwise by text."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Any, cast

from tritonclient.grpc import service_pb2 as pb

from router.backends.server import Unable
from router.backends.triton.exchange import TritonExchange
from router.backends.triton.models import ServedModel
from router.backends.watchdog import Phase
from router.core.errors import Code, invalid
from router.core.messages import Delta, Finish, Job
from router.core.passthrough import TritonCall
from router.core.request import Generate
from router.model.answer import Answer, Tokens
from router.model.language import LanguageModel
from router.model.text_answer import TextAnswer
from router.model.tokenizer import PlainTokenizer
from router.protocols.tensors import read_outputs, word_list
from router.protocols.triton import error_in
from router.scheduling.slices import slice_end

_MOST_TOP_K = 1024  # TensorRT-LLM would quietly lower a larger one
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


class GenerateExchange(TritonExchange):
    def __init__(self, find_model: Callable[[Generate], Awaitable[LanguageModel]], *parts: Any) -> None:
        super().__init__(*parts)
        self._find_model, self._body = find_model, cast(Generate, self.attempt.request.body)

    async def run(self) -> None:
        self._served = cast(ServedModel, await self._find_model(self._body))
        self._tokenizer = cast(PlainTokenizer, self._served.encoder.plain)
        await (self._run_ids() if self._served.gives_ids else self._run_text())

    def deliver(self, message: pb.ModelStreamInferResponse, final: bool) -> None:
        if message.error_message:
            raise error_in(message)
        read = self._read_ids if self._served.gives_ids else self._read_text
        delta = read(read_outputs(message.infer_response), final)
        if delta.tokens or delta.text or delta.finish:
            self.attempt.output(delta, len(delta.tokens))
        if delta.finish:
            self.end()
            if not final:
                self.cancel()

    async def _run_ids(self) -> None:
        """The engine sets KV cache aside for all that it is asked for, so a long answer is asked for in slices."""
        body, sampling, model = self._body, self._body.sampling, self._served.signature
        made, slice_tokens = self.attempt.progress.ids, self.attempt.request.slice_tokens
        job = Job(id=self.attempt.id, prompt=body.prompt.tolist(), sampling=sampling, generated=made.tolist())
        self._answer = Answer(job, self._tokenizer)
        excludes = "exclude_input_in_output" in model.fields or model.flag("exclude_input_in_output")
        while not self.over:
            end = slice_end(len(body.prompt), len(made), sampling.max_tokens, slice_tokens, answer_cache=False)
            self._end = end if end <= body.resumable_tokens else sampling.max_tokens
            prompt, least = body.prompt + made, max(0, sampling.min_tokens - len(made))
            self._echoed = 0 if model.decoupled or excludes else len(prompt)
            # A stop word stays in the output and `end_id` does not, so only the first tells an end from a full context.
            self._hides_end = bool(sampling.end_ids and (least or sampling.guide or model.is_routers_own))
            values = {"prompt": prompt, "input_lengths": len(prompt), "max_tokens": self._end - len(made)}
            values["min_tokens"] = min(least, self._end - len(made)) if least and sampling.end_ids else None
            values["end_ids"] = sampling.end_ids[0] if self._hides_end else None
            values["stop_ids"] = word_list([] if least else [[token] for token in sampling.end_ids] + sampling.stop_ids)
            values["bad_ids"] = word_list(sampling.bad_ids)
            if bias := sampling.logit_bias:
                values["logit_bias"] = [bias.get(token, 0.0) for token in range(self._served.limits.vocab_size)]
            await self._call(values)

    def _read_ids(self, outputs: dict[str, list[Any]], final: bool) -> Delta:
        ids = outputs.get("output_ids", [])[self._echoed : outputs.get("sequence_length", [None])[0]]
        made = self.attempt.progress.ids
        tokens = Tokens(self.attempt.id, ids, finished=final and len(made) + len(ids) < self._end)
        if self._body.sampling.logprobs is not None:  # some releases give all of them so far
            tokens.logprobs = outputs["output_log_probs"][-len(ids) :] if ids else []
        delta = self._answer.add(tokens, cut_short="stop" if self._hides_end else "length")
        made.extend(delta.tokens)
        return delta

    async def _run_text(self) -> None:
        served, sampling, ids = self._served, self._body.sampling, self._body.prompt.tolist()
        if sampling.end_ids != served.end_ids:
            raise invalid("'stop_token_ids' and 'ignore_eos' cannot be honoured by servers that take only text")
        start = await served.encode("", True)  # the server adds these itself
        rest = ids[len(start) :] if ids[: len(start)] == start else ids
        prompt = await served.encoder.decode(rest)
        if await served.encode(prompt, True) != start + rest:
            raise invalid("the prompt's tokens are not those of any text, and this model's servers take only text")
        self._text_answer, self._text, self._count = TextAnswer(sampling), "", 0
        values: dict[str, Any] = {"prompt": prompt, "max_tokens": sampling.max_tokens}
        if "stop_words" in served.signature.inputs:  # the llmapi backend knows every end token, and the others one
            ends = [self._tokenizer.decode([token], False) for token in served.end_ids]
            values["stop"] = sampling.stop + ends or None
        await self._call(values | {"return_finish_reason": True, "return_num_output_tokens": True})

    def _read_text(self, outputs: dict[str, list[Any]], final: bool) -> Delta:
        """Each response has all the text so far. Where the server does not count, a streamed one has one more token."""
        whole, most = b"".join(outputs.get("text_output", ())).decode(errors="replace"), self._body.sampling.max_tokens
        new = (whole if final else whole.rstrip("\ufffd"))[len(self._text) :]
        self._text += new
        reason, counts = outputs.get("finish_reason", [None])[0], outputs.get("num_output_tokens")
        if counts or reason == b"length":
            count = counts[0] if counts else 1 if self._served.streams else most
        else:
            count = int(bool(new) or not final) if self._served.streams else len(self._tokenizer.encode(new, False))
        self._count += count
        finish: Finish = "length" if reason == b"length" or (not reason and self._count >= most) else "stop"
        return self._text_answer.add(new, self._count, None, finish if final else None)

    async def _call(self, values: dict[str, Any]) -> None:
        served, model, request = self._served, self._served.signature, self.attempt.request
        values |= {"stream": served.streams, "exclude_input_in_output": True} | self._sampling()
        if adapter := request.adapter:
            task_id = adapter.weights.id if adapter.weights else adapter.task_id
            field, value = ("lora_name", adapter.name) if task_id is None else ("lora_task_id", task_id)
            if field not in model.fields:
                raise Unable(Code.INVALID_ARGUMENT, f"the servers' model has no `{field}` input, to take an adapter")
            values[field] = value
        if request.caller.cache_salt and served.limits.prefix_cache and not self._health.is_router:
            raise invalid("'cache_salt' cannot be honoured by Triton; set `enable_kv_cache_reuse` to false there")
        message = model.request(served.name, values)
        message.parameters["triton_enable_empty_final_response"].bool_param = True
        if request.caller.passes_priority:
            message.parameters["priority"].int64_param = model.priority_level(request.caller.priority)
        self.phase, self._answering = Phase.UNSEEN, False
        batch = (1,) * model.batched
        await self.relay(TritonCall(message.SerializeToString(), served.name, headers=self._body.headers, batch=batch))

    def _sampling(self) -> dict[str, Any]:
        sampling, is_triton = self._body.sampling, not self._served.signature.is_routers_own
        values = {name: getattr(sampling, name) for name in sampling.features(("min_p", *_PENALTIES))}
        values["logprobs"] = sampling.logprobs is not None or None
        if guide := sampling.guide:
            values |= {"guide": guide.kind, "guided_decoding_guide": guide.source or None}
        if not sampling.temperature:
            # By default log probabilities are normalised among the top k, which would make each of them 0.
            return values | ({"top_p": 1e-6} if values["logprobs"] and is_triton else {"top_k": 1})
        if sampling.top_k > _MOST_TOP_K and is_triton:
            raise invalid(f"'top_k' is {sampling.top_k}, and TensorRT-LLM takes at most {_MOST_TOP_K}; 0 turns it off")
        # Without `top_p` TensorRT-LLM stays greedy, and without a seed it gives every request the same one.
        values["seed"] = secrets.randbits(63) if sampling.seed is None and is_triton else sampling.seed
        return values | {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
