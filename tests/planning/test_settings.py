import subprocess
import sys

import pytest

from tests.planning.models import groups, install_trtllm, plan, refusal, write_checkpoint, write_engine, write_tokenizer


def test_the_engine_follows_the_host_and_must_be_installed(gpus, llama, tmp_path):
    assert (plan(llama).engine, plan(llama, gpus=[]).engine) == ("trtllm", "torch")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    bare = {"python": str(tmp_path / "bin/python"), "env": {"PYTHONPATH": ""}}
    assert "`--python PATH`" in refusal(llama, **bare) and "`--engine torch`" in refusal(llama, **bare)
    assert refusal(llama, python=bare["python"]).endswith(f"{bare['python']} -m pip install msgspec")
    assert 'pip install ".[torch]"' in refusal(llama, engine="torch", **bare)
    assert "No such file" in refusal(llama, python=str(tmp_path / "absent"))
    gpus(0)
    assert "needs an NVIDIA GPU" in refusal(llama, engine="trtllm")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel": 3}, "use one of 1, 2, 4, 8, 16, 32"),
        ({"engine": "torch", "tensor_parallel": 16}, "8 KV heads"),
        ({"engine": "torch", "pipeline_parallel": 2}, "no `pipeline_parallel`"),
        ({"engine": "torch", "max_beam_width": 2}, "only the trtllm engine"),
        ({"engine": "torch", "tensor_parallel": 2, "adapters": {}}, "cannot serve `adapters`"),
        ({"max_seq_len": 8193}, "limit is 8192"),
        ({"adapters": {"gpu_slots": 8, "host_slots": 4}}, "at least `gpu_slots`"),
        ({"engine_args": {"tensor_parallel_size": 2}}, "set `tensor_parallel`"),
    ],
)
def test_settings_that_cannot_work_are_refused(llama, settings, cause):
    message = refusal(llama, **settings)
    assert message.startswith("models.m: ")
    assert cause in message


def test_which_engines_have_slots_by_default(llama, tmp_path):
    assert plan(llama).spec.slots is None
    assert plan(llama, engine="torch", tensor_parallel=2).spec.slots is None
    slots = plan(llama, engine="torch").spec.slots
    assert (slots.max_rank, len(slots.modules)) == (64, 7)
    assert plan(write_checkpoint(tmp_path, model_type="phi3"), engine="torch").spec.slots.modules == []


def test_report_4_remote_code_takes_one_setting(tmp_path):
    code = {"auto_map": {"AutoConfig": "configuration.Config"}}
    baichuan = write_checkpoint(tmp_path / "baichuan", model_type="baichuan", **code)
    assert "`trust_remote_code: true`" in refusal(baichuan)
    assert plan(baichuan, trust_remote_code=True).spec.tokenizer.trust_remote_code
    assert plan(baichuan, engine="sim", max_seq_len=10**5).spec.max_seq_len == 10**5
    native = write_checkpoint(tmp_path / "phi", model_type="phi3", **code)
    assert not plan(native).spec.tokenizer.trust_remote_code
    assert "Triton's preprocessing" in refusal(native, tokenizer=write_tokenizer(tmp_path / "words", **code))


def test_a_built_engine_brings_its_layout_and_limits(tmp_path):
    model = plan(write_engine(tmp_path, 4, lora=["attn_q", "mlp_gate"], max_beam_width=3))
    spec = model.spec
    assert groups(model) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert (spec.max_batch_size, spec.max_seq_len, spec.max_beam_width) == (64, 4096, 3)
    assert (spec.slots.max_rank, spec.slots.modules) == (16, ["q_proj", "up_proj"])


@pytest.mark.parametrize(
    ("lora", "settings", "cause"),
    [
        ([], {"tensor_parallel": 4}, "`tensor_parallel` is 4, but the engine was built for 2"),
        ([], {"max_batch_size": 65}, "built for 64"),
        ([], {"dtype": "float16"}, "built for bfloat16"),
        ([], {"adapters": {}}, "built without LoRA"),
        ([], {"engine": "torch"}, "torch cannot run"),
        (["attn_q"], {"adapters": {"max_rank": 32}}, "built for 16"),
        (["attn_q"], {"adapters": {"modules": ["v_proj"]}}, "built for q_proj"),
        (["attn_qkv"], {"adapters": {}}, "attn_qkv only"),
    ],
)
def test_settings_that_conflict_with_a_built_engine_are_refused(tmp_path, lora, settings, cause):
    assert cause in refusal(write_engine(tmp_path, 2, lora), **settings)


def test_an_engine_whose_adapters_cannot_be_loaded_says_so(tmp_path):
    model = plan(write_engine(tmp_path, lora=["attn_qkv"]))
    assert model.spec.slots is None and "Adapters are off" in model.notes[0] and "attn_q attn_k" in model.notes[0]


def test_a_built_engine_needs_a_library_that_loads_it(tmp_path, libraries):
    assert "1.3.0 cannot load built engines" in refusal(write_engine(tmp_path), env={"PYTHONPATH": libraries["1.3.0"]})


def test_a_release_that_poisons_its_cache_is_refused_before_anything_starts(llama, tmp_path):
    env = {"PYTHONPATH": install_trtllm(tmp_path, "1.2.0")}
    assert "wrong answers after a request is cancelled" in refusal(str(llama), env=env)
