"""The models that real Triton servers run in tests. This file runs in Triton's Python backend.

`ensemble` streams tokens, and keeps adapters and takes stops as the TensorRT-LLM backend does. Some prompts are orders:
`fail` and `refuse` give an error late and at once, `warn` one that is not the end, `wait` holds the first token back
while the file `hold` exists, and `big` makes tokens of 64 KiB. No token at all is made while the file `hang` exists.
"""

import json
import os
import threading
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
FOLDER = Path(os.environ["MODEL_FOLDER"])
TOKEN_S, LORA_SLOTS = float(os.environ["MODEL_TOKEN_S"]), int(os.environ["MODEL_LORA_SLOTS"])


def array(request, name):
    tensor = pb.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()


def scalar(request, name):
    return None if (values := array(request, name)) is None else values.flat[0]


def text(value):
    return pb.InferenceResponse([pb.Tensor("text_output", np.array([value], object))])


def error(message, *code):
    return pb.InferenceResponse(error=pb.TritonError(message, *code))


def note(event):
    with (FOLDER / "events").open("a") as file:
        file.write(event + "\n")


class TritonPythonModel:
    def initialize(self, arguments):
        self.handle = getattr(self, arguments["model_name"])
        self.sequences, self.running, self.adapters = {}, {}, OrderedDict()

    def execute(self, requests):
        responses = [self.handle(request) for request in requests]
        return None if self.handle == self.ensemble else responses

    def echo(self, request):
        parameters = json.loads(request.parameters())
        time.sleep(parameters.get("sleep_ms", 0) / 1000)
        if "error" in parameters:
            return error(parameters["error"])
        seen = np.array([json.dumps(parameters, sort_keys=True)], object)
        return pb.InferenceResponse([pb.Tensor("data_out", array(request, "data")), pb.Tensor("seen", seen)])

    def total(self, request):
        if request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            self.sequences[request.correlation_id()] = []
        values = self.sequences[request.correlation_id()]
        values.append(scalar(request, "value"))
        return pb.InferenceResponse([pb.Tensor("values", np.array([values], "int32"))])

    def ensemble(self, request):
        sender = request.get_response_sender()
        if scalar(request, "stop"):
            if stopped := self.running.get(request.request_id()):
                stopped.set()
            return sender.send(pb.InferenceResponse([]), FINAL)
        try:
            mark, users = self.adapter(request)
        except LookupError as problem:
            return sender.send(
                error(f"Executor failed process requestId 1 due to the following error: {problem}"), FINAL
            )
        stopped = self.running[request.request_id()] = threading.Event()
        users.add(stopped)
        prompt, count = scalar(request, "text_input").decode(), int(scalar(request, "max_tokens"))
        streamed, request_id = scalar(request, "stream"), request.request_id()

        def run():
            last = self.generate(sender, prompt, mark, count, streamed, stopped)
            users.discard(stopped)
            self.running.pop(request_id, None)
            sender.send(last, FINAL)

        threading.Thread(target=run, daemon=True).start()

    def adapter(self, request):
        """What marks its tokens, and the requests that use it."""
        if (task_id := scalar(request, "lora_task_id")) is None:
            return "t", set()
        if (weights := array(request, "lora_weights")) is not None:
            note(f"weights {task_id}")
        if task_id not in self.adapters:
            if weights is None:
                raise LookupError(f"LoRA task {task_id} not found in cache. Please send LoRA weights with request")
            if len(self.adapters) >= LORA_SLOTS:
                if not (idle := [key for key, (_, users) in self.adapters.items() if not users]):
                    note("full")
                    raise LookupError("Cache is full. There are no done tasks to evict")
                del self.adapters[idle[0]]
            self.adapters[task_id] = f"w{weights.flat[0]:g}:", set()
        self.adapters.move_to_end(task_id)
        return self.adapters[task_id]

    def generate(self, sender, prompt, mark, count, streamed, stopped):
        """Returns the last response, if there is one."""
        tokens = []
        while len(tokens) < count:
            if stopped.wait(TOKEN_S):
                note(f"stopped {prompt}")
                return text("")
            if sender.is_cancelled():
                note(f"cancelled {prompt}")
                return error("cancelled", pb.TritonError.CANCELLED)
            if (FOLDER / "hang").exists() or (prompt == "wait" and (FOLDER / "hold").exists()):
                continue
            if prompt == "refuse":
                return error("no thanks", pb.TritonError.INVALID_ARG)
            if prompt == "fail" and tokens:
                return error("boom")
            if prompt == "warn" and len(tokens) == 1:
                sender.send(error("careful"))
            tokens.append("x" * 65536 if prompt == "big" else f"{mark}{len(tokens)} ")
            if streamed:
                sender.send(text(tokens[-1]))
        return None if streamed else text("".join(tokens))
