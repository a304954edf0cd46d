"""python -m tests.hosts.load TRITON_MODEL OPENAI_MODEL: calls the router on loopback until its input closes.

It prints a line of JSON for each request. No client retries, so every failure shows.
"""

import json
import sys
import threading
import time

import openai
import tritonclient.grpc as grpcclient

from tests.support.triton import open_stream, parameter, tensors, texts

APIS = ("grpc_stream", "grpc", "chat_stream", "completion")
CLIENTS = 16
TOKENS = 30
_GRPC = "127.0.0.1:8001"
_MOST_REQUESTS, _MOST_S = 400, 240


class Client(threading.Thread):
    printing, stop = threading.Lock(), threading.Event()

    def __init__(self, number):
        super().__init__()
        self.api, self.prompt, self.tokens = APIS[number % len(APIS)], f"{number} is a number", TOKENS + number
        self.triton_model, self.openai_model = sys.argv[1:]
        self.openai = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none", max_retries=0, timeout=60)

    def run(self):
        give_up = time.monotonic() + _MOST_S
        for _ in range(_MOST_REQUESTS):
            record = {"api": self.api, "prompt": self.prompt, "worker": None, "text": "", "error": None}
            try:
                for worker, text in getattr(self, self.api)():
                    record |= {"worker": worker, "text": record["text"] + text}
            except Exception as error:
                record["error"] = repr(error) + str(error)
            with self.printing:
                print(json.dumps(record), flush=True)
            if self.stop.wait(0.01) or time.monotonic() > give_up:
                return

    def grpc_stream(self):
        with open_stream(_GRPC) as stream:
            options = {"enable_empty_final_response": True}
            stream.send("1", self.triton_model, options, text_input=self.prompt, max_tokens=self.tokens, stream=True)
            while not isinstance(result := stream.next(), Exception):
                if result.get_response().outputs:
                    yield parameter(result, "router_worker"), "".join(texts(result))
                if parameter(result, "triton_final_response"):
                    return
            raise result

    def grpc(self):
        with grpcclient.InferenceServerClient(_GRPC) as client:
            inputs = tensors(text_input=self.prompt, max_tokens=self.tokens)
            result = client.infer(self.triton_model, inputs, client_timeout=60)
            yield parameter(result, "router_worker"), "".join(texts(result))

    def chat_stream(self):
        messages = [{"role": "user", "content": self.prompt}]
        stream = self.openai.chat.completions.create(messages=messages, stream=True, **self._ask())
        for chunk in stream:
            yield stream.response.headers["x-router-worker"], chunk.choices[0].delta.content or ""

    def completion(self):
        response = self.openai.completions.with_raw_response.create(prompt=self.prompt, **self._ask())
        yield response.headers["x-router-worker"], response.parse().choices[0].text

    def _ask(self):
        return {"model": self.openai_model, "max_tokens": self.tokens, "temperature": 0}


if __name__ == "__main__":
    for number in range(CLIENTS):
        Client(number).start()
    sys.stdin.read()
    Client.stop.set()
