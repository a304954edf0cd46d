import pytest

from router.config.repository import read_repository
from router.core.errors import SetupError
from router.supervisor.planning import make_plan
from tests.planning.models import ADAPTER_BYTES, groups, write_engine, write_tokenizer

BLANKS = """
# It's a template: ${nothing} here is filled in.
max_batch_size: ${size}
model_transaction_policy { decoupled: ${decoupled} }
dynamic_batching { preferred_batch_size: [ ${a}, ${b} ], default_queue_policy: { max_queue_size: ${queue} } }
output [ { name: "logits", data_type: ${logits_type}, dims: [ -1, ${vocab} ] } ]
instance_group [ { count: ${count} kind : KIND_CPU } ]
"""


def write_model(folder, name, text="", **parameters):
    (folder / name / "1").mkdir(parents=True, exist_ok=True)
    lines = [f'parameters: {{ key: "{key}" value: {{ string_value: "{v}" }} }}' for key, v in parameters.items()]
    (folder / name / "config.pbtxt").write_text("\n".join([f'name: "{name}"', text, *lines]))


def write_core(folder, engine, text="", name="tensorrt_llm", **parameters):
    write_model(folder, name, f'backend: "tensorrtllm"\n{text}', gpt_model_path=engine, **parameters)


def write_ensemble(folder, name, core):
    steps = ", ".join(f'{{ model_name: "{step}" }}' for step in ("preprocessing", core, "postprocessing"))
    write_model(folder, name, f'platform: "ensemble" ensemble_scheduling {{ step [ {steps} ] }}')


@pytest.fixture
def engine(tmp_path):
    return write_engine(tmp_path / "engine", tensor_parallel=2, lora=["attn_q", "attn_v"], max_beam_width=4)


@pytest.fixture
def repository(tmp_path):
    folder, tokenizer = tmp_path / "models", write_tokenizer(tmp_path / "tokenizer")
    write_model(folder, "preprocessing", BLANKS, tokenizer_dir=tokenizer, add_special_tokens="True", gpt_model_path="x")
    write_model(folder, "postprocessing", BLANKS, tokenizer_dir=tokenizer, skip_special_tokens="${skip}")
    write_ensemble(folder, "ensemble", "tensorrt_llm")
    return folder


def test_a_filled_repository_is_carried_over_and_planned(repository, engine, tmp_path):
    write_model(repository, "tensorrt_llm_bls", accumulate_tokens="true")
    write_core(
        repository,
        engine,
        "max_batch_size: 32 instance_group [ { count: 2 kind: KIND_CPU } ]",
        gpt_model_type="inflight_fused_batching",
        gpu_device_ids="0,5; 2,7",
        max_beam_width=2,
        max_tokens_in_paged_kv_cache=20000,
        kv_cache_free_gpu_mem_fraction=0.5,
        enable_kv_cache_reuse="False",
        max_attention_window_size=2048,
        batch_scheduler_policy="guaranteed_no_evict",
        exclude_input_in_output="True",
        lora_cache_max_adapter_size=8,
        lora_cache_gpu_memory_fraction=0.001,
        lora_cache_host_memory_bytes=ADAPTER_BYTES,
        lora_prefetch_dir=tmp_path,
    )
    config, lines = read_repository(repository)
    assert lines == []
    (model,) = make_plan(config).models
    settings, spec = model.settings, model.spec
    assert (model.name, settings.aliases) == ("tensorrt_llm", ["ensemble", "tensorrt_llm_bls"])
    assert (settings.exclude_input_in_output, settings.accumulate_tokens) == (True, True)
    assert (spec.folder, spec.tokenizer.folder) == (engine, str(tmp_path / "tokenizer"))
    assert groups(model) == [[0, 5], [2, 7]]
    assert (spec.max_batch_size, spec.max_beam_width, spec.kv_cache_tokens) == (32, 2, 20000)
    cache = {"free_gpu_memory_fraction": 0.5, "enable_block_reuse": False, "max_attention_window": [2048]}
    assert spec.engine_args == {"kv_cache_config": cache}
    assert (settings.adapters.dir, spec.slots.max_rank) == (str(tmp_path), 8)
    assert (spec.slots.gpu, spec.slots.host) == (10, 46)  # an adapter's page is 6.9 MiB on each rank


def test_unfilled_values_are_unset_in_a_file_saved_on_windows(repository, engine):
    write_core(repository, engine, BLANKS, gpu_device_ids="${ids}", max_beam_width="${beams}", decoding_mode="")
    path = repository / "tensorrt_llm/config.pbtxt"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    config, lines = read_repository(repository)
    model = config.models["tensorrt_llm"]
    assert (model.max_batch_size, model.replicas, model.gpus, model.engine_args, lines) == (None, None, None, {}, [])


