"""One job's answer: its text, and where it ends. This is the same for every engine that gives token ids."""

from dataclasses import dataclass

from router.core.messages import Delta, Finish, Job, Logprob
from router.model.detokenizer import Detokenizer, StopStrings
from router.model.tokenizer import Tokenizer


@dataclass(slots=True)
class Tokens:
    """What is new in one job."""

    id: int
    ids: list[int]  # an end token, when one was made, comes last
    finished: bool = False  # the engine has let go of the job
    logprobs: list[float] | None = None  # one for each of `ids`, from the model's own distribution
    alternatives: list[dict[int, float]] | None = None  # likewise: the likeliest tokens, best first
    cached_tokens: int | None = None  # with a job's first tokens: how many of those it was given needed no prefill
    beams: "list[Tokens] | None" = None  # beam search gives one finished Tokens: the best beam, holding the others


class Answer:
    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self._job = job
        self._sampling = sampling = job.sampling
        self._tokenizer = tokenizer
        self._text = Detokenizer(tokenizer, job.prompt, sampling.skip_special_tokens)
        self._stops = StopStrings(sampling.stop, sampling.keep_stop) if sampling.stop else None
        # A special token leaves no text to match.
        special = [[tokenizer.special_ids[stop]] for stop in sampling.stop if stop in tokenizer.special_ids]
        self._stop_ids = sampling.stop_ids + special
        self._has_no_stops = not (sampling.stop or sampling.stop_ids)
        self._end_ids = frozenset(sampling.end_ids)
        self.tokens: list[int] = []
        if job.generated:
            self.add(Tokens(job.id, job.generated))  # their text is delivered; this restores what was held back

    def add(self, new: Tokens, cut_short: Finish = "stop") -> Delta:
        """`cut_short` is the reason if the engine ends the answer for none that shows."""
        ids = new.ids
        if (
            self._has_no_stops
            and len(self.tokens) + len(ids) < self._sampling.max_tokens
            and self._end_ids.isdisjoint(ids)
        ):
            self.tokens += ids  # the answer cannot end here, so one decode serves for all of them
            delta = Delta(new.id, ids, self._text.add(ids))
        else:
            delta = Delta(new.id, [], "")
            for token in ids:
                self._add_token(token, delta)
                if delta.finish:
                    break
        if new.finished and not delta.finish:
            delta.finish = cut_short
        if delta.finish and delta.stop is None:
            delta.text += (self._stops.held if self._stops else "") + self._text.rest()
        if new.logprobs is not None:
            delta.logprobs = self._logprobs(delta.tokens, new.logprobs, new.alternatives)
        if new.beams is not None:
            delta.beams = [Answer(self._job, self._tokenizer).add(beam) for beam in new.beams]
        return delta

    def _add_token(self, token: int, delta: Delta) -> None:
        sampling, tokens = self._sampling, self.tokens
        if token in self._end_ids and len(tokens) >= sampling.min_tokens:
            delta.finish = "stop"
            return
        tokens.append(token)
        delta.tokens.append(token)
        text = self._text.add([token])
        if len(tokens) >= sampling.min_tokens:
            if self._stops:
                text, delta.stop = self._stops.add(text)
            if delta.stop or (self._stop_ids and any(tokens[-len(ids) :] == ids for ids in self._stop_ids)):
                delta.finish = "stop"
        delta.text += text
        if len(tokens) >= sampling.max_tokens and not delta.finish:
            delta.finish = "length"

    def _logprobs(self, tokens: list[int], own: list[float], others: list[dict[int, float]] | None) -> list[Logprob]:
        def text(token: int) -> str:
            return self._tokenizer.decode([token], False)

        return [
            Logprob(text(token), own[at], [(text(other), p) for other, p in others[at].items()] if others else [])
            for at, token in enumerate(tokens)
        ]
