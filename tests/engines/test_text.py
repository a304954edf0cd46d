"""Streamed pieces join to exactly what one decode gives, whatever the tokenizer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from router.core.messages import Delta, Job, Sampling
from router.model.answer import Answer, Tokens
from router.model.tokenizer import TokenizerSource, load_tokenizer

PROMPT = "Say 日"
TEXTS = [
    " leading space",
    "  def f():\n    return 1\n\n",
    "本語のテキストと中文",
    " 🙂👩‍👩‍👧 ok 🇯🇵",
    " naïve café \ufffd end",
]


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece-style"])
def tokenizer(request, tiny_model, tmp_path_factory):
    if request.param == "byte-level":
        return load_tokenizer(TokenizerSource(str(tiny_model)))
    # As Llama 2's: a token's space is dropped at the start of a decode, and rare characters fall back to bytes.
    pieces = [
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        *"abcdefghijklmnopqrstuvwxyzS",
        "▁l",
        "▁▁",
        "▁e",
    ]
    merges = [("▁", "l"), ("▁", "▁"), ("▁", "e")]
    made = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    made.add_special_tokens(["</s>"])
    folder = tmp_path_factory.mktemp("tokenizer")
    made.save(str(folder / "tokenizer.json"))
    return load_tokenizer(TokenizerSource(str(folder)))


def split(tokenizer, text):
    prompt, whole = tokenizer.encode(PROMPT, False), tokenizer.encode(PROMPT + text, False)
    assert whole[: len(prompt)] == prompt
    return prompt, whole[len(prompt) :]


def stream(tokenizer, prompt, tokens, step=1, resume_at=None, **sampling):
    job = Job(id=1, prompt=prompt, sampling=Sampling(max_tokens=len(tokens), **sampling))
    answer, whole = Answer(job, tokenizer), Delta(1, [], "")
    for at in range(0, len(tokens), step):
        if at == resume_at:
            job.generated = tokens[:at]
            answer = Answer(job, tokenizer)
        whole.absorb(answer.add(Tokens(1, tokens[at : at + step])))
        if whole.finish:
            return whole


@pytest.mark.parametrize("step", [1, 8])
@pytest.mark.parametrize("text", TEXTS)
def test_pieces_join_to_the_text(tokenizer, text, step):
    assert stream(tokenizer, *split(tokenizer, text), step).text == text


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("stop", ["ing sp", " space", "\n", "ト と", "🙂 l", "e\n本"])
def test_a_stop_string_ends_the_text_wherever_tokens_fall(tokenizer, stop, keep):
    text = " 🙂 leading space\n本語のテキスト と中文"
    prompt, tokens = split(tokenizer, text)
    for resume_at in range(len(tokens)):
        answer = stream(tokenizer, prompt, tokens, resume_at=resume_at, stop=["never", stop], keep_stop=keep)
        assert (answer.text, answer.finish, answer.stop) == (text[: text.index(stop)] + stop * keep, "stop", stop)


def test_what_only_began_like_a_stop_string_is_delivered(tokenizer):
    answer = stream(tokenizer, *split(tokenizer, " leading space"), stop=["leading x", "spaces"])
    assert (answer.text, answer.finish) == (" leading space", "length")


def test_a_special_token_can_be_a_stop_word(tokenizer):
    (special, number), (prompt, tokens) = next(iter(tokenizer.special_ids.items())), split(tokenizer, " leading")
    answer = stream(tokenizer, prompt, [*tokens, number, *tokens], stop=[special])
    assert (answer.text, answer.finish) == (" leading", "stop")


def test_any_bytes_join_to_one_decode(tiny_model):
    tokenizer = load_tokenizer(TokenizerSource(str(tiny_model)))

    @settings(max_examples=200, deadline=None, derandomize=True)
    @given(st.lists(st.integers(0, 400), min_size=1, max_size=30))
    def check(tokens):
        assert stream(tokenizer, [1380], tokens).text == tokenizer.decode(tokens, True)

    check()
