"""What a user sees when a worker's self-test finds a fault."""

import re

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
    with served(tmp_path, "mistral", engine_args={"cuda_graph_config": {}}) as router:
        (worker,) = router.workers
        assert (list(worker["self_test"]["switched_off"]), worker["restarts"]) == (["CUDA graphs", "MLP adapters"], 0)
        assert router.text(lora_name="attention") != router.text()
        refusal = router.generate(lora_name="both")
        assert refusal.status == 400 and "MLP weights have no effect" in refusal.json["error"]
        shown = " ".join(router.cli("status").stdout.split())
        assert re.search(r"Self-test of m-0 \(.* s\) switched off: CUDA graphs; .* passed: adapters' attention", shown)
        assert "reused after a cancel: prompts and answers" in shown


def test_adapters_that_would_stop_the_engine_are_refused_and_the_base_model_is_served(tmp_path):
    with served(tmp_path, "qwen2") as router:
        assert router.text()
        refusal = router.generate(lora_name="attention")
        assert refusal.status == 400 and "layer_idx is required" in refusal.json["error"]
