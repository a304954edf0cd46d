"""A strict stand-in for TensorRT-LLM: its signatures and its traps, over a model that is only a hash.

tests/support/trtllm.py sets the variables that choose its version and its faults.
"""

import sys

from . import _xgrammar
from ._settings import SINGLE_PROCESS
from ._settings import VERSION as __version__
from .llmapi import LLM, SamplingParams

if not SINGLE_PROCESS:  # the real library always starts MPI on import
    from mpi4py import MPI  # noqa: F401

sys.modules["xgrammar"] = _xgrammar  # the real library brings it along

__all__ = ["LLM", "SamplingParams", "__version__"]
