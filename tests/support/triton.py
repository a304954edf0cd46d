"""Short ways to use the real tritonclient."""

import queue
from contextlib import contextmanager

import numpy as np
import tritonclient.grpc as grpcclient
from tritonclient.utils import np_to_triton_dtype

_DTYPES = {"seed": "uint64", "random_seed": "uint64", "sampling_param_seed": "uint64", "lora_task_id": "uint64"}


def tensors(client=grpcclient, **values):
    """An array goes as it is. A list becomes one row of a batch, and anything else has the shape [1, 1]."""
    inputs = []
    for name, value in values.items():
        if not isinstance(value, np.ndarray):
            row = value if isinstance(value, list) else [value]
            kind = type(np.array(row, object).flat[0])
            value = np.array(
                [row], _DTYPES.get(name) or {str: object, bool: bool, int: "int32", float: "float32"}[kind]
            )
        inputs.append(client.InferInput(name, list(value.shape), np_to_triton_dtype(value.dtype)))
        inputs[-1].set_data_from_numpy(value)
    return inputs


def texts(result, name="text_output"):
    return [value.decode() if isinstance(value, bytes) else value for value in result.as_numpy(name).flat]


def parameter(result, name):
    value = result.get_response().parameters[name]
    return getattr(value, value.WhichOneof("parameter_choice"))


class Stream:
    """One ModelStreamInfer call."""

    def __init__(self, client):
        self.client = client
        self._responses = queue.Queue()

    def callback(self, result, error):
        self._responses.put(error or result)

    def send(self, request_id, model="ensemble", options=None, **values):
        self.client.async_stream_infer(model, tensors(**values), request_id=request_id, **options or {})

    def next(self):
        """A result, or an error."""
        return self._responses.get(timeout=240)

    def collect(self, requests=1):
        """Results by id until that many requests have ended. The client drops an error's id, so those go under None."""
        results = {}
        while requests:
            result = self.next()
            failed = isinstance(result, Exception)
            results.setdefault(None if failed else result.get_response().id, []).append(result)
            requests -= failed or parameter(result, "triton_final_response")
        return results


@contextmanager
def open_stream(address, headers=None):
    with grpcclient.InferenceServerClient(address) as client:
        stream = Stream(client)
        client.start_stream(stream.callback, headers=headers)
        try:
            yield stream
        finally:
            client.stop_stream(cancel_requests=True)


def joined(results):
    return "".join(text for result in results for text in texts(result))
