"""Greedy answers from transformers' and peft's own `generate`, in float32 on the CPU."""

from functools import cache, lru_cache

from router.model.tokenizer import find_tokenizer, load_tokenizer


@lru_cache(maxsize=2)
def _base_model(folder):
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")
    model.generation_config = GenerationConfig()  # no end token or penalty but those that the caller gives
    return model


@cache
def _tokenizer(folder):
    return load_tokenizer(find_tokenizer(folder, False))


def reference_tokens(folder, prompt, max_tokens, adapter=None, end_ids=(), **options):
    """The answer's token ids, less any end token. `adapter` is a PEFT folder; `options` go to `generate`."""
    import torch
    from peft import PeftModel

    model = _base_model(str(folder))
    if adapter:
        model = PeftModel.from_pretrained(model, str(adapter))
    try:
        ids = torch.tensor([prompt])
        options |= {"max_new_tokens": max_tokens, "eos_token_id": list(end_ids) or None, "do_sample": False}
        tokens = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :]
    finally:
        if adapter:
            model.unload()
    return [token for token in tokens.tolist() if token not in end_ids]


def reference_text(folder, prompt, max_tokens, adapter=None, end_ids=(2,), **options):
    """The text that follows `prompt`. `folder` is a Path, and the default end token is SmolLM2's."""
    tokenizer = _tokenizer(folder)
    ids = tokenizer.encode(prompt, True)
    tokens = reference_tokens(folder, ids, max_tokens, adapter, end_ids, **options)
    return tokenizer.decode(ids + tokens, True)[len(tokenizer.decode(ids, True)) :]
