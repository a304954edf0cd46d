"""Goes on with a Triton client's stream of token ids after its server has failed."""

from array import array
from typing import cast

from tritonclient.grpc import service_pb2 as pb

from router.core.errors import RequestError
from router.core.passthrough import TritonCall
from router.core.request import Request
from router.protocols.tensors import add_input, pack, raw_inputs, read_outputs, unpack

# These mean the same once the tokens so far are part of the prompt. Any other input must be zero, false or empty.
_CARRIED_OVER = {
    *("input_ids", "input_lengths", "request_output_len", "streaming", "beam_width", "num_return_sequences"),
    *("end_id", "pad_id", "exclude_input_in_output", "lora_task_id", "embedding_bias", "len_penalty"),
    *("temperature", "runtime_top_k", "runtime_top_p", "repetition_penalty"),
}


class IdsSent:
    """The progress of a call that passes through. Only a model that takes token ids gives them."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.ids = array("i")

    def note(self, response: pb.ModelInferResponse) -> None:
        if any(tensor.name == "output_ids" for tensor in response.outputs):
            outputs = read_outputs(response)
            self.ids.extend(outputs["output_ids"][: outputs.get("sequence_length", [None])[0]])

    def can_pause(self) -> bool:
        return False  # the engine's longest prompt is not known, so going on is worth a try but not sure to work

    def can_resume(self) -> bool:
        request = self._request
        return request.watched and request.sequences == 1 and bool(self.ids) and self.rest() is not None

    def rest(self) -> bytes | None:
        """The request for the rest of the answer, if there is some, and it would be made in the same way."""
        call = cast(TritonCall, self._request.body)
        message = pb.ModelInferRequest.FromString(call.message)
        try:
            inputs = {tensor.name: (tensor, raw, unpack(tensor, raw).ravel()) for tensor, raw in raw_inputs(message)}
            length, most = (int(inputs[name][2][0]) for name in ("input_lengths", "request_output_len"))
            prompt = [*inputs["input_ids"][2][:length].tolist(), *self.ids]
        except RequestError, LookupError:
            return None
        for name, (_, _, values) in inputs.items():
            if name not in _CARRIED_OVER and (values > 0 if name.endswith("_words_list") else values).any():
                return None
        if most <= len(self.ids):
            return None
        changes = {"input_ids": prompt, "input_lengths": [len(prompt)], "request_output_len": [most - len(self.ids)]}
        rest = pb.ModelInferRequest.FromString(call.message)
        del rest.inputs[:], rest.raw_input_contents[:]
        for name, (tensor, raw, _) in inputs.items():
            shape = [*tensor.shape[:-1], len(prompt)] if name == "input_ids" else tensor.shape
            add_input(
                rest, name, tensor.datatype, shape, pack(tensor.datatype, changes[name]) if name in changes else raw
            )
        return bytes(rest.SerializeToString())