def test_what_is_left_behind_is_listed(repository, engine):
    text = "max_batch_size: 2048 dynamic_batching { max_queue_delay_microseconds: 100 } response_cache { enable: true }"
    write_core(repository, engine, text, decoding_mode="medusa", gpt_model_type="V1", enable_chunked_context="true")
    write_model(repository, "postprocessing", skip_special_tokens="False")
    write_model(repository, "resnet", 'backend: "onnxruntime"')
    assert sorted(read_repository(repository, "sim")[1]) == [
        "postprocessing: skip_special_tokens = 'False' (special tokens are left out of answers)",
        "resnet: this model is not served",
        "tensorrt_llm: decoding_mode = 'medusa'",
        "tensorrt_llm: dynamic_batching.max_queue_delay_microseconds (the router has its own queue)",
        "tensorrt_llm: enable_chunked_prefill is only for the trtllm engine",
        "tensorrt_llm: gpt_model_type = 'V1'",
        "tensorrt_llm: max_batch_size = 2048 (the engine was built for 64)",
        "tensorrt_llm: response_cache",
    ]


def test_copies_of_a_model_become_one_that_answers_to_every_name(repository, engine, monkeypatch):
    write_core(repository, engine, gpu_device_ids="0,1")
    write_core(repository, engine, name="tensorrt_llm_2", gpu_device_ids="2,3")
    write_ensemble(repository, "ensemble_2", "tensorrt_llm_2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    (model,) = make_plan(read_repository(repository)[0]).models
    assert model.settings.aliases == ["ensemble", "tensorrt_llm_2", "ensemble_2"]
    assert groups(model) == [[4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("instances", "expected"),
    [
        ("{ count: 1 kind: KIND_GPU gpus: [ 0, 1 ] }", [[0], [1]]),
        ("{ count: 1 kind: KIND_GPU gpus: [ 3 ] }, { count: 1 kind: KIND_GPU gpus: [ 5 ] }", [[3], [5]]),
        ("{ count: 2 kind: KIND_CPU }", [[0], [1]]),
        ("{ count: 1 kind: KIND_GPU }", [[n] for n in range(8)]),
    ],
)
def test_report_1_instances_land_on_different_gpus(repository, instances, expected):
    write_core(repository, "/gone", f"instance_group [ {instances} ]")
    write_engine(repository / "tensorrt_llm/1")
    config, lines = read_repository(repository)
    assert groups(make_plan(config).models[0]) == expected
    assert "no such folder" in lines[0]


def test_the_llmapi_layout(tmp_path, llama):
    text = 'backend: "python" input [ { name: "text_input" } ] instance_group [ { count: 2 } ]'
    write_model(tmp_path, "tensorrt_llm", text, gpu_device_ids="0,1;2,3")
    (tmp_path / "tensorrt_llm/1/model.yaml").write_text(
        f"model: {llama}\nbackend: pytorch\ntensor_parallel_size: 2\nmax_batch_size: ${{size}}\nmax_seq_len: 1024\n"
        "stream_interval: 4\nlora_config: {max_loras: 3, lora_dir: [a]}\ntriton_config: {max_batch_size: 0}\n"
        "cuda_graph_config: null\nmax_num_tokens: null\n"
    )
    config, lines = read_repository(tmp_path)
    (model,) = make_plan(config).models
    spec = model.spec
    assert groups(model) == [[0, 1], [2, 3]]
    assert (spec.max_batch_size, spec.max_seq_len, spec.slots.gpu) == (256, 1024, 3)
    assert spec.engine_args["cuda_graph_config"] is None and "max_num_tokens" not in spec.engine_args
    assert (spec.engine_args["stream_interval"], lines) == (4, ["tensorrt_llm: lora_config.lora_dir = ['a']"])


def test_report_4_remote_code_is_not_trusted_as_triton_trusts_it(repository, engine, tmp_path):
    write_core(repository, engine)
    write_tokenizer(tmp_path / "tokenizer", auto_map={"AutoTokenizer": ["words.Tokenizer", None]})
    with pytest.raises(SetupError, match=r"Triton's preprocessing .* \(--trust-remote-code\)"):
        make_plan(read_repository(repository)[0])


@pytest.mark.parametrize(
    ("text", "parameters", "cause"),
    [
        ("max_batch_size: many", {}, r"config\.pbtxt is not a Triton model config: 3:"),
        ("", {"max_beam_width": "wide"}, "max_beam_width is 'wide', but must be a whole number"),
        ("instance_group { count: 2000000000 }", {"gpu_device_ids": "0,1"}, "from 1 to 1024"),
        ("", {"gpu_device_ids": "0;1"}, "each instance needs 2"),
        ("", {"engine": "${engine_dir}"}, "gpt_model_path is not filled in"),
        ("", {"engine": "/gone"}, "/gone, which does not exist"),
    ],
)
def test_mistakes_are_named(repository, engine, text, parameters, cause):
    write_core(repository, text=text, **{"engine": engine} | parameters)
    with pytest.raises(SetupError, match=cause):
        read_repository(repository)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(SetupError, match="holds no TensorRT-LLM model"):
        read_repository(tmp_path)


@pytest.mark.parametrize(("word", "adds"), [("False", False), ("no", False), ("True", True), ("${blank}", True)])
def test_add_special_tokens_is_carried_over(repository, engine, word, adds):
    write_core(repository, engine)
    write_model(repository, "preprocessing", add_special_tokens=word)
    config, lines = read_repository(repository)
    assert config.models["tensorrt_llm"].add_special_tokens is adds
    assert not any("add_special_tokens" in line for line in lines)
