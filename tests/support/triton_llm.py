"""Real Triton servers with stand-ins for the TensorRT-LLM model repositories that users have.

    with llm_servers(tiny_model) as servers, serving({"llama": existing(servers)}) as router:
        ...  # ask for the model "llama", "ensemble" or "tensorrt_llm"
        assert answer == ToyModel(tiny_model).text("Once upon", 20)

Any folder with a tokenizer.json will do. A prompt that has «some text» gets that text as its answer. To catch an
answer half way, `hold(5)` each server, read five tokens, `kill()` the one that has it and `release()` the others.
"""

import json
import shutil
from pathlib import Path

from tests.support.triton_llm_tokens import ToyModel
from tests.support.tritonserver import Triton, declare, triton_servers

__all__ = ["LlmTriton", "ToyModel", "llm_servers"]

INT, FLOAT, BOOL, TEXT, SEED = (("INT32", [1]), ("FP32", [1]), ("BOOL", [1]), ("STRING", [1]), ("UINT64", [1]))
INTS, TEXTS, WORDS, TABLE = ("INT32", [-1]), ("STRING", [-1]), ("INT32", [2, -1]), ("INT32", [-1, -1])

# The inputs that the ensemble hands to `tensorrt_llm` under the same name, each with the releases that have it.
_SHARED = {
    **dict.fromkeys(("temperature", "repetition_penalty", "presence_penalty", "frequency_penalty"), (FLOAT, 9, 99)),
    "return_log_probs": (BOOL, 9, 99),
    "beam_width": (INT, 9, 99),
    "random_seed": (SEED, 9, 19),
    "min_length": (INT, 9, 19),
    "seed": (SEED, 20, 99),
    "min_tokens": (INT, 20, 99),
    "exclude_input_in_output": (BOOL, 16, 99),
    **dict.fromkeys(("guided_decoding_guide_type", "guided_decoding_guide"), (TEXT, 19, 99)),
    **dict.fromkeys(("return_num_input_tokens", "return_num_output_tokens"), (BOOL, 20, 99)),
}
_LORA = {"lora_task_id": SEED, "lora_weights": ("FP16", [-1, -1]), "lora_config": ("INT32", [-1, 3])}
_RENAMED = {"top_k": ("runtime_top_k", INT), "top_p": ("runtime_top_p", FLOAT), "stream": ("streaming", BOOL)}
# Upstream's template leaves a parameter as ${its_name} until the user fills it in.
_UNFILLED = (
    *("max_beam_width", "max_tokens_in_paged_kv_cache", "max_attention_window_size", "batch_scheduler_policy"),
    *("kv_cache_free_gpu_mem_fraction", "exclude_input_in_output", "enable_kv_cache_reuse", "normalize_log_probs"),
    *("enable_chunked_context", "lora_cache_optimal_adapter_size", "lora_cache_max_adapter_size", "tokenizer_dir"),
    *("lora_cache_gpu_memory_fraction", "lora_cache_host_memory_bytes", "guided_decoding_backend"),
    "xgrammar_tokenizer_info_path",
)


