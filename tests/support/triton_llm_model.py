"""Stand-ins for TensorRT-LLM's Triton models, which triton_llm.py sets up. This file runs in Triton's Python backend.

They follow upstream's source where a client can tell. The C++ backend keeps a stop word in its output and leaves the
end token out, shortens an answer that would outgrow the context, gives all log probabilities so far in each response,
and stays greedy without `top_k` or `top_p`. The llmapi backend gives all text so far in each response.
"""

import json
import os
import threading
import time
from collections import OrderedDict

import numpy as np
import triton_model
import triton_python_backend_utils as pb
from triton_llm_tokens import ToyModel
from triton_model import FINAL, FOLDER, TOKEN_S, array, error, note, scalar

SETTINGS = json.loads(os.environ["MODEL_SETTINGS"])


def response(**outputs):
    return pb.InferenceResponse([pb.Tensor(name, values) for name, values in outputs.items()])


def ints(values):
    return np.array(values, "int32")


def strings(*values):
    return np.array([value.encode() for value in values], object)


def either(request, *names):
    return next((value for name in names if (value := scalar(request, name)) is not None), None)


def words(request, name):
    if (table := array(request, name)) is None:
        return []
    tokens, ends = table[0][0].tolist(), [end for end in table[0][1].tolist() if end >= 0]
    return [tokens[start:end] for start, end in zip([0, *ends], ends, strict=False)]


class Cancelled(Exception):
    pass


