"""How one request's responses reach its client. Each transport has its own kind."""

from abc import ABC, abstractmethod

from tritonclient.grpc import service_pb2 as pb

from router.api.kserve.order import Line
from router.core.errors import Code, RequestError
from router.protocols.triton import FINAL as FINAL
from router.transport.outbox import Outbox, Template

WORKER = "router_worker"


class Reply(ABC):
    route: str  # the call that the client made, as Triton names it
    single: bool  # it takes exactly one response
    line: Line | None = None  # of its stream

    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox

    @abstractmethod
    def encode(self, response: pb.ModelInferResponse) -> bytes:
        """It has the parameters FINAL and WORKER, which a transport may move or leave out."""

    def encode_streamed(self, message: pb.ModelStreamInferResponse) -> bytes:
        """A Triton server's message. It may hold an error that does not end the request."""
        if message.error_message:
            raise RequestError(Code.INTERNAL, message.error_message)
        return self.encode(message.infer_response)

    def template(self, response: pb.ModelInferResponse) -> Template:
        """A quick way to encode `response` again and again, with another string as its first output."""
        raise NotImplementedError

    def end(self, error: RequestError | None) -> None:
        self.outbox.close(error)


def mark(response: pb.ModelInferResponse, worker: str, final: bool) -> pb.ModelInferResponse:
    """perf_analyzer takes a response without the flag to be final, so it is set either way."""
    response.parameters[FINAL].bool_param = final
    response.parameters[WORKER].string_param = worker
    return response
