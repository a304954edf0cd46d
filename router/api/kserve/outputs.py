"""Deltas, as the responses of Triton's TensorRT-LLM models."""

from dataclasses import dataclass
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from router.api.kserve.inputs import Row
from router.api.kserve.reply import Reply, mark
from router.core.errors import RequestError
from router.core.messages import Delta
from router.protocols.tensors import pack
from router.protocols.triton_schemas import IDS, VERSION
from router.transport.outbox import Template

_EXTRAS = (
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


def extras(row: Row) -> frozenset[str]:
    return frozenset(name for name in _EXTRAS if row.get(name))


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

    def piece(self, index: int, delta: Delta, worker: str, last: bool) -> tuple[bytes, Template | None]:
        sequence = self._sequences[index]
        response = self._response([self._beams(sequence, delta)], sequence.extras)
        if self._names_rows:
            self._add(response, "batch_index", "INT32", [1, 1], [sequence.batch_index])
        if self._several:
            self._add(response, "sequence_index", "INT32", [1, 1], [sequence.sequence_index])
        encoded = self._reply.encode(mark(response, worker, last))
        only_text_changes = response.outputs and response.outputs[0].name == "text_output" and not sequence.extras
        if only_text_changes and not (delta.finish or sequence.accumulates):
            return encoded, self._reply.template(response)
        return encoded, None

    def count(self, tokens: int) -> None:
        """An answer that shows its count gets no template."""

    def whole(self, answers: list[Delta], worker: str) -> bytes:
        """One response cannot be several, so a row's sequences stand where its beams would."""
        rows: list[list[_Beam]] = [[] for _ in range(self._rows)]
        for sequence, delta in zip(self._sequences, answers, strict=True):
            rows[sequence.batch_index] += self._beams(sequence, delta)
        wanted = frozenset().union(*(sequence.extras for sequence in self._sequences))
        response = self._response(rows, wanted)
        if self._names_rows:
            self._add(response, "batch_index", "INT32", [self._rows, 1], list(range(self._rows)))
        return self._reply.encode(mark(response, worker, True))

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

    def _response(self, rows: list[list[_Beam]], wanted: frozenset[str]) -> pb.ModelInferResponse:
        response, width = pb.ModelInferResponse(**self._head), max(map(len, rows))
        beams = [row[at] if at < len(row) else _Beam(row[0].content[:0], []) for row in rows for at in range(width)]
        shape = [len(rows), width]
        text_shape = shape if len(rows) > 1 else [width]  # Triton's postprocessor leaves the batch dimension out
        if self._schema == IDS:
            self._add_padded(response, "output_ids", "INT32", shape, [beam.content for beam in beams], -1)
            self._add(response, "sequence_length", "INT32", shape, [len(beam.content) for beam in beams])
        else:
            self._add(response, "text_output", "BYTES", text_shape, [beam.content for beam in beams])
        if "logprobs" in wanted:
            self._add(response, "cum_log_probs", "FP32", shape, [beam.logprob for beam in beams])
            self._add_padded(response, "output_log_probs", "FP32", shape, [beam.logprobs for beam in beams], 0.0)
        if "return_num_input_tokens" in wanted:
            self._add(response, "num_input_tokens", "INT32", [len(rows), 1], [row[0].prompt_tokens for row in rows])
        if "return_num_output_tokens" in wanted:
            self._add(response, "num_output_tokens", "INT32", shape, [beam.made for beam in beams])
        for name, field in (("finish_reason", "finish"), ("stop_reason", "stop"), ("cumulative_logprob", "logprob")):
            if f"return_{name}" in wanted:  # as strings, "None" included, since the llmapi backend sends them so
                self._add(response, name, "BYTES", text_shape, [str(getattr(beam, field)) for beam in beams])
        return response

    def _add(
        self, response: pb.ModelInferResponse, name: str, datatype: str, shape: list[int], values: list[Any]
    ) -> None:
        if not self._wanted or name in self._wanted:
            response.outputs.add(name=name, datatype=datatype, shape=shape)
            response.raw_output_contents.append(pack(datatype, values))

    def _add_padded(
        self, response: pb.ModelInferResponse, name: str, datatype: str, shape: list[int], rows: list[Any], pad: float
    ) -> None:
        length = max(map(len, rows))
        values = [value for row in rows for value in (*row, *[pad] * (length - len(row)))]
        self._add(response, name, datatype, [*shape, length], values)


@dataclass(slots=True)
class _Beam:
    content: Any
    logprobs: list[float]
    logprob: float = 0.0  # this and `made`: of the whole answer so far
    prompt_tokens: int = 0
    made: int = 0
    finish: str | None = None
    stop: str | None = None
