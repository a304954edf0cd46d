"""TensorRT-LLM through its LLM API. docs/tensorrt-llm.md lists the library's traps, and what is done about each."""

from concurrent.futures import ThreadPoolExecutor

from router.core.errors import SetupError
from router.model.tokenizer import Tokenizer
from router.plan import EngineSpec
from router.worker.engines.trtllm import library
from router.worker.engines.trtllm.engine import TrtllmEngine
from router.worker.engines.trtllm.setup import Setup


def load(spec: EngineSpec, tokenizer: Tokenizer) -> TrtllmEngine:
    setup = Setup(spec, library.installed_version())
    # The library's blocking calls behave differently on a thread whose event loop is running.
    with ThreadPoolExecutor(1) as thread:
        try:
            llm = thread.submit(library.construct, setup).result()
        except SetupError as error:
            if retry := setup.blame(error):
                raise retry from error
            raise
        kv_cache_tokens = thread.submit(library.measure_kv_cache, llm, setup).result()
    return TrtllmEngine(llm, setup, setup.limits(kv_cache_tokens))
