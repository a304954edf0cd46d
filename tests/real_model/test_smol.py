"""The main job: SmolLM2 on two torch workers, against transformers' and peft's own text."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.files import SMOL, smol_folder, write_adapter
from tests.support.reference import reference_text
from tests.support.router import serving
from tests.support.triton import joined, open_stream

PROMPT = "Machine learning is"


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: write_adapter(root / name, smol_folder(), seed, rank=4 + seed, strength=0.6)
        for seed, name in enumerate("ab")
    }


@pytest.fixture(scope="module")
def router(adapters):
    arguments = [SMOL, "--replicas", "2", "--engine", "torch", "--adapter-dir", adapters["a"].parent]
    with serving(arguments=arguments, env={"CUDA_VISIBLE_DEVICES": ""}) as router:
        yield router


def test_the_readme_request_alone_and_20_at_a_time(router):
    def ask(_=None):
        return router.generate(PROMPT, max_tokens=20, bad_words="", stop_words="", pad_id=2, end_id=2)

    expected = reference_text(smol_folder(weights=True), PROMPT, 20)
    assert len(expected.split()) > 10 and ask().json["text_output"] == PROMPT + expected
    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(ask, range(20)))
    assert {response.json["text_output"] for response in responses} == {PROMPT + expected}
    assert len({response.worker for response in responses}) == 2


def test_each_adapter_alone_and_in_a_mixed_batch(router, adapters):
    models = {"ensemble": None, **adapters}
    expected = {name: reference_text(smol_folder(weights=True), PROMPT, 10, folder) for name, folder in models.items()}
    assert len(set(filter(None, expected.values()))) == 3

    def ask(name):
        return router.text(PROMPT, name, {"x-router-worker": router.workers[0]["id"]}, max_tokens=10)

    assert {name: ask(name) for name in models} == expected
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, 2 * [*models])) == 2 * [*expected.values()]


def test_streamed_pieces_join_to_the_unstreamed_text(router):
    prompts = ["你好世界 " * 6 + "你", "🙂🚀 " * 6 + "🙂", PROMPT]
    with open_stream(router.grpc) as stream:
        for prompt in prompts:
            stream.send(f"whole {prompt}", text_input=prompt, max_tokens=14, exclude_input_in_output=True)
            stream.send(prompt, text_input=prompt, max_tokens=14, stream=True)
        stream.send("stop", text_input=prompts[0], max_tokens=14, stream=True, stop_words=["好世"])
        answers = {name: joined(results) for name, results in stream.collect(7).items()}
    assert all(answers[prompt] == answers[f"whole {prompt}"] for prompt in prompts)
    assert "世界" in answers[prompts[0]] and "🚀" in answers[prompts[1]] and answers[prompts[2]].startswith(" ")
    assert answers["stop"] == "".join(answers[prompts[0]].partition("好世")[:2])


def test_sampling_follows_its_seed_and_beam_search_is_refused_by_name(router):
    first, again, other = (
        router.text(PROMPT, temperature=1.5, **seed) for seed in ({"seed": 1}, {"random_seed": 1}, {"seed": 2})
    )
    assert first == again != other
    assert "'beam_width' is 3" in router.generate(beam_width=3).json["error"]