def _python(stands_in_for, decoupled=False, max_batch_size=8, **parameters):
    values = {"stands_in_for": stands_in_for, **parameters}.items()
    return (
        f"max_batch_size: {max_batch_size} model_transaction_policy {{ decoupled: {str(decoupled).lower()} }}\n"
        + "".join(f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n' for key, value in values)
    )


def _step(model, inputs, outputs):
    maps = [("input_map", inputs), ("output_map", outputs)]
    pairs = "".join(f'{kind} {{ key: "{k}" value: "{v}" }}\n' for kind, names in maps for k, v in names.items())
    return f'step {{ model_name: "{model}" model_version: -1\n{pairs}}}\n'


def _repository(layout, tokenizer, release, decoupled, core, parameters):
    minor = 20 if release.startswith("1.") else int(release.split(".")[1])
    shared = {name: kind for name, (kind, first, last) in _SHARED.items() if first <= minor <= last}
    passed = shared | (_LORA if minor >= 15 else {})
    text_tensors = (
        declare("input", text_input=TEXT, max_tokens=INT)
        + declare("input", True, stop_words=TEXTS, end_id=INT, **{n: kind for n, (_, kind) in _RENAMED.items()})
        + declare("input", True, **passed)
        + declare("output", text_output=TEXTS)
    )
    counts = declare("output", num_input_tokens=INT, num_output_tokens=INT) if minor >= 20 else ""
    parameters = {name: f"${{{name}}}" for name in _UNFILLED} | parameters
    echo = {"exclude_input_in_output": parameters["exclude_input_in_output"]}
    if layout == "text":
        return {"ensemble": _python("text_pipeline", decoupled, **echo) + text_tensors + counts}
    if layout == "llmapi":
        sampling = dict.fromkeys(("temperature", "top_p", "frequency_penalty", "presence_penalty"), FLOAT)
        sampling |= {"best_of": INT, "top_k": INT, "max_tokens": INT, "stop": TEXTS, "seed": SEED}
        sampling |= {"exclude_input_from_output": BOOL}
        return {
            core: _python("llmapi", decoupled, max_batch_size=0)
            + declare("input", text_input=TEXTS)
            + declare("input", True, streaming=BOOL, stop=BOOL, return_finish_reason=BOOL, return_stop_reason=BOOL)
            + declare("input", True, **{f"sampling_param_{name}": kind for name, kind in sampling.items()})
            + declare("output", text_output=TEXTS, finish_reason=TEXTS, stop_reason=TEXTS)
        }
    prepared = {"INPUT_ID": "input_ids", "REQUEST_INPUT_LEN": "input_lengths", "OUT_END_ID": "end_id"}
    prepared |= {"REQUEST_OUTPUT_LEN": "request_output_len", "STOP_WORDS_IDS": "stop_words_list"}
    texts = {"QUERY": "text_input", "REQUEST_OUTPUT_LEN": "max_tokens", "STOP_WORDS_DICT": "stop_words"}
    core_inputs = {name: f"_{name}" for name in prepared.values()} | {name: name for name in passed}
    core_inputs |= {inner: outer for outer, (inner, _) in _RENAMED.items()}
    steps = (
        _step("preprocessing", texts | {"END_ID": "end_id"}, {out: f"_{name}" for out, name in prepared.items()})
        + _step(core, core_inputs, {"output_ids": "_ids", "sequence_length": "_length"})
        + _step("postprocessing", {"TOKENS_BATCH": "_ids", "SEQUENCE_LENGTH": "_length"}, {"OUTPUT": "text_output"})
    )
    models = {
        "preprocessing": _python("preprocessing", tokenizer_dir=tokenizer, add_special_tokens="${add_special_tokens}")
        + declare("input", QUERY=TEXT, REQUEST_OUTPUT_LEN=INT)
        + declare("input", True, STOP_WORDS_DICT=TEXTS, END_ID=INT)
        + declare("output", INPUT_ID=INTS, REQUEST_INPUT_LEN=INT, REQUEST_OUTPUT_LEN=INTS)
        + declare("output", STOP_WORDS_IDS=WORDS, OUT_END_ID=INT),
        core: _python("tensorrt_llm", decoupled, gpt_model_type="inflight_fused_batching", **parameters)
        + declare("input", minor >= 15, input_ids=INTS)
        + declare("input", input_lengths=INT, request_output_len=INT)
        + declare("input", True, end_id=INT, pad_id=INT, stop=BOOL, stop_words_list=WORDS, bad_words_list=WORDS)
        + declare("input", True, embedding_bias=("FP32", [-1]), **dict(_RENAMED.values()), **shared, **_LORA)
        + declare("output", output_ids=TABLE, sequence_length=INTS, output_log_probs=("FP32", [-1, -1])),
        "postprocessing": _python("postprocessing", tokenizer_dir=tokenizer)
        + declare("input", TOKENS_BATCH=TABLE, SEQUENCE_LENGTH=INTS)
        + declare("output", OUTPUT=TEXTS),
        "ensemble": f'platform: "ensemble" max_batch_size: 8\n{text_tensors}ensemble_scheduling {{\n{steps}}}',
    }
    if layout == "bls":
        bls = _python("text_pipeline", decoupled, tensorrt_llm_model_name=core, **echo)
        models["tensorrt_llm_bls"] = bls + text_tensors + counts
    return models


class LlmTriton(Triton):
    """`layout` is one of:

    ensemble  `preprocessing`, `tensorrt_llm` (token ids; `core` renames it), `postprocessing` and a real ensemble
    bls       those, and `tensorrt_llm_bls`
    llmapi    `tensorrt_llm` alone, which takes text and does not say where its tokenizer is
    text      `ensemble` alone, as one Python model, which does not say so either

    `parameters` fills in the token-id model's config. The lengths are the engine's, which no config tells.
    """

    def __init__(
        self,
        folder,
        tokenizer,
        layout="ensemble",
        release="1.2",
        decoupled=True,
        core="tensorrt_llm",
        parameters=None,
        max_seq_len=2048,
        max_input_len=None,
        **settings,
    ):
        super().__init__(folder, models=(), **settings)
        for name, config in _repository(layout, tokenizer, release, decoupled, core, parameters or {}).items():
            version = self.add_model(name, config, "triton_llm_model.py")
            for helper in ("triton_model.py", "triton_llm_tokens.py"):
                shutil.copyfile(Path(__file__).with_name(helper), version / helper)
        lengths = {"max_seq_len": max_seq_len, "max_input_len": max_input_len or max_seq_len - 1}
        self.env["MODEL_SETTINGS"] = json.dumps({"tokenizer": str(tokenizer), **lengths})

    def hold(self, tokens=0):
        """No request gets more tokens than this until `release`."""
        (self.folder / "hold").write_text(str(tokens))

    def release(self):
        (self.folder / "hold").unlink(missing_ok=True)

    def requests(self):
        """The inputs, as flat lists, and the parameters of each request that reached the engine."""
        return [json.loads(event.removeprefix("request ")) for event in self.events() if event.startswith("request ")]


def llm_servers(tokenizer, count=2, **settings):
    """A context manager. The settings are LlmTriton's and Triton's."""
    return triton_servers(count, kind=LlmTriton, tokenizer=tokenizer, **settings)