class TritonPythonModel:
    adapter = triton_model.TritonPythonModel.adapter

    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        self.parameters = {name: value["string_value"] for name, value in config["parameters"].items()}
        self.inputs = [one["name"] for one in config["input"]]
        self.handle = getattr(self, self.parameters["stands_in_for"])
        self.decoupled = pb.using_decoupled_model_transaction_policy(config)
        self.model, self.adapters = ToyModel(SETTINGS["tokenizer"]), OrderedDict()

    def execute(self, requests):
        if not self.decoupled:
            return [next(self.responses(request, lambda: False))[0] for request in requests]
        for request in requests:
            threading.Thread(target=self.stream, args=(request, request.get_response_sender()), daemon=True).start()

    def stream(self, request, sender):
        for one, last in self.responses(request, sender.is_cancelled):
            sender.send(one, FINAL if last else 0)

    def responses(self, request, cancelled):
        """Each response, and whether it is the last."""
        try:
            yield from self.handle(request, cancelled)
        except Cancelled:
            note("cancelled")
            yield error("Request cancelled by client", pb.TritonError.CANCELLED), True
        except (LookupError, ValueError) as problem:
            yield error(f"Executor failed process requestId 1 due to the following error: {problem}"), True

    def generate(self, request, cancelled, prompt, count, streamed, end_id, stops=(), seed=None, least=0):
        """The tokens and log probabilities so far, and why they ended: after each token, or only at the end."""
        given = {name: array(request, name) for name in self.inputs if name != "lora_weights"}
        seen = {name: values.ravel()[:4096].tolist() for name, values in given.items() if values is not None}
        note("request " + json.dumps(seen | json.loads(request.parameters()), default=bytes.decode))
        if streamed and not self.decoupled:
            raise ValueError("Streaming is only supported if model is deployed using decoupled mode.")
        if len(prompt) > (most := SETTINGS["max_input_len"]):
            raise ValueError(f"Prompt length ({len(prompt)}) exceeds maximum input length ({most}).")
        mark, users = self.adapter(request)
        count, made, logprobs, finish = min(count, SETTINGS["max_seq_len"] - len(prompt)), [], [], None
        users.add(user := object())
        try:
            tokens = self.model.tokens(prompt, "" if mark == "t" else mark, seed)
            while not finish:
                time.sleep(TOKEN_S)
                if cancelled():
                    raise Cancelled
                if self.held(len(made)):
                    continue
                token, logprob = next(tokens)
                if token == end_id and len(made) >= least:
                    finish = "stop"
                else:
                    made.append(self.model.encode(".", False)[0] if token == end_id else token)
                    logprobs.append(logprob)
                    stopped = any(made[-len(stop) :] == stop for stop in stops)
                    finish = "stop" if stopped else "length" if len(made) >= count else None
                if streamed or finish:
                    yield made, logprobs, finish
        finally:
            users.discard(user)

    def held(self, made):
        try:
            return made >= int((FOLDER / "hold").read_text() or 0)
        except FileNotFoundError:
            return False

    def cpp_seed(self, request, top_k, top_p):
        """None is greedy. Without a seed, every request gets the same one."""
        top_k, top_p = scalar(request, top_k), scalar(request, top_p)
        greedy = top_k == 1 or (not top_k and (top_p or 0) < 1e-4)
        return None if greedy else int(either(request, "seed", "random_seed") or 0)

    def echoes(self, request, streamed):
        asked = scalar(request, "exclude_input_in_output")
        return not streamed and not (self.parameters["exclude_input_in_output"] == "true" if asked is None else asked)

    def preprocessing(self, request, cancelled):
        ids = self.model.encode(scalar(request, "QUERY").decode(), self.parameters["add_special_tokens"] != "false")
        given = array(request, "STOP_WORDS_DICT")
        stops = [self.model.encode(word.decode(), False) for word in (() if given is None else given.flat) if word]
        tokens, ends = [token for stop in stops for token in stop], np.cumsum([len(stop) for stop in stops]).tolist()
        end_id = scalar(request, "END_ID")
        outputs = {
            "INPUT_ID": ints([ids]),
            "REQUEST_INPUT_LEN": ints([[len(ids)]]),
            "REQUEST_OUTPUT_LEN": array(request, "REQUEST_OUTPUT_LEN"),
            "STOP_WORDS_IDS": ints([[tokens or [0], ends + [-1] * (max(1, len(tokens)) - len(ends))]]),
            "OUT_END_ID": ints([[self.model.end_id if end_id is None else end_id]]),
        }
        yield response(**outputs), True

    def postprocessing(self, request, cancelled):
        ids = array(request, "TOKENS_BATCH")[0][0][: scalar(request, "SEQUENCE_LENGTH")]
        yield response(OUTPUT=strings(self.model.decode(ids.tolist()))), True

    def tensorrt_llm(self, request, cancelled):
        prompt, streamed, sent = array(request, "input_ids")[0].tolist(), scalar(request, "streaming"), 0
        seed = self.cpp_seed(request, "runtime_top_k", "runtime_top_p")
        count, least = scalar(request, "request_output_len"), either(request, "min_tokens", "min_length") or 0
        ends = scalar(request, "end_id"), words(request, "stop_words_list")
        for made, logprobs, finish in self.generate(request, cancelled, prompt, count, streamed, *ends, seed, least):
            ids, sent = (prompt if self.echoes(request, streamed) else []) + made[sent:], len(made)
            outputs = {"output_ids": ints([[ids]]), "sequence_length": ints([[len(ids)]])}
            if scalar(request, "return_log_probs"):
                # By default they are normalised among the top k, and the top one is certain.
                certain = scalar(request, "runtime_top_k") == 1 and self.parameters["normalize_log_probs"] != "false"
                outputs["output_log_probs"] = np.array([[logprobs]], "float32") * (not certain)
            yield response(**outputs), finish

    def text_pipeline(self, request, cancelled):
        """The three steps in one model. Like them, it decodes each response's tokens alone."""
        prompt, streamed, sent = self.model.encode(scalar(request, "text_input").decode()), scalar(request, "stream"), 0
        given = array(request, "stop_words")
        stops = [self.model.encode(word.decode(), False) for word in (() if given is None else given.flat) if word]
        end_id, seed = scalar(request, "end_id"), self.cpp_seed(request, "top_k", "top_p")
        ends = self.model.end_id if end_id is None else end_id, stops
        answer = self.generate(request, cancelled, prompt, scalar(request, "max_tokens"), streamed, *ends, seed)
        for made, _, finish in answer:
            ids, sent = (prompt if self.echoes(request, streamed) else []) + made[sent:], len(made)
            outputs = {"text_output": strings(self.model.decode(ids))}
            if scalar(request, "return_num_input_tokens"):
                outputs["num_input_tokens"] = ints([[len(prompt)]])
            if scalar(request, "return_num_output_tokens"):
                outputs["num_output_tokens"] = ints([[len(ids)]])
            yield response(**outputs), finish

    def llmapi(self, request, cancelled):
        def given(name):
            return scalar(request, f"sampling_param_{name}")

        prompt, streamed = self.model.encode(scalar(request, "text_input").decode()), scalar(request, "streaming")
        choice = given("temperature"), given("top_k"), given("top_p")
        greedy = choice == (None, None, None) or choice[0] == 0 or choice[1] == 1 or choice[2] == 0
        seed = None if greedy else int.from_bytes(os.urandom(4), "big")  # release 1.2 ignores a request's seed
        answer = self.generate(
            request, cancelled, prompt, given("max_tokens") or 32, streamed, self.model.end_id, (), seed
        )
        for made, _, finish in answer:
            echoed = [] if streamed or given("exclude_input_from_output") else prompt
            outputs = {"text_output": strings(self.model.decode(echoed + made))}
            if scalar(request, "return_finish_reason"):
                outputs["finish_reason"] = strings(str(finish))
            yield response(**outputs), finish
