"""python -m router.worker SPEC_FILE SOCKET"""

import asyncio
import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from router.core.errors import SetupError
from router.model.tokenizer import end_ids, load_tokenizer
from router.plan import EngineSpec
from router.worker.engines.base import TryWithout
from router.worker.executor import Executor
from router.worker.ranks import launched_processes, launched_rank, send_output_to
from router.worker.self_test import ADAPTERS, self_test


async def serve(spec: EngineSpec, socket_path: str) -> None:
    asyncio.get_running_loop().set_exception_handler(_on_loop_error)
    try:
        if launched_processes(spec) > 1 and (log_socket := Path(socket_path).with_suffix(".log")).exists():
            send_output_to(str(log_socket), launched_rank(spec.ranks))
        if ADAPTERS in spec.switched_off:
            spec.slots = None  # their memory is better spent on the KV cache
        tokenizer = load_tokenizer(spec.tokenizer)
        if engine := importlib.import_module(f"router.worker.engines.{spec.engine}").load(spec, tokenizer):
            await self_test(engine, spec, Path(socket_path).parent)
            await Executor(engine, tokenizer, end_ids(spec.tokenizer, tokenizer, spec.folder)).serve(socket_path)
    except TryWithout as fault:
        Path(socket_path).with_suffix(".retry").write_bytes(msgspec.json.encode(fault.switched_off))
        _die(SetupError(fault))
    except Exception as error:
        _die(error)


def _on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if isinstance(context.get("protocol"), asyncio.Protocol) and "exception" in context:
        _die(context["exception"])  # the engine failed on a command, so its state is unknown
    loop.default_exception_handler(context)


def _die(error: BaseException) -> NoReturn:
    if isinstance(error, SetupError):
        print(f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
    sys.stderr.flush()
    os._exit(1)  # an engine's threads and exit handlers can wait for ever


if __name__ == "__main__":
    asyncio.run(serve(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=EngineSpec), sys.argv[2]))
