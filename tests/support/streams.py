"""Long answers, read in the background through each API, so that a test can act while they run."""

import json
import threading
import urllib.request

import openai

from tests.support.triton import open_stream, parameter, texts

APIS = ("grpc", "generate_stream", "completions", "generate")


class Reader(threading.Thread):
    def __init__(self, router, api, prompt="Hi", max_tokens=400, model="tiny", **inputs):
        super().__init__(daemon=True)
        self.router, self.api, self.prompt, self.model = router, api, prompt, model
        self.inputs = {"max_tokens": max_tokens, **inputs}
        self.pieces, self.error, self.worker = [], None, None
        self.start()

    @property
    def text(self):
        self.join(240)
        assert not self.is_alive() and self.error is None, self.error
        return "".join(self.pieces)

    def run(self):
        try:
            getattr(self, f"_{self.api}")()
        except Exception as error:
            self.error = error

    def _grpc(self):
        with open_stream(self.router.grpc) as stream:
            stream.send("1", self.model, text_input=self.prompt, stream=True, **self.inputs)
            while True:
                if isinstance(result := stream.next(), Exception):
                    raise result
                self.worker = parameter(result, "router_worker")
                self.pieces += texts(result)
                if parameter(result, "triton_final_response"):
                    return

    def _generate_stream(self):
        body = json.dumps({"text_input": self.prompt, "stream": True, **self.inputs}).encode()
        with urllib.request.urlopen(f"{self.router.url}/v2/models/{self.model}/generate_stream", body) as response:
            self.worker = response.headers["x-router-worker"]
            for event in (json.loads(line[6:]) for line in response if line.strip()):
                if "error" in event:
                    raise RuntimeError(event["error"])
                self.pieces.append(event["text_output"])

    def _generate(self):
        self.pieces.append(self.router.text(self.prompt, self.model, **self.inputs))

    def _completions(self):
        with openai.OpenAI(base_url=f"{self.router.url}/v1", api_key="none", max_retries=0) as client:
            ask = {"temperature": 0} | self.inputs
            stream = client.completions.create(model=self.model, prompt=self.prompt, stream=True, extra_body=ask)
            self.worker = stream.response.headers["x-router-worker"]
            for chunk in stream:
                self.pieces.append(chunk.choices[0].text)
