"""A prompt has the tokens that it would have on Triton."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from router.model.tokenizer import find_tokenizer, load_tokenizer
from tests.support.router import serving, sim


def test_special_tokens_are_added_unless_the_model_or_the_request_says_not_to(tiny_model, tmp_path):
    inner = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    inner.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    inner.save(str(tmp_path / "tokenizer.json"))
    model = sim(tiny_model, 1, tokenizer=str(tmp_path))
    with serving({"adds": model, "bare": model | {"add_special_tokens": False}}) as router:

        def count(model, **inputs):
            return router.generate("a", model, return_num_input_tokens=True, **inputs).json["num_input_tokens"]

        assert (count("adds"), count("adds", add_special_tokens=False)) == (2, 1)
        assert (count("bare"), count("bare", add_special_tokens=True)) == (1, 2)


@pytest.mark.parametrize("layout", ["normalizer", "normalized special tokens", "pre-tokenizer"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"legacy": False},
        {"legacy": True, "tokenizer_class": "LlamaTokenizerFast"},
        {"add_prefix_space": False},
        {"legacy": True, "tokenizer_class": "CodeLlamaTokenizer"},
    ],
)
def test_llama_2s_tokenizer_agrees_with_transformers(tmp_path, layout, settings):
    special = ["<unk>", "<s>", "</s>"]
    inner = Tokenizer(models.BPE({token: at for at, token in enumerate([*special, "▁", "a", "b"])}, []))
    if layout == "pre-tokenizer":
        inner.pre_tokenizer = pre_tokenizers.Metaspace("▁", "first", split=False)
    else:
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.add_special_tokens([AddedToken(token, normalized=layout == "normalized special tokens") for token in special])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"} | settings))
    ours, theirs = load_tokenizer(find_tokenizer(tmp_path, False)), AutoTokenizer.from_pretrained(tmp_path)
    for text in ("a</s>b", "<s>a b</s><s> a", " a  b"):
        for add in (False, True):
            assert ours.encode(text, add) == theirs.encode(text, add_special_tokens=add), text
