"""Real `serve` and `check` on eight GPUs, with the stand-ins for NVML and TensorRT-LLM."""

import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.groups.watching import states
from tests.planning.models import write_checkpoint
from tests.planning.test_repository import BLANKS, write_core, write_ensemble, write_model
from tests.support.files import write_adapter
from tests.support.gpus import gpu_environment, host, uuid
from tests.support.router import COMMAND, serving, sim, wait_for
from tests.support.trtllm import STANDINS, read_records, standin_env, standin_model, write_engine

TOKENIZER_CODE = """
import os
from transformers import PreTrainedTokenizerFast

with open(os.environ["RAN_IN"], "a") as file:
    print(os.getpid(), file=file)

class Words(PreTrainedTokenizerFast):
    pass
"""


def add_tokenizer_code(tokenizer):
    (tokenizer / "words.py").write_text(TOKENIZER_CODE)
    settings = json.loads((tokenizer / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Words", "auto_map": {"AutoTokenizer": [None, "words.Words"]}}
    (tokenizer / "tokenizer_config.json").write_text(json.dumps(settings))


def host_env(layout):
    env = gpu_environment(layout)
    return env | standin_env() | {"PYTHONPATH": f"{env['PYTHONPATH']}{os.pathsep}{STANDINS}"}


def check(env, *arguments):
    command = [*COMMAND, "check", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | env | {"COLUMNS": "160"}, capture_output=True, text=True)


def test_every_gpu_gets_a_worker_and_one_that_cannot_load_leaves_the_others_serving(tiny_model, tmp_path):
    model = standin_model(tiny_model, standin={"record": tmp_path, "dead_gpu": uuid(5)})
    with serving({"m": model}, gpu_environment(host()), wait=False) as router:
        wanted = {f"m-{n}": "failed" if n == 5 else "ready" for n in range(8)}
        wait_for(lambda: states(router) == wanted, "the workers to settle", 240)
        records, failed = read_records(tmp_path), router.worker("m-5")
        sound = [worker for worker in router.workers if worker["state"] == "ready"]
        assert [records[worker["pid"]]["visible_devices"] for worker in sound] == [uuid(n) for n in range(8) if n != 5]
        with ThreadPoolExecutor(28) as threads:
            answers = list(threads.map(lambda n: router.generate(f"{n} is", max_tokens=200), range(56)))
        assert {answer.status for answer in answers} == {200}
        assert {answer.worker for answer in answers} == {worker["id"] for worker in sound}
        assert "uncorrectable ECC error" in failed["error"] and failed["restarts"] == 2
        assert "Its last lines:\n    [TensorRT-LLM][INFO] Loading the weights" in router.log


def test_each_rank_sees_its_own_group_and_replicas_divide_a_gpu(tiny_model, tmp_path):
    standin = {"record": tmp_path}
    models = {
        "shared": standin_model(tiny_model, standin=standin, gpus=[0], replicas=2),
        "piped": standin_model(tiny_model, standin=standin, gpus=[1, 2, 3, 5], tensor_parallel=2, pipeline_parallel=2),
        "linked": standin_model(tiny_model, standin=standin, tensor_parallel=2),
    }
    with serving(models, gpu_environment(host(nvlink=[(4, 7)]))) as router:
        assert len({router.text(model=name) for name in models}) == 1
    records = list(read_records(tmp_path).values())

    def ranks_on(*gpus):
        found = [record for record in records if record["visible_devices"] == ",".join(map(uuid, gpus))]
        return sorted(record["rank"] for record in found), found[0]["args"]

    assert len(records) == 8
    ranks, args = ranks_on(1, 2, 3, 5)
    assert (ranks, args["pipeline_parallel_size"], args["allreduce_strategy"]) == ([0, 1, 2, 3], 2, "NCCL")
    ranks, args = ranks_on(4, 7)
    assert ranks == [0, 1] and "allreduce_strategy" not in args
    ranks, args = ranks_on(0)
    token_bytes = 2 * 2 * 2 * 8 * 4  # keys and values, layers, heads, their size, float32
    assert ranks == [0, 0] and 30 < args["kv_cache_config"]["max_tokens"] * token_bytes / 2**30 < 40


def test_check_shows_the_plan_and_refuses_a_second_instance_that_cannot_fit(tmp_path):
    model, env = write_checkpoint(tmp_path / "llama"), host_env(host(gib=24))
    shown = check(env, model)
    assert shown.returncode == 0 and "Memory plan" in shown.stdout, shown.stderr
    assert all(f"GPU {n}" in shown.stdout for n in range(8))
    (tmp_path / "two.yaml").write_text(yaml.safe_dump({"models": {"m": {"model": model, "gpus": [0], "replicas": 2}}}))
    refused = check(env, "--config", tmp_path / "two.yaml")
    assert refused.returncode == 1 and "Lower `replicas`" in refused.stderr and "Traceback" not in refused.stderr


def test_a_repository_is_served_as_it_is_and_its_tokenizer_s_code_runs_only_when_trusted(tiny_model, tmp_path):
    tokenizer, repository = shutil.copytree(tiny_model, tmp_path / "tokenizer"), tmp_path / "repository"
    add_tokenizer_code(tokenizer)
    for name in ("preprocessing", "postprocessing"):
        write_model(repository, name, BLANKS, tokenizer_dir=tokenizer)
    write_ensemble(repository, "ensemble", "tensorrt_llm")
    engine = write_engine(tmp_path / "engine", tiny_model, lora=False)
    write_core(repository, engine, BLANKS, gpu_device_ids="3", max_beam_width="${beams}", exclude_input_in_output=True)
    ran_in = tmp_path / "ran-in"
    env = host_env(host()) | {"RAN_IN": str(ran_in), "HF_MODULES_CACHE": str(tmp_path / "modules")}

    with serving(env=env, arguments=["--model-repository", repository], wait=False) as router:
        assert router.process.wait(120) == 1 and "--trust-remote-code" in router.log and not ran_in.exists()
    with serving(env=env, arguments=["--model-repository", repository, "--trust-remote-code"]) as router:
        text = router.generate("Machine learning is").json["text_output"]
        assert text and not text.startswith("Machine") and [worker["gpus"] for worker in router.workers] == [[3]]
        pids = set(map(int, ran_in.read_text().split()))
        assert len(pids) == 2 and not pids & {router.status()["router_pid"], router.process.pid}


@pytest.mark.parametrize("engine", ["sim", "trtllm"])
def test_workers_are_replaced_one_at_a_time_before_their_adapter_budget_runs_out(tiny_model, tmp_path, engine):
    names = [write_adapter(tmp_path / f"a{n}", tiny_model, n).name for n in range(24)]
    settings = {"replicas": 2, "adapters": {"dir": str(tmp_path), "gpu_slots": 2, "lifetime": 6}}
    model = sim(tiny_model, **settings)
    if engine == "trtllm":  # it dies at a seventh adapter, beside the two of the self-test
        model = standin_model(tiny_model, standin={"lifetime": 6 + 2}, **settings)
    with serving({"m": model}, gpu_environment(host(2))) as router, ThreadPoolExecutor(5) as threads:
        done = threading.Event()

        def fewest_ready():
            counts = set()
            while not done.wait(0.02):
                counts.add(list(states(router).values()).count("ready"))
            return min(counts)

        watching = threads.submit(fewest_ready)
        try:
            texts = list(threads.map(lambda name: router.text(lora_name=name), names))
        finally:
            done.set()
        assert len(set(texts)) == len(names) and watching.result() == 1
        assert sum(worker["restarts"] for worker in router.workers) >= 2 and "failed" not in router.log
