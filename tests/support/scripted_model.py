"""A real Llama whose weights make it recite one answer, so that a server's own parsers have something to parse.

Its layers add nothing, so each token follows from the one before it alone. No token may occur twice.
"""

import json
import re
from itertools import pairwise, product
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from router.model.shape import read_shape
from tests.support.files import module_path

# "|" ends a token. Of those joined by "~", a greedy answer has the first, and a sampled one has any.
_REASONING = "<think>|\nThe| user~ caller~ client| wants~ needs~ seeks| \xe5|\xa4\xa9|.\n| I| call| twice.|</think>"
_CONTENT = "\n\n|Let| me~ us~ it| look~ check~ ring| <|b>| up.\n<"
_FIRST_CALL = 'tool_call|>\n|{"name|": "|weather|", "arguments|": {"|city|":"|Par|is|"}}|\n</tool|_call>\n'
_SECOND_CALL = '<tool_call>|\n{"name":| "time",| "arguments":| {"zone":| "CET|"}|}\n|</tool_call>'
_SCRIPT = "|".join((_REASONING, _CONTENT, _FIRST_CALL, _SECOND_CALL, "<end>"))
STEPS = [["<|im_start|>"], *(step.split("~") for step in _SCRIPT.split("|"))]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("weather", "time")]

_TEMPLATE = "{% if tools %}Call in <tool_call> tags.{% endif %}{{ messages[-1].content }}<|im_start|>"
_WIDTH = 384


def as_greedy(text):
    """A sampled answer, with the greedy one's word for each that was left to chance."""
    for first, *others in STEPS:
        for other in others:
            text = re.sub(other + r"\b", first, text)
    return text


def _spelling(token):
    """As a byte-level vocabulary has it. Each character of `token` stands for one byte."""
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    return token.translate({byte: 256 + number for number, byte in enumerate(unprintable)})


def write_scripted_model(folder):
    folder = Path(folder)
    tokens = dict.fromkeys([*map(chr, range(256)), *(token for step in STEPS for token in step)])
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE({_spelling(token): number for token, number in ids.items()}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<end>"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "float32"}
    config |= {"vocab_size": len(ids), "hidden_size": _WIDTH, "intermediate_size": 64, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 6, "num_key_value_heads": 6, "max_position_embeddings": 512}
    config |= {"eos_token_id": ids["<end>"], "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    head = np.zeros((len(ids), _WIDTH))
    for before, after in pairwise([*STEPS, STEPS[1]]):  # with `ignore_eos`, it begins again
        for last, token in product(before, after):
            head[ids[token], ids[last]] = 2.01 if token == after[0] else 2
    weights = {"model.embed_tokens.weight": np.eye(len(ids), _WIDTH), "lm_head.weight": head}
    norms = ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm")
    weights |= {f"model.{norm}.weight": np.ones(_WIDTH) for norm in norms}
    for module, (inputs, outputs) in read_shape(folder).linears().items():
        weights[f"{module_path(0, module)}.weight"] = np.zeros((outputs, inputs))
    save_file({k: v.astype("float32") for k, v in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder
