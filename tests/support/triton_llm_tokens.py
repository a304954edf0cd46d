"""The language model behind the stand-ins for TensorRT-LLM. Tests import it too, for the answer that they expect."""

import json
import re
import zlib
from array import array
from pathlib import Path

from tokenizers import Tokenizer

# Whitespace that is tokenised differently once joined, and characters that take several tokens.
PHRASES = (" the", " cat", " sat", " on", " a", " mat", "s", ".", ",", " ", "  ", "\n", "\n\n", "语", "言", "🙂", "é")
_SCRIPT = re.compile("«([^«»]*)»")


class ToyModel:
    """The next token depends on every token before it, the adapter and the seed, so an inexact resume shows.

    It never ends by itself. But if the prompt has «some text», it answers with that text and then its end token.
    """

    def __init__(self, folder):
        self.tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        end = json.loads(Path(folder, "tokenizer_config.json").read_text())["eos_token"]
        self.end_id = self.tokenizer.token_to_id(end["content"] if isinstance(end, dict) else end)
        self._phrases = [self.encode(phrase, False) for phrase in PHRASES]

    def encode(self, text, add_special_tokens=True):
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids, skip_special_tokens=True):
        return self.tokenizer.decode(list(ids), skip_special_tokens)

    def tokens(self, prompt, adapter="", seed=None):
        """Each token with its log probability, for ever."""
        ids, scripts = list(prompt), _SCRIPT.findall(self.decode(prompt, False))
        phrases = [[*self.encode(scripts[-1], False), self.end_id]] if scripts else self._phrases
        while True:
            number = zlib.crc32(array("i", ids).tobytes() + f"{adapter} {seed}".encode())
            begun = [(at, one[at]) for one in phrases for at in range(len(one)) if ids[len(ids) - at :] == one[:at]]
            longest = max(begun)[0]
            choices = [token for at, token in begun if at == longest]
            ids.append(choices[number % len(choices)])
            yield ids[-1], -(1 + number % 255) / 64

    def text(self, prompt, count):
        """The greedy answer to a text, with no adapter."""
        made = []
        for token, _ in self.tokens(self.encode(prompt)):
            if token == self.end_id or len(made) == count:
                return self.decode(made)
            made.append(token)
