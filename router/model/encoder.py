"""Tokenises for the router, without holding up its event loop or running a model's code in its process."""

import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

from router.core.errors import Code, RequestError, SetupError
from router.model.tokenizer import PlainTokenizer, TokenizerSource

_LONGEST_INLINE_CHARACTERS = 2000  # about half a millisecond, which a thread would not save


class Encoder:
    def __init__(self, source: TokenizerSource, python: str, env: dict[str, str]) -> None:
        """A tokenizer that is not plain runs in a process of its own, under `python`."""
        self.source = source
        self.plain: PlainTokenizer | None = None
        self._command = [python, "-m", "router.model.tokenizer_process", source.folder, str(source.trust_remote_code)]
        self._env = env
        self._process: subprocess.Popen[bytes] | None = None
        self._threads = ThreadPoolExecutor(4 if source.plain else 1, "tokenizer")

    async def open(self) -> None:
        if not self.source.plain:
            self._threads.submit(self._ask_process, "", False)  # it loads while the workers do
            return
        try:
            self.plain = await asyncio.to_thread(PlainTokenizer, self.source)
        except Exception as error:  # tokenizers raises nothing more particular
            raise SetupError(f"{self.source.folder}/tokenizer.json cannot be loaded: {error}") from error

    async def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self.plain and len(text) <= _LONGEST_INLINE_CHARACTERS:
            return self.plain.encode(text, add_special_tokens)
        encode = self.plain.encode if self.plain else self._ask_process
        return await asyncio.get_running_loop().run_in_executor(self._threads, encode, text, add_special_tokens)

    async def decode(self, ids: list[int]) -> str:
        if not self.plain:
            raise RequestError(Code.UNIMPLEMENTED, "only a model with a plain tokenizer.json can be detokenised")
        return await asyncio.get_running_loop().run_in_executor(self._threads, self.plain.decode, ids, False)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        if self._process:
            self._process.kill()

    def _ask_process(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._env
            )
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(json.dumps([text, add_special_tokens]).encode() + b"\n")
            self._process.stdin.flush()
            reply = json.loads(self._process.stdout.readline())
        except (OSError, ValueError) as error:
            raise RequestError(Code.UNAVAILABLE, "the tokenizer's process ended; the log says why") from error
        if isinstance(reply, str):
            raise RequestError(Code.INVALID_ARGUMENT, f"the model's tokenizer refused the text: {reply}")
        return list(reply)
