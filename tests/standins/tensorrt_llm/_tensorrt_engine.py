from ._settings import OLD
from .llmapi.llm import BaseLLM

if not OLD:
    raise ModuleNotFoundError(f"No module named {__name__!r}", name=__name__)


class LLM(BaseLLM):
    _built = True
