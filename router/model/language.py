"""What an API must know of a model to make a Generate for it."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from router.core.errors import Code, RequestError, SetupError, quote
from router.core.messages import Limits
from router.model.encoder import Encoder
from router.model.files import fetch
from router.model.tokenizer import TokenizerSource, find_tokenizer

# Tokenizers that differ at all tend to differ on spaces, digits, code or other scripts.
PROBE_TEXT = "The router's probe:  1234567 tokens,\n\n\tdef f(x): return x**2  # naïve 東京 Привет 🙂"

_encoders: dict[TokenizerSource, Encoder] = {}


@dataclass(frozen=True)
class LanguageModel:
    encode: Callable[[str, bool], Awaitable[list[int]]]  # takes a text, and whether to add special tokens
    limits: Limits
    end_ids: list[int]
    tokenizer: TokenizerSource | None = None  # has the chat template; None where only the server can tokenise
    fingerprint: tuple[int, ...] = ()  # the ids of PROBE_TEXT, by which servers are told to be alike
    gives_ids: bool = True  # if not, a Delta's tokens tell only how many there were
    streams: bool = True  # if not, its servers give an answer only when it is whole


async def open_tokenizer(name: str) -> Encoder:
    """For existing servers, from a folder or a hub name. The model's own code is never run."""
    try:
        source = await asyncio.to_thread(lambda: find_tokenizer(fetch(name, "tokenizer", weights=False), False))
        if not source.plain:
            raise SetupError(f"{name} has no tokenizer.json")
        if source not in _encoders:
            encoder = Encoder(source, sys.executable, {})
            await encoder.open()
            _encoders.setdefault(source, encoder)
    except (SetupError, OSError) as error:
        raise no_tokenizer(str(error)) from error
    return _encoders[source]


async def check_tokenizer(encoder: Encoder, theirs: list[int] | int) -> tuple[int, ...]:
    """Compares it with a server's ids for PROBE_TEXT, or their count, and returns its fingerprint.

    Whether a server adds special tokens is a setting of its own, so either way agrees.
    """
    plain, special = await encoder.encode(PROBE_TEXT, False), await encoder.encode(PROBE_TEXT, True)
    if theirs not in (plain, special, len(plain), len(special)):
        problem = f"the tokenizer makes {quote(special)} of a test text, and the server makes {quote(theirs)}"
        raise no_tokenizer(problem if isinstance(theirs, list) else f"{problem} tokens of it")
    return tuple(plain)


def no_tokenizer(why: str) -> RequestError:
    advice = "set the model's `tokenizer` in the router's config to the folder or hub name that its servers use"
    return RequestError(Code.UNIMPLEMENTED, f"this API needs the servers' tokenizer ({why}); {advice}")
