"""Real llama.cpp servers from conda-forge, installed into .peers/ on first use, and tiny GGUF files for them."""

import os
import subprocess
from contextlib import suppress

import gguf
import numpy as np
import psutil

from tests.support.peers import from_conda_forge
from tests.support.router import free_port

_WIDTH, _HIDDEN, _LAYERS, _HEADS, _RANK = 64, 128, 2, 2, 4
_LETTERS = "▁abcdefghijklmnopqrstuvwxyz"


def llama_server():
    return from_conda_forge("llama", "llama.cpp=*=cpu*") / "bin/llama-server"


def write_model(path):
    """A Llama with random weights. It reads any text, and writes only letters and spaces, so it never ends early."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *_LETTERS]
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_HIDDEN)
    writer.add_block_count(_LAYERS)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(_LETTERS)])
    writer.add_chat_template("{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}")
    shapes = {"token_embd": (len(tokens), _WIDTH), "output": (len(tokens), _WIDTH), "output_norm": (_WIDTH,)}
    layer = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (_WIDTH, _WIDTH))
    layer |= {"ffn_gate": (_HIDDEN, _WIDTH), "ffn_up": (_HIDDEN, _WIDTH), "ffn_down": (_WIDTH, _HIDDEN)}
    layer |= {"attn_norm": (_WIDTH,), "ffn_norm": (_WIDTH,)}
    shapes |= {f"blk.{number}.{name}": shape for number in range(_LAYERS) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": random.normal(0, 0.3, shape) for name, shape in shapes.items()}
    tensors["output.weight"][: -len(_LETTERS)] = 0
    return _finish(writer, tensors, path)


def write_adapter(path, seed):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", _RANK)
    random, shapes = np.random.default_rng(seed), {"a": (_RANK, _WIDTH), "b": (_WIDTH, _RANK)}
    tensors = {
        f"blk.{number}.attn_v.weight.lora_{side}": random.normal(0, 1, shape)
        for number in range(_LAYERS)
        for side, shape in shapes.items()
    }
    return _finish(writer, tensors, path)


def _finish(writer, tensors, path):
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class LlamaServer:
    """As a context manager it starts without waiting; a router waits for it."""

    def __init__(self, folder, *options):
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._folder, self._options = folder, options

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self, *other_options):
        usual = ["--host", "127.0.0.1", "--port", self._port, "--offline", "--threads", 1]
        # It would list the models in the user's caches as its own.
        env = os.environ | dict.fromkeys(("LLAMA_CACHE", "HF_HUB_CACHE"), str(self._folder / "cache"))
        with (self._folder / f"{self._port}.log").open("w") as log:
            command = map(str, [llama_server(), *usual, *(other_options or self._options)])
            self.process = subprocess.Popen(list(command), env=env, stdout=log, stderr=log)

    def stop(self):
        server = psutil.Process(self.process.pid)
        for process in (server, *server.children()):  # with several models, it has a process for each
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
