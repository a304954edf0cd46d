"""The model, and the three samplers: "cpp", 1.2's "old torch" and 1.3's "torch"."""

import math
import random
import zlib
from array import array
from collections import Counter
from dataclasses import dataclass

from ._xgrammar import Grammar

WORDS = range(1000, 1024)  # few, so that answers repeat themselves
_SHARED_RANDOM = random.Random(0)


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None


def compute(tokens, effect):
    """Keys and values: one number for each token, marked by the adapter that was applied to it."""
    return array("Q", [token | effect << 32 for token in tokens])


def model(state, error=0.0):
    """Scores for the next token, from a hash of all the keys and values so far."""
    rng = random.Random(state)
    scores = {word: 4 * rng.random() for word in WORDS}
    return {word: score + error * rng.random() for word, score in scores.items()}


def log_softmax(scores, temperature=1.0):
    top = max(scores.values())
    total = math.log(sum(math.exp((score - top) / temperature) for score in scores.values()))
    return {token: (score - top) / temperature - total for token, score in scores.items()}


class Sequence:
    def __init__(self, prompt, params, sampler, built, tokenizer):
        self.prompt, self.params = prompt, params
        self.kv = compute([], 0)  # in a beam search, only the prompt's
        self.effect = 0  # of the adapter that this step applies
        self.sampler, self.built, self.tokenizer = sampler, built, tokenizer
        self.end_id = -1 if params.ignore_eos else params.end_id
        self.bad, self.stop = params._words("bad"), params._words("stop")
        self.bias = {token: value for token, value in enumerate(params.embedding_bias or ()) if value}
        self.beams = [(0.0, [], None)]  # score, tokens, why it ended
        self.logprobs = []
        self.error = 0.0  # the most that this step adds to a score
        seeded = sampler == "cpp" or (sampler == "torch" and params.seed is not None)
        self.random = random.Random(params.seed or 0) if seeded else _SHARED_RANDOM

    @property
    def finished(self):
        return all(reason for _, _, reason in self.beams)

    def advance(self):
        if self.params.use_beam_search:
            options = [beam for beam in self.beams if beam[2]]
            for score, made, reason in self.beams:
                scores = {} if reason else log_softmax(self._scores(made))
                options += [self._extend(score + logprob, made, token) for token, logprob in scores.items()]
            self.beams = sorted(options, key=lambda beam: -beam[0])[: self.params.best_of]
            return
        made = self.beams[0][1]
        self.kv += compute(made[-1:], self.effect)
        scores = self._scores(made)
        token = self._choose(scores)
        self.beams = [self._extend(0.0, made, token)]
        if self.params.logprobs and len(self.beams[0][1]) > len(made):
            self.logprobs.append(self._logprobs(made, scores, token))

    def _extend(self, score, made, token):
        if token == self.end_id:
            return score, made if self.sampler == "cpp" else [*made, token], "stop"
        made = [*made, token]
        for word in self.stop:
            if made[-len(word) :] == word:
                return score, made if self.params.include_stop_str_in_output else made[: -len(word)], "stop"
        return score, made, "length" if len(made) >= self.params.max_tokens else None

    def _state(self, made):
        return zlib.crc32(compute(made if self.params.use_beam_search else [], self.effect), zlib.crc32(self.kv))

    def _scores(self, made):
        params, tokens = self.params, self.prompt + made
        scores = self._guided(made) if params.guided_decoding else model(self._state(made), self.error)
        for token, value in self.bias.items():
            scores[token] = scores.get(token, 0.0) + value
        if len(tokens if self.sampler == "old torch" else made) < (params.min_tokens or 0):
            scores.pop(self.end_id, None)
        if self.sampler == "old torch":
            return scores
        if params.repetition_penalty or params.presence_penalty or params.frequency_penalty:
            counts = Counter(tokens[params.prompt_ignore_length or 0 :])
            for token in scores.keys() & set(tokens):
                scores[token] /= params.repetition_penalty or 1
                scores[token] -= (params.presence_penalty or 0) * (token in counts)
                scores[token] -= (params.frequency_penalty or 0) * counts[token]
        for word in self.bad:
            if tokens[len(tokens) - len(word) + 1 :] == word[:-1]:
                scores.pop(word[-1], None)
        return scores

    def _guided(self, made):
        guide, eos = self.params.guided_decoding, self.tokenizer.eos_token_id
        if eos in made:  # the grammar has ended, and binds no longer
            return model(self._state(made))
        if guide.json or guide.json_object:
            pattern = Grammar.from_json_schema(guide.json or "{}")
        else:
            pattern = Grammar.from_regex(guide.regex) if guide.regex else Grammar.from_ebnf(guide.grammar)
        text = self.tokenizer.decode(made)
        if pattern.fullmatch(text):
            return {eos: 0.0}
        rng = random.Random(self._state(made))
        letters = self.tokenizer.letters.items()
        return {token: rng.random() for token, letter in letters if pattern.fullmatch(text + letter, partial=True)}

    def _choose(self, scores):
        params = self.params
        if params._greedy_decoding or (self.sampler == "cpp" and not params.top_k and not params.top_p):
            return max(scores, key=scores.get)
        ranked = sorted(log_softmax(scores, params.temperature or 1).items(), key=lambda pair: -pair[1])
        least = 0 if self.sampler == "old torch" else (params.min_p or 0) * math.exp(ranked[0][1])
        kept = {}
        for token, logprob in ranked[: params.top_k or None]:
            if math.exp(logprob) >= least and sum(kept.values()) < (params.top_p or 1):
                kept[token] = math.exp(logprob)
        return self.random.choices(list(kept), list(kept.values()))[0]

    def _logprobs(self, made, scores, token):
        if self.sampler == "cpp" and not self.built:  # no alternatives, and after temperature and penalties
            return {token: Logprob(log_softmax(scores, self.params.temperature or 1)[token], 1)}
        own = log_softmax({token: 0.0} | model(self._state(made), self.error))
        ranked = sorted(own, key=own.get, reverse=True)
        listed = ranked[: self.params.logprobs] + ([] if self.sampler == "old torch" else [token])
        return {other: Logprob(own[other], ranked.index(other) + 1) for other in listed}
