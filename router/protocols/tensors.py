"""KServe tensors: little-endian and row-major, with a four-byte length before each BYTES element."""

import math
import struct
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

import ml_dtypes
import numpy as np
from tritonclient.grpc import service_pb2 as pb

from router.core.errors import invalid, quote

Array = np.ndarray[Any, np.dtype[Any]]

DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
}
_MOST_DIMENSIONS = 16
_LENGTH = struct.Struct("<I")


def pack(datatype: str, values: Sequence[Any]) -> bytes:
    if DTYPES[datatype].kind in "iu":  # numpy 1, which TensorRT-LLM needs, would wrap a value that does not fit
        return array(DTYPES[datatype].char, values).tobytes()
    if datatype != "BYTES":
        with np.errstate(over="ignore"):
            return np.array(values, DTYPES[datatype]).tobytes()
    elements = (value.encode() if isinstance(value, str) else value for value in values)
    return b"".join(_LENGTH.pack(len(element)) + element for element in elements)


def pack_text(text: str) -> bytes:
    data = text.encode()
    return _LENGTH.pack(len(data)) + data


def unpack(tensor: Any, raw: bytes) -> Array:
    """The values of an input or an output, in its shape. BYTES elements stay bytes."""
    shape, dtype = _shape(tensor), _dtype(tensor)
    count = math.prod(shape)
    if tensor.datatype == "BYTES":
        return np.array(_split(tensor, raw, count), object).reshape(shape)
    if len(raw) != count * dtype.itemsize:
        raise invalid(f"{_name(tensor)} has {len(raw)} bytes, and its shape {shape} needs {count * dtype.itemsize}")
    return np.frombuffer(raw, dtype).reshape(shape)


def word_list(words: list[list[int]]) -> list[list[int]] | None:
    """TensorRT-LLM's form: a row of the words' tokens end to end, and one of where each word ends, padded with -1."""
    tokens, ends = list(chain(*words)), list(accumulate(map(len, words)))
    return [tokens, ends + [-1] * (len(tokens) - len(ends))] if words else None


def read_outputs(response: pb.ModelInferResponse) -> dict[str, list[Any]]:
    """Each output's values as a flat list."""
    pairs = zip(response.outputs, response.raw_output_contents, strict=False)
    return {tensor.name: unpack(tensor, raw).ravel().tolist() for tensor, raw in pairs}


def raw_inputs(request: pb.ModelInferRequest) -> Iterator[tuple[Any, bytes]]:
    """Each input with its bytes, whichever of the two ways it was sent in."""
    raws = request.raw_input_contents
    if raws and len(raws) != len(request.inputs):
        raise invalid(f"raw_input_contents has {len(raws)} entries for {len(request.inputs)} inputs")
    for index, tensor in enumerate(request.inputs):
        typed = tensor.contents.ListFields()
        if raws and typed:
            raise invalid(
                "contents field must not be specified when using raw_input_contents "
                f"for {quote(tensor.name)} for model {quote(request.model_name)}"
            )
        yield tensor, raws[index] if raws else _pack_typed(tensor, typed)


def raw_input(request: pb.ModelInferRequest, index: int) -> bytes:
    """One input's bytes, without a copy of any other's."""
    raws, tensor = request.raw_input_contents, request.inputs[index]
    return bytes(raws[index]) if index < len(raws) else _pack_typed(tensor, tensor.contents.ListFields())


def add_input(request: pb.ModelInferRequest, name: str, datatype: str, shape: Sequence[int], raw: bytes) -> None:
    request.inputs.add(name=name, datatype=datatype, shape=shape)
    request.raw_input_contents.append(raw)


def _pack_typed(tensor: Any, typed: list[tuple[Any, Any]]) -> bytes:
    dtype = _dtype(tensor)
    kind = {"i": "int", "u": "uint", "b": "bool", "O": "bytes"}.get(dtype.kind, tensor.datatype.lower())
    field = f"{kind}{'64' if dtype.kind in 'iu' and dtype.itemsize == 8 else ''}_contents"
    if any(descriptor.name != field for descriptor, _ in typed):
        raise invalid(f"{_name(tensor)} is {tensor.datatype}, and its values are in {typed[0][0].name}")
    try:
        return pack(tensor.datatype, list(typed[0][1]) if typed else [])
    except OverflowError as error:
        raise invalid(f"{_name(tensor)} holds a value that does not fit {tensor.datatype}") from error


def _split(tensor: Any, raw: bytes, count: int) -> list[bytes]:
    elements: list[bytes] = []
    at = 0
    while at + _LENGTH.size <= len(raw) and len(elements) < count:
        start, at = at + _LENGTH.size, at + _LENGTH.size + _LENGTH.unpack_from(raw, at)[0]
        elements.append(raw[start:at])
    if at != len(raw) or len(elements) != count:
        raise invalid(f"{_name(tensor)} does not hold the {count} length-prefixed strings that its shape needs")
    return elements


def _shape(tensor: Any) -> list[int]:
    shape = list(tensor.shape[: _MOST_DIMENSIONS + 1])
    if len(shape) > _MOST_DIMENSIONS or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**31:
        raise invalid(f"{_name(tensor)} has the impossible shape {quote(shape)}")
    return shape


def _dtype(tensor: Any) -> np.dtype[Any]:
    if tensor.datatype not in DTYPES:
        raise invalid(f"{_name(tensor)} has the unknown datatype {quote(tensor.datatype)}")
    return DTYPES[tensor.datatype]


def _name(tensor: Any) -> str:
    return f"tensor {quote(tensor.name)}"
