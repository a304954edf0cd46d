import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from router.core.messages import Job, Sampling
from router.worker.engines.torch.sampling import adjust, narrow, sample


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(7, 1, 0), (500, 0.8, 0), (500, 1, 0.05), (40, 0.95, 0.02)])
def test_the_distribution_is_that_of_transformers_processors(top_k, top_p, min_p):
    logits = 2 * torch.randn(1, 500, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    ours = narrow(logits[0], Sampling(max_tokens=1, temperature=1.3, top_k=top_k, top_p=top_p, min_p=min_p))
    for warp in TemperatureLogitsWarper(1.3), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p):
        logits = warp(None, logits)
    torch.testing.assert_close(ours.softmax(-1), logits[0].softmax(-1))


def test_presence_and_frequency_count_only_the_answer():
    sampling = Sampling(max_tokens=9, presence_penalty=0.5, frequency_penalty=2.0)
    assert adjust(torch.zeros(4), sampling, [0, 1, 1, 2, 2], 3).tolist() == [0, -2.5, -4.5, 0]


def test_draws_follow_the_distribution_and_logprobs_are_the_model_s_own():
    odds, draws = torch.tensor([0.6, 0.3, 0.1]), 2000
    job = Job(id=1, prompt=[0], sampling=Sampling(max_tokens=draws, temperature=2.0, seed=1, logprobs=2))
    outputs = sample(odds.log().repeat(draws, 1), [(job, [0] * (n + 1)) for n in range(draws)])
    tokens = torch.tensor([output.ids[0] for output in outputs])
    torch.testing.assert_close(tokens.bincount() / draws, odds.sqrt() / odds.sqrt().sum(), atol=0.03, rtol=0)
    torch.testing.assert_close(torch.tensor([output.logprobs[0] for output in outputs]), odds.log()[tokens])
    assert list(outputs[0].alternatives[0]) == [0, 1]
