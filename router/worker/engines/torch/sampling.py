"""Chooses a job's next token. The choice depends on that job alone, never on its batch or its worker."""

import random

import torch
from torch import Tensor

from router.core.messages import Failure, Job, Sampling
from router.model.answer import Tokens

_HUGE = 1e150  # a product of two such numbers is still finite


def sample(logits: Tensor, jobs: list[tuple[Job, list[int]]]) -> list[Tokens | Failure]:
    """Each row of `logits` has a job, and that job's prompt and answer so far."""
    peaks, likeliest = logits.max(-1)
    outputs: list[Tokens | Failure] = []
    for row, sound, token, (job, history) in zip(
        logits, peaks.isfinite().tolist(), likeliest.tolist(), jobs, strict=True
    ):
        sampling, made = job.sampling, len(history) - len(job.prompt)
        if not sound:
            outputs.append(Failure(job.id, "the model's logits are not finite; its dtype or adapter may overflow"))
            continue
        banned = _banned(sampling, history, made, len(row))
        if len(banned) == len(row):
            outputs.append(Failure(job.id, "the bad words and the minimum length rule out every token", True))
            continue
        if sampling.temperature or token in banned or sampling.logit_bias or _penalised(sampling):
            scores = adjust(row, sampling, history, made)
            scores[list(banned)] = -torch.inf
            if sampling.temperature:
                scores = narrow(scores, sampling) + _noise(scores, sampling.seed, made)
            token = int(scores.argmax())
        ended = token in sampling.end_ids or made + 1 >= sampling.max_tokens
        outputs.append(new := Tokens(job.id, [token], ended))
        if sampling.logprobs is not None:
            logprobs = row.float().log_softmax(-1).nan_to_num()
            best, others = logprobs.topk(min(sampling.logprobs, len(row)))
            new.logprobs = [float(logprobs[token])]
            new.alternatives = [dict(zip(others.tolist(), best.tolist(), strict=True))]
    return outputs


def adjust(logits: Tensor, sampling: Sampling, history: list[int], made: int) -> Tensor:
    """Apply the bias and the penalties. The scores stay finite, however extreme those are."""
    scores = logits.to(torch.float64, copy=True)
    if bias := {token: value for token, value in sampling.logit_bias.items() if 0 <= token < len(scores)}:
        scores[list(bias)] += scores.new_tensor(list(bias.values()))
    if (penalty := _positive(sampling.repetition_penalty)) != 1:
        seen = torch.tensor(list(set(history)), device=scores.device)
        scores[seen] = torch.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    if made and (sampling.presence_penalty or sampling.frequency_penalty):
        said, counts = torch.tensor(history[-made:], device=scores.device).unique(return_counts=True)  # type: ignore[no-untyped-call]
        scores[said] -= counts.double() * sampling.frequency_penalty + sampling.presence_penalty
    return scores.nan_to_num().clamp(-_HUGE, _HUGE)


def narrow(scores: Tensor, sampling: Sampling) -> Tensor:
    """Apply the temperature, then top_k, top_p and min_p, as transformers does. The best token always stays."""
    scores = (scores - scores.max()) / _positive(sampling.temperature)
    if 0 < sampling.top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[-1], -torch.inf)
    if sampling.top_p < 1:
        ordered, tokens = scores.sort(descending=True, stable=True)
        enough = ordered.softmax(-1).cumsum(-1)[:-1] >= sampling.top_p
        scores[tokens[1:]] = ordered[1:].masked_fill(enough, -torch.inf)
    if sampling.min_p:
        scores = scores.masked_fill(scores.exp() < sampling.min_p, -torch.inf)
    return scores


def _noise(scores: Tensor, seed: int | None, position: int) -> Tensor:
    """The best of the scores plus Gumbel noise is a fair draw, and one that a batch's rounding hardly ever changes."""
    source = random.Random(None if seed is None else f"{seed} {position}")
    generator = torch.Generator(scores.device).manual_seed(source.getrandbits(63))
    return -torch.empty_like(scores).exponential_(generator=generator).clamp(min=1 / _HUGE).log()


def _banned(sampling: Sampling, history: list[int], made: int, vocab_size: int) -> set[int]:
    banned = {ids[-1] for ids in sampling.bad_ids if ids and history[len(history) - len(ids) + 1 :] == ids[:-1]}
    if made < sampling.min_tokens:
        banned.update(sampling.end_ids)
    return {token for token in banned if 0 <= token < vocab_size}


def _penalised(sampling: Sampling) -> bool:
    return bool(sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty)


def _positive(value: float) -> float:
    return min(max(value, 1 / _HUGE), _HUGE)
