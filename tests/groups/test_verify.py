"""`verify` against engines that round, corrupt, or ignore adapters."""

import json
import math

import pytest

from router.core.messages import Delta, Logprob
from router.verify.judging import judge
from tests.groups.watching import states
from tests.support.files import write_adapter
from tests.support.gpus import gpu_environment, host, uuid
from tests.support.router import free_port, serving, sim, wait_for
from tests.support.trtllm import standin_model, write_engine

QUICK = ("--max-tokens", 10, "--concurrency", 4, "--prompt-tokens", 300)


@pytest.fixture(scope="module")
def router(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    for number in range(10):
        write_adapter(folder / "adapters" / f"a{number}", tiny_model, number)
    write_adapter(folder / "blank" / "zeros", tiny_model, 0, strength=0)
    lora = {"adapters": {"dir": str(folder / "adapters")}, "replicas": 1}
    built = {"tokenizer": str(tiny_model), **lora}
    bug, ties = {"bad_allreduce": 200, "rounding": 0.2}, {"rounding": 0.2}
    group = {"standin": bug, "tensor_parallel": 2, **lora}
    custom = {"engine_args": {"allreduce_strategy": "AUTO"}}
    models = {
        "odd": standin_model(tiny_model, standin={"faulty_gpu": uuid(1)}, gpus=[0, 1]),
        "beams": standin_model(tiny_model, max_beam_width=3, **group, **custom),
        "nccl": standin_model(tiny_model, max_beam_width=3, **group),
        "scored": standin_model(tiny_model, "1.3", **group, **custom),
        "built": standin_model(
            write_engine(folder / "two", tiny_model, 2, max_beam_width=3), standin=bug, mpi="openmpi", **built
        ),
        "ties-1.2": standin_model(tiny_model, standin=ties, **lora),
        "ties-1.3": standin_model(tiny_model, "1.3", ties, **lora),
        "ties-built": standin_model(write_engine(folder / "one", tiny_model), standin=ties, **built),
        "blank": standin_model(tiny_model, replicas=1, adapters={"dir": str(folder / "blank")}),
        "sim": sim(tiny_model, gpus=[], adapters=lora["adapters"]),
        "other": {"engine": "openai", "urls": [f"http://127.0.0.1:{free_port()}"]},
    }
    with serving(models, gpu_environment(host(14, nvlink=[])), wait=False) as router:
        wait_for(lambda: list(states(router).values()).count("ready") == 12, "our own workers", 240)
        yield router


def verify(router, model, *options):
    done = router.cli("verify", "--model", model, "--json", *QUICK, *options, check=False)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("model", "advice"),
    [("beams", "set `allreduce_strategy: NCCL`"), ("scored", "set `allreduce_strategy: NCCL`"), ("built", "Rebuild")],
)
def test_long_prompts_that_degrade_in_a_batch_are_caught(router, model, advice):
    status, result = verify(router, model, "--adapter", "a0")
    assert (status, result["verdict"]) == (1, "corrupt") and advice in result["advice"][0]
    assert all("under load" in each["message"] and "300-token" in each["message"] for each in result["findings"])


@pytest.mark.parametrize("model", ["nccl", "ties-1.2", "ties-1.3", "ties-built"])
def test_near_ties_pass_and_so_does_the_same_group_on_nccl(router, model):
    status, result = verify(router, model, "--adapter", "a0")
    (comparison,) = result["comparisons"]
    assert (status, result["findings"]) == (0, []) and comparison["outcomes"]["rounding"] > 0


def test_a_worker_that_is_wrong_even_alone_differs_from_the_others(router):
    done = router.cli("verify", "--model", "odd", *QUICK, check=False)
    assert done.returncode == 1 and "odd-1, corrupt: against odd-0" in done.stdout and "nvidia-smi" in done.stdout


def test_an_adapter_that_changes_nothing_is_flagged(router):
    status, result = verify(router, "blank", "--adapter", "zeros")
    assert status == 3 and [each["kind"] for each in result["findings"]] == ["ignored_adapter"]


def test_many_adapters_are_sampled_and_a_worker_out_of_service_is_no_pass(router):
    status, result = verify(router, "sim")
    assert status == 0 and "Checked 8 of 10 adapters" in " ".join(result["notes"])
    assert [sum(each["outcomes"].values()) for each in result["comparisons"]] == [54, 54, 27]
    router.cli("drain", "sim-1")
    status, result = verify(router, "sim", "--adapter", "a0")
    assert status == 3 and [(each["worker"], each["kind"]) for each in result["findings"]] == [("sim-1", "unchecked")]
    assert not any(worker["served"] or worker["in_flight"] for worker in router.workers)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--model", "other"], "served by other servers"),
        (["--model", "blank", "--adapter", "nope"], "no adapter 'nope'"),
        (["--model", "blank", "--prompt-tokens", 10**9], "lower --prompt-tokens"),
        (["--model", "blank", "--max-tokens", 0], "max_tokens"),
    ],
)
def test_what_cannot_be_verified_is_refused(router, options, words):
    done = router.cli("verify", *options, check=False)
    assert done.returncode == 1 and words in done.stderr


@pytest.mark.parametrize("logprob", [-2.0, math.nan])
async def test_the_same_tokens_with_other_log_probabilities_are_corrupt(logprob):
    expected, got = (Delta(0, [5], "", logprobs=[Logprob("a", value)]) for value in (-1.0, logprob))
    assert (await judge(expected, got, 0.5, None)).outcome == "corrupt"


async def test_a_difference_is_unexplained_where_the_engine_refuses_or_ignores_a_bias():
    async def never(before, token, bias):
        return False

    for probe in (None, never):
        assert (await judge(Delta(0, [5], ""), Delta(0, [6], ""), 0.5, probe)).outcome == "unexplained"
