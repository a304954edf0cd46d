"""Deltas, as the responses of Triton's TensorRT-LLM models."""

from dataclasses import dataclass
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from router.api.kserve.reply import Reply, mark
from router.core.errors import RequestError
from router.core.messages import Delta
from router.protocols.tensors import pack
from router.protocols.triton_schemas import IDS, VERSION
from router.transport.outbox import Template

_Tensor = tuple[str, list[int], list[Any]]  # its datatype, its shape and its values

EXTRAS = (
    *("logprobs", "return_num_input_tokens", "return_num_output_tokens"),
    *("return_finish_reason", "return_stop_reason", "return_cumulative_logprob"),
)


@dataclass(slots=True)
class Sequence:
    """One answer that the client asked for."""

    batch_index: int
    sequence_index: int
    prompt_tokens: int
    extras: frozenset[str]
    start: Any  # the text or the tokens that its next response starts with
    beams: int | None = None  # how many of them to give; None is all
    accumulates: bool = False
    made: int = 0
    logprob: float = 0.0


class Outputs:
    def __init__(self, request: pb.ModelInferRequest, schema: str, sequences: list[Sequence], reply: Reply) -> None:
        self._head = {"model_name": request.model_name, "model_version": VERSION, "id": request.id}
        self._wanted = {output.name for output in request.outputs}
        self._schema = schema
        self._sequences = sequences
        self._reply = reply
        self._rows = sequences[-1].batch_index + 1
        # The clients of releases 0.12 and 0.13 read `batch_index` even for a lone prompt.
        self._names_rows = self._rows > 1 or not reply.route.startswith("generate")
        self._several = any(sequence.sequence_index for sequence in sequences)

    def piece(self, index: int, delta: Delta, worker: str, last: bool, unseen: int) -> tuple[bytes, Template | None]:
        sequence = self._sequences[index]
        tensors = self._tensors([self._beams(sequence, delta)], sequence.extras, [sequence.batch_index])
        if self._several:
            tensors["sequence_index"] = "INT32", [1, 1], [sequence.sequence_index]
        encoded = self._reply.encode(response := mark(self._response(tensors), worker, last))
        only_text_changes = response.outputs and response.outputs[0].name == "text_output" and not sequence.extras
        if only_text_changes and not (delta.finish or sequence.accumulates):
            return encoded, self._reply.template(response)
        return encoded, None

    def whole(self, answers: list[Delta], worker: str) -> bytes:
        """One response cannot be several, so a row's sequences stand where its beams would."""
        rows: list[list[_Beam]] = [[] for _ in range(self._rows)]
        for sequence, delta in zip(self._sequences, answers, strict=True):
            rows[sequence.batch_index] += self._beams(sequence, delta)
        wanted = frozenset().union(*(sequence.extras for sequence in self._sequences))
        return self._reply.encode(mark(self._response(self._tensors(rows, wanted, [*range(self._rows)])), worker, True))

    def end(self, error: RequestError | None) -> None:
        self._reply.end(error)

    def _beams(self, sequence: Sequence, delta: Delta) -> list[_Beam]:
        beams = []
        for beam in [delta, *(delta.beams or ())][: sequence.beams]:
            logprobs = [entry.logprob for entry in beam.logprobs or ()]
            content = sequence.start + (beam.tokens if self._schema == IDS else beam.text)
            made, total = sequence.made + len(beam.tokens), sequence.logprob + sum(logprobs)
            beams.append(_Beam(content, logprobs, total, sequence.prompt_tokens, made, beam.finish, beam.stop))
        sequence.made, sequence.logprob = beams[0].made, beams[0].logprob
        if sequence.accumulates:
            sequence.start = beams[0].content
        return beams

    def _tensors(self, rows: list[list[_Beam]], wanted: frozenset[str], row_indices: list[int]) -> dict[str, _Tensor]:
        tensors: dict[str, _Tensor] = {}
        width = max(map(len, rows))
        beams = [row[at] if at < len(row) else _Beam(row[0].content[:0], []) for row in rows for at in range(width)]
        shape = [len(rows), width]
        text_shape = shape if len(rows) > 1 else [width]  # Triton's postprocessor leaves the batch dimension out
        if self._schema == IDS:
            tensors["output_ids"] = _padded("INT32", shape, [beam.content for beam in beams], -1)
            tensors["sequence_length"] = "INT32", shape, [len(beam.content) for beam in beams]
        else:
            tensors["text_output"] = "BYTES", text_shape, [beam.content for beam in beams]
        if "logprobs" in wanted:
            tensors["cum_log_probs"] = "FP32", shape, [beam.logprob for beam in beams]
            tensors["output_log_probs"] = _padded("FP32", shape, [beam.logprobs for beam in beams], 0.0)
        if "return_num_input_tokens" in wanted:
            tensors["num_input_tokens"] = "INT32", [len(rows), 1], [row[0].prompt_tokens for row in rows]
        if "return_num_output_tokens" in wanted:
            tensors["num_output_tokens"] = "INT32", shape, [beam.made for beam in beams]
        for name, field in (("finish_reason", "finish"), ("stop_reason", "stop"), ("cumulative_logprob", "logprob")):
            if f"return_{name}" in wanted:  # as strings, "None" included, since the llmapi backend sends them so
                tensors[name] = "BYTES", text_shape, [str(getattr(beam, field)) for beam in beams]
        if self._names_rows:
            tensors["batch_index"] = "INT32", [len(rows), 1], row_indices
        return tensors

    def _response(self, tensors: dict[str, _Tensor]) -> pb.ModelInferResponse:
        response = pb.ModelInferResponse(**self._head)
        for name, (datatype, shape, values) in tensors.items():
            if not self._wanted or name in self._wanted:
                response.outputs.add(name=name, datatype=datatype, shape=shape)
                response.raw_output_contents.append(pack(datatype, values))
        return response


def _padded(datatype: str, shape: list[int], rows: list[Any], pad: float) -> _Tensor:
    length = max(map(len, rows))
    return datatype, [*shape, length], [value for row in rows for value in (*row, *[pad] * (length - len(row)))]


@dataclass(slots=True)
class _Beam:
    content: Any
    logprobs: list[float]
    logprob: float = 0.0  # this and `made`: of the whole answer so far
    prompt_tokens: int = 0
    made: int = 0
    finish: str | None = None
    stop: str | None = None
