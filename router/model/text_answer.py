"""Where an answer ends, when a server has made its text. `Answer` does the same from token ids alone."""

from router.core.messages import Delta, Finish, Logprob, Sampling
from router.model.detokenizer import StopStrings


class TextAnswer:
    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._stops = StopStrings(sampling.stop, sampling.keep_stop)
        self._tokens: list[int] = []

    def add(
        self, text: str, new: list[int] | int | None, logprobs: list[Logprob] | None, finish: Finish | None
    ) -> Delta:
        """`new` is the piece's token ids, or else the server's count for the answer so far, if it gave one."""
        delta = Delta(0, [], text, finish)
        if isinstance(new, list):
            self._add_ids(new, delta)
        else:
            delta.tokens = [0] * (bool(text) if new is None else new - len(self._tokens))
            self._tokens += delta.tokens
        if logprobs is not None:
            delta.logprobs = logprobs[: len(delta.tokens)] if isinstance(new, list) else logprobs
        if self._sampling.stop and len(self._tokens) >= self._sampling.min_tokens:
            delta.text, delta.stop = self._stops.add(text)
            if delta.stop:
                delta.finish = "stop"
            elif delta.finish:
                delta.text += self._stops.held
        return delta

    def _add_ids(self, ids: list[int], delta: Delta) -> None:
        sampling, tokens = self._sampling, self._tokens
        for token in ids:
            if token in sampling.end_ids and len(tokens) >= sampling.min_tokens:
                delta.finish = "stop"
                return
            tokens.append(token)
            delta.tokens.append(token)
            if len(tokens) >= sampling.min_tokens and any(tokens[-len(stop) :] == stop for stop in sampling.stop_ids):
                delta.finish = "stop"
                return
