"""The parts of Triton's protocol that are not in its messages: flags, errors, and what a server can be asked."""

from typing import Any, Protocol

from tritonclient.grpc import service_pb2 as pb

from router.core.errors import Code, RequestError

FINAL = "triton_final_response"
STATUS_HEADER = "triton_grpc_error"  # with it, a model's error ends a stream with a status


class TritonServer(Protocol):
    """A Triton backend has one as its `health`."""

    index: list[pb.RepositoryIndexResponse.ModelIndex]
    is_router: bool

    async def ask(self, method: str, *, timeout_s: float, **fields: Any) -> Any:
        """Makes a unary call. Every failure is a ServerError."""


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
