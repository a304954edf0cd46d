"""What the KServe API hands to a Triton server, and the errors that come back."""

from collections.abc import Callable
from dataclasses import dataclass

from tritonclient.grpc import service_pb2 as pb

from router.backends.reader import Reader
from router.errors import Code, RequestError

FINAL = "triton_final_response"
STATUS_HEADER = "triton_grpc_error"  # with it, a model's error ends a stream with a status

Metadata = list[tuple[str, str | bytes]]


@dataclass(slots=True)
class Forward:
    """The body of a request to a Triton server. Its outputs are ModelStreamInferResponse messages."""

    message: bytes  # a ModelInferRequest, without adapter weights
    model: str
    version: str
    metadata: Metadata
    reader: Reader
    unary: bool = False  # sent with ModelInfer, and not on a stream
    single: bool = False  # the client takes exactly one response
    batch: tuple[int, ...] = ()  # the batch dimension that attached weights need
    movable: bool = True  # False for a sequence's request, and after a stop
    sent: bool = False
    delivered: bool = False
    stopped: bool = False
    move_on: Callable[[], bool] = lambda: False  # steers it to servers not yet tried, if there are any

    def can_continue(self) -> bool:
        return False

    def rewind(self) -> bool:
        self.sent = False
        self.move_on()
        return self.movable and not self.delivered


class ServerError(RequestError):
    def __init__(self, code: Code, message: str, response: pb.ModelInferResponse | None = None) -> None:
        super().__init__(code, message)
        self.response = response  # where it came as a stream's message, and not as a status


def is_final(response: pb.ModelInferResponse) -> bool:
    """An error from before the model has no flag, and is the last."""
    return FINAL not in response.parameters or bool(response.parameters[FINAL].bool_param)


def error_in(message: pb.ModelStreamInferResponse) -> ServerError:
    """A stream's message has no status, so this is the one that ModelInfer would give."""
    text, response = message.error_message, message.infer_response
    if FINAL in response.parameters:
        code = Code.INTERNAL
    elif text.startswith("Request for unknown model"):
        code = Code.NOT_FOUND
    elif text.startswith(("Server not ready", "Server exiting", "Server is stopping")) or "maximum queue size" in text:
        code = Code.UNAVAILABLE
    else:
        code = Code.INVALID_ARGUMENT
    return ServerError(code, text, response)
