"""What a user sees when a worker's self-test finds a fault."""

import json
import re

import psutil
from safetensors.numpy import load_file, save_file

from tests.support.files import write_adapter, write_tiny_model
from tests.support.gpus import gpu_environment, host
from tests.support.router import serving
from tests.support.trtllm import standin_model


def served(tmp_path, model_type, **settings):
    model = write_tiny_model(tmp_path / "model", model_type=model_type)
    write_adapter(tmp_path / "adapters/attention", model, 1)
    write_adapter(tmp_path / "adapters/both", model, 2, modules=("q_proj", "down_proj"))
    settings = standin_model(model, adapters={"dir": str(tmp_path / "adapters")}, **settings)
    return serving({"m": settings}, gpu_environment(host(1)))


def test_a_known_cause_is_switched_off_and_what_is_still_wrong_is_refused(tmp_path):
    with served(tmp_path, "mistral", flavour="1.3", standin={"graphs_drop_adapters": 1}) as router:
        (worker,) = router.workers
        assert (list(worker["self_test"]["switched_off"]), worker["restarts"]) == (["CUDA graphs", "MLP adapters"], 0)
        assert router.text(lora_name="attention") != router.text()
        refusal = router.generate(lora_name="both")
        assert refusal.status == 400 and "MLP weights have no effect" in refusal.json["error"]
        listed = {
            each["name"]: each["error"] for each in json.loads(router.cli("adapters", "list", "--json").stdout)["m"]
        }
        assert listed["attention"] is None and "MLP weights have no effect" in listed["both"]
        shown = " ".join(router.cli("status").stdout.split())
        assert re.search(r"Self-test of m-0 \(.* s\) switched off: CUDA graphs; .* passed: adapters' attention", shown)
        assert "reused after a cancel: prompts" in shown
        psutil.Process(worker["pid"]).kill()
        assert router.text() and router.log.count("starting again without CUDA graphs") == 1
        router.cli("restart")
        assert router.log.count("starting again without CUDA graphs") == 2


def test_adapters_that_would_stop_the_engine_are_refused_and_the_base_model_is_served(tmp_path):
    with served(tmp_path, "qwen2") as router:
        assert router.text()
        refusal = router.generate(lora_name="attention")
        assert refusal.status == 400 and "layer_idx is required" in refusal.json["error"]


def test_an_adapter_that_leaves_a_layer_out_is_served_as_if_it_had_zeros_there(tmp_path):
    with served(tmp_path, "llama") as router:
        for name, blank in (("zeros", lambda values: 0 * values), ("short", None)):
            weights = write_adapter(tmp_path / name, tmp_path / "model", 3) / "adapter_model.safetensors"
            tensors = load_file(weights)
            last = {key: values for key, values in tensors.items() if ".layers.1." in key}
            save_file({key: blank(values) for key, values in tensors.items() if blank} | last, weights)
            router.cli("adapters", "add", name, weights.parent)
        assert router.text(lora_name="short") == router.text(lora_name="zeros") != router.text()
        assert router.workers[0]["restarts"] == 0
