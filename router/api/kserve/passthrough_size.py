"""Reads a language model's sizes from a request's tensors. What cannot be read is left for the server to refuse."""

from array import array
from contextlib import suppress

from tritonclient.grpc import service_pb2 as pb

from router.api.admit import Size
from router.core.errors import RequestError
from router.protocols.tensors import DTYPES, raw_input
from router.protocols.triton_schemas import INPUTS

_FIELDS = {name: one.field for name, one in INPUTS.items() if one.field in ("max_tokens", "stream", "beam_width", "n")}
_UNSTATED_MAX_TOKENS = 256
_MOST_BYTES = 8192  # of an input that has a number for each row


def size_of(message: pb.ModelInferRequest) -> Size:
    numbers: dict[str | None, int] = {}
    size = Size()
    with suppress(RequestError, KeyError, ValueError):
        for index, tensor in enumerate(message.inputs):
            if (name := tensor.name) in ("text_input", "input_ids"):
                raw = raw_input(message, index)
                size.rows = max(1, min(len(raw), tensor.shape[0])) if len(tensor.shape) > 1 else 1
                if tensor.datatype == "BYTES":
                    size.prompts = [raw[4:]]  # without its length
                else:
                    size.prompts = [array("I", raw[: len(raw) // 4 * 4])[:: 2 if "64" in tensor.datatype else 1]]
            elif name in _FIELDS and ("INT" in tensor.datatype or tensor.datatype == "BOOL"):
                values = array(DTYPES[tensor.datatype].char.replace("?", "B"), raw_input(message, index)[:_MOST_BYTES])
                numbers[_FIELDS[name]] = max(values, default=0)
    size.max_tokens = max(1, numbers.get("max_tokens", _UNSTATED_MAX_TOKENS))
    size.sequences = size.rows * max(1, numbers.get("beam_width", 1), numbers.get("n", 1))
    size.watched, size.cached = bool(size.prompts and numbers.get("stream")), size.rows == 1
    return size
