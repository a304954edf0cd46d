"""Bad words of several tokens. The library takes them only as text, which need not give the same tokens again.

So the engine watches for them itself. It drops the token that would complete one, and asks for that token again with
it banned. A beam search or a guide cannot be taken up again in that way, and gets the text.
"""

from typing import Any

from router.core.messages import Job


class BadWords:
    def __init__(self, job: Job) -> None:
        self._history = job.prompt + job.generated
        self._starts: dict[int, list[list[int]]] = {}  # by the token that completes them
        for *start, last in job.sampling.bad_ids if _is_watched(job) else ():
            if start:
                self._starts.setdefault(last, []).append(start)

    def banned(self) -> list[int]:
        """The tokens that must not come next."""
        return [token for token in self._starts if self._completes(token)]

    def accept(self, tokens: list[int]) -> int:
        """Returns how many of them come before the first that completes a bad word."""
        for count, token in enumerate(tokens):
            if token in self._starts and self._completes(token):
                return count
            self._history.append(token)
        return len(tokens)

    def _completes(self, token: int) -> bool:
        return any(self._history[-len(start) :] == start for start in self._starts[token])


def as_text(job: Job, tokenizer: Any) -> list[str] | None:
    """Those that the library must watch for. Raises ValueError for one that no text spells."""
    words = []
    for ids in () if _is_watched(job) else (ids for ids in job.sampling.bad_ids if len(ids) > 1):
        words.append(text := "" if tokenizer is None else tokenizer.decode(ids, skip_special_tokens=False))
        if not text or tokenizer.encode(text, add_special_tokens=False) != ids:
            raise ValueError(f"with beams or a guide, bad words must be tokenised as text is, and {ids} is not")
    return words or None


def _is_watched(job: Job) -> bool:
    return job.sampling.beam_width == 1 and not job.sampling.guide
