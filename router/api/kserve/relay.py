"""Carries a Triton server's responses to the client, under the names that the client used."""

import asyncio
import random
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from router.api.kserve.reply import FINAL, WORKER, Reply, mark
from router.api.kserve.sequences import Step
from router.core.errors import Code, RequestError
from router.core.request import Request
from router.dispatch.live import LiveRequest
from router.protocols.triton import ServerError

_STOP_S = 1.0


class Relay:
    def __init__(self, request: pb.ModelInferRequest, reply: Reply) -> None:
        self._reply, self._id = reply, request.id
        self._version = request.model_version or "1"
        self._client_model = request.model_name
        # The number comes first, since some releases of the TensorRT-LLM backend read an id as one.
        self.upstream_id = f"{random.getrandbits(62)}-{request.id}" if request.id else ""
        self.renamed: dict[str, str] = {}  # what else the server knows by another name -> the client's
        self.step: Step | None = None
        self.live: LiveRequest | None = None
        self._place = reply.line.join() if reply.line else None
        self._held: list[bytes] = []
        self._over = False

    def leave_line(self) -> None:
        if self._place:
            self._place.fill()
            self._place = None

    def output(self, item: pb.ModelStreamInferResponse, worker: str) -> None:
        if self.step:
            self.step.arrived()
        response = self._restore(item.infer_response)
        response.parameters[WORKER].string_param = worker
        if item.error_message:
            item.error_message = self._reworded(item.error_message)
        try:
            data = self._reply.encode_streamed(item)
        except RequestError as error:  # HTTP cannot go on after an error
            if self.live:
                self.live.fail(error)
            return
        if self._place:
            self._held.append(data)
        else:
            self._reply.outbox.put(data)

    def end(self, error: RequestError | None) -> None:
        if not self._close():
            return
        if isinstance(error, ServerError):
            response = self._restore(error.response) if error.response is not None else None
            error = ServerError(error.code, self._reworded(error.message), response)
        elif error:
            error = RequestError(error.code, self._reworded(error.message))

        def answer() -> None:
            for data in self._held:
                self._reply.outbox.put(data)
            self._held = []
            self._reply.end(error)

        if self._place:
            self._place.fill(answer, sum(map(len, self._held)))
        else:
            answer()

    def cancel(self) -> None:
        if self.live:
            self.live.cancel()
        if self._close():
            self.leave_line()

    def end_empty(self) -> None:
        """How a stopped request ends, and a stop is answered, where no server does it."""
        if self._over:
            return
        if self.live:
            self.live.cancel()
        response = pb.ModelInferResponse(model_name=self._client_model, model_version=self._version)
        self.output(pb.ModelStreamInferResponse(infer_response=mark(response, "", final=True)), "")
        self.end(None)

    def _close(self) -> bool:
        if self._over:
            return False
        self._over = True
        if self.step:
            self.step.end()
        self.live = self.step = None
        return True

    def _restore(self, response: pb.ModelInferResponse) -> pb.ModelInferResponse:
        response.id = self._id
        response.model_name = response.model_name and self._client_model
        if self.step and "sequence_id" in response.parameters:
            set_sequence_id(response, self.step.client_id)
        return response

    def _reworded(self, text: str) -> str:
        for theirs, ours in self.renamed.items():
            text = text.replace(theirs, ours)
        if self._reply.route == "infer":
            text = text.replace("ModelInfer RPC doesn't", "HTTP end point doesn't")
        return text.replace(self.upstream_id, self._id) if self._id else text


class Stop:
    """An attempt that needs no lease: a stop must not wait for room on the server that it would make room on."""

    id, progress = 0, None

    def __init__(self, request: Request, relay: Relay, victim: Relay, worker: str) -> None:
        self.request = request
        self._relay, self._victim, self._worker = relay, victim, worker

    def output(self, item: Any, tokens: int) -> None:
        if item is not None:
            self._relay.output(item, self._worker)

    def count_prompt(self, tokens: int, cached: int | None = None) -> None:
        pass

    def move_on(self) -> bool:
        return False

    def finish(self, error: RequestError | None = None) -> None:
        response = error.response if isinstance(error, ServerError) else None
        if error is None or error.code is Code.CANCELLED or (response is not None and FINAL in response.parameters):
            # The stop may have overtaken the request, and the llmapi backend never answers an unstreamed one.
            asyncio.get_running_loop().call_later(_STOP_S, self._victim.end_empty)
        self._relay.end(error)

    def lost(self, reason: str, suspect: bool = True) -> None:
        self._victim.end_empty()
        self._relay.end_empty()


def set_sequence_id(message: Any, value: int | str) -> None:
    parameter = message.parameters["sequence_id"]
    kind = "string_param" if isinstance(value, str) else "int64_param" if value < 2**63 else "uint64_param"
    setattr(parameter, kind, value)
