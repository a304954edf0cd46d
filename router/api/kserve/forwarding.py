"""What of a client's request goes on to a Triton server, and what the scheduler can tell from it."""

import math
import re
from contextlib import suppress

from tritonclient.grpc import service_pb2 as pb

from router.api.access import Client
from router.api.kserve.schemas import INPUTS
from router.backends.triton.body import STATUS_HEADER, Metadata
from router.errors import Code, RequestError, quote
from router.request import Request, slot_key
from router.scheduling.prefixes import BLOCK_TOKENS, CHARACTERS_PER_TOKEN, hash_blocks
from router.tensors import DTYPES, raw_input, unpack

# These describe one connection or one body, and gRPC sets its own.
_NOT_PASSED = re.compile(
    r"connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|http2-settings|host|expect|user-agent"
    r"|accept-encoding|content-.*|inference-header-content-length|grpc-.*|x-router-.*"
)
_NAME, _VALUE = re.compile(r"[0-9a-z_.-]+"), re.compile(r"[ -~]*")
_MOST_HASHED_BYTES = 2048 * BLOCK_TOKENS * CHARACTERS_PER_TOKEN
_FIELDS = {name: one.field for name, one in INPUTS.items() if one.field in ("max_tokens", "stream", "beam_width", "n")}
_USUAL_MAX_TOKENS = 256


def passed_headers(client: Client, route: str) -> Metadata:
    """Those that gRPC can carry."""
    dropped = {name.strip() for name in client.headers.get("connection", "").lower().split(",")}
    dropped.update(client.withheld_headers)
    metadata: Metadata = []
    if route.startswith("generate"):  # HTTP needs each error's status
        dropped.add(STATUS_HEADER)
        metadata.append((STATUS_HEADER, "true"))
    for given, value in client.headers.items():
        if (name := given.lower()) not in dropped and _NAME.fullmatch(name) and not _NOT_PASSED.fullmatch(name):
            if isinstance(value, bytes) if name.endswith("-bin") else _VALUE.fullmatch(value):
                metadata.append((name, value))
    return metadata


def refuse_shared_memory(request: pb.ModelInferRequest) -> None:
    for tensor in (*request.inputs, *request.outputs):
        if "shared_memory_region" in tensor.parameters:
            problem = f"tensor {quote(tensor.name)} names shared memory, which belongs to one server"
            raise RequestError(Code.UNIMPLEMENTED, f"{problem}; send its data in the request")


def estimate(request: Request, message: pb.ModelInferRequest) -> None:
    """Fills in a language model's sizes. What cannot be read is left for the server to refuse."""
    numbers: dict[str | None, int] = {}
    prompt, rows = b"", 1
    with suppress(RequestError):
        for index, tensor in enumerate(message.inputs):
            if tensor.name in ("text_input", "input_ids"):
                prompt = raw_input(message, index)
                rows = max(1, min(len(prompt), tensor.shape[0])) if len(tensor.shape) > 1 else 1
                width = DTYPES["INT64"].itemsize if tensor.datatype == "INT64" else CHARACTERS_PER_TOKEN
                request.prompt_tokens = max(1, math.ceil(len(prompt) / width / rows))
                prompt = prompt[4:] if tensor.datatype == "BYTES" else prompt  # without its length
            elif tensor.name in _FIELDS and ("INT" in tensor.datatype or tensor.datatype == "BOOL"):
                numbers[_FIELDS[tensor.name]] = int(unpack(tensor, raw_input(message, index)).max(initial=0))
    if request.prompt_tokens:
        request.max_tokens = min(2**20, max(1, numbers.get("max_tokens", _USUAL_MAX_TOKENS)))
        request.sequences = min(1024, rows * max(1, numbers.get("beam_width", 1), numbers.get("n", 1)))
        request.watched = bool(numbers.get("stream"))
        salt = request.caller.cache_scope, slot_key(request.adapter)
        request.blocks = hash_blocks(prompt[:_MOST_HASHED_BYTES], salt) if rows == 1 else ()
