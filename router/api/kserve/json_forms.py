"""Triton's JSON bodies, to and from its gRPC messages."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from google.protobuf.message import Message
from msgspec import Meta, Struct
from tritonclient.grpc import service_pb2 as pb

from router.api.kserve.reply import FINAL, WORKER
from router.core.errors import invalid, quote
from router.core.json import to_json
from router.protocols.tensors import DTYPES, add_input, pack, unpack
from router.transport.web import parse_json

Size = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
BinaryChoice = Mapping[str, bool]  # for any output, whether the client wants it as bytes after the JSON


class _Tensor(Struct):
    name: str
    datatype: str = ""
    shape: list[Size] = []
    parameters: dict[str, Any] = {}
    data: list[Any] | None = None


class _Infer(Struct):
    inputs: Annotated[list[_Tensor], Meta(max_length=4096)]
    id: str = ""
    parameters: dict[str, Any] = {}
    outputs: Annotated[list[_Tensor], Meta(max_length=4096)] = []


def read_infer(request: pb.ModelInferRequest, header: bytes, binary: memoryview, any_length: bool) -> BinaryChoice:
    body: _Infer = parse_json(header, _Infer, any_length)
    request.id, default = body.id, bool(body.parameters.pop("binary_data_output", False))
    chosen = {one.name: bool(one.parameters.pop("binary_data", default)) for one in body.outputs}
    _set_parameters(request.parameters, body.parameters)
    for tensor in body.inputs:
        size = tensor.parameters.pop("binary_data_size", None)
        if size is None:
            raw = _pack_json(tensor.name, tensor.datatype, _flatten(tensor.data or []))
        elif isinstance(size, int) and 0 <= size <= len(binary):
            raw, binary = bytes(binary[:size]), binary[size:]
        else:
            raise invalid(
                f"input {quote(tensor.name)} has binary_data_size {quote(size)}, with {len(binary)} bytes left"
            )
        add_input(request, tensor.name, tensor.datatype, tensor.shape, raw)
        _set_parameters(request.inputs[-1].parameters, tensor.parameters)
    if binary:
        raise invalid(f"the body has {len(binary)} more bytes than its inputs' binary_data_size add up to")
    for tensor in body.outputs:
        _set_parameters(request.outputs.add(name=tensor.name).parameters, tensor.parameters)
    return defaultdict(lambda: default, chosen)


def write_infer(response: pb.ModelInferResponse, binary: BinaryChoice) -> tuple[bytes, list[bytes]]:
    """The JSON, and the binary outputs that follow it."""
    outputs, raws = [], []
    for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        output = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
        if binary[tensor.name]:
            output["parameters"] = {"binary_data_size": len(raw)}
            raws.append(raw)
        else:
            output["data"] = _json_values(tensor, raw)
        outputs.append(output)
    body = _head(response) | ({"parameters": parameters} if (parameters := _parameters(response)) else {})
    return to_json(body | {"outputs": outputs}), raws


def read_generate(request: pb.ModelInferRequest, body: bytes, types: Mapping[str, tuple[str, Sequence[int]]]) -> None:
    """A key that names an input is that tensor, and any other is a parameter."""
    given = parse_json(body)
    nested = given.pop("parameters", {})
    if not isinstance(nested, dict):
        raise invalid(f"'parameters' must be an object, not {quote(nested)}")
    if len(given) + len(nested) > 4096:
        raise invalid("the request has over 4096 keys")
    if not isinstance(request_id := given.pop("id", ""), str):
        raise invalid(f"'id' must be a string, not {quote(request_id)}")
    request.id = request_id
    for name, value in (*given.items(), *nested.items()):
        if name not in types:
            _set_parameters(request.parameters, {name: value})
            continue
        datatype, dims = types[name]
        values = value if isinstance(value, list) else [value]
        add_input(request, name, datatype, _fill_shape(name, dims, len(values)), _pack_json(name, datatype, values))


def write_generate(response: pb.ModelInferResponse) -> dict[str, Any]:
    body = _head(response) | _parameters(response)
    for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        values = _json_values(tensor, raw)
        body[tensor.name] = values[0] if len(values) == 1 else values
    return body


def write_message(message: Message) -> dict[str, Any]:
    """As Triton writes it. Protobuf's own JSON would put 64-bit numbers in strings, which clients do not expect."""
    body = {}
    for field in message.DESCRIPTOR.fields:
        if not field.has_presence or message.HasField(field.name):
            body[field.name] = _write_field(field, getattr(message, field.name))
    return body


def _write_field(field: Any, value: Any) -> Any:
    if isinstance(value, Message):
        return write_message(value)
    if isinstance(value, Mapping):
        return {key: _write_field(field.message_type.fields_by_name["value"], one) for key, one in value.items()}
    if not isinstance(value, str | bytes | int | float):
        return [_write_field(field, one) for one in value]
    return field.enum_type.values_by_number[value].name if field.enum_type else value


def _head(response: pb.ModelInferResponse) -> dict[str, Any]:
    head = {"model_name": response.model_name, "model_version": response.model_version}
    return {"id": response.id} | head if response.id else head


def _parameters(response: pb.ModelInferResponse) -> dict[str, Any]:
    given = {name: one for name, one in response.parameters.items() if name not in (FINAL, WORKER)}
    return {name: getattr(one, one.WhichOneof("parameter_choice") or "string_param") for name, one in given.items()}


def _set_parameters(parameters: Any, given: dict[str, Any]) -> None:
    for name, value in given.items():
        kind = {bool: "bool", int: "int64", float: "double", str: "string"}.get(type(value))
        if kind is None or (kind == "int64" and not -(2**63) <= value < 2**64):
            raise invalid(f"parameter {quote(name)} has invalid type. It should be either 'int', 'bool', or 'string'.")
        setattr(parameters[name], "uint64_param" if kind == "int64" and value >= 2**63 else f"{kind}_param", value)


def _fill_shape(name: str, dims: Sequence[int], count: int) -> list[int]:
    """The values fill the innermost dimension that can vary, and any other such dimension is 1."""
    shape = [abs(size) for size in dims]
    if -1 in dims:
        shape[max(at for at, size in enumerate(dims) if size == -1)] = count // (math.prod(shape) or 1)
    if math.prod(shape) != count:
        raise invalid(f"{quote(name)} has {count} values, which do not fill its shape {list(dims)}")
    return shape


def _flatten(values: list[Any]) -> list[Any]:
    while values and isinstance(values[0], list):
        values = [value for row in values for value in (row if isinstance(row, list) else [None])]
    return values


def _pack_json(name: str, datatype: str, values: list[Any]) -> bytes:
    if datatype not in DTYPES:
        raise invalid(f"input {quote(name)} has the unknown datatype {quote(datatype)}")
    kind: Any = {"BYTES": list[str], "BOOL": list[bool]}.get(datatype, list[int] if "INT" in datatype else list[float])
    try:
        return pack(datatype, msgspec.convert(values, kind))
    except (msgspec.ValidationError, OverflowError) as error:
        shown = quote(values[0] if len(values) == 1 else values[:10])
        raise invalid(f"{quote(name)} must be {datatype}, and {shown} is not") from error


def _json_values(tensor: Any, raw: bytes) -> list[Any]:
    values: list[Any] = unpack(tensor, raw).ravel().tolist()
    return [value.decode(errors="replace") for value in values] if tensor.datatype == "BYTES" else values
