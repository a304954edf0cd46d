"""TRTLLM_STANDIN_* variables. A trap follows the version or the model, unless set to 0 or 1."""

import math
import os
import re

_PREFIX = "TRTLLM_STANDIN_"
_GIVEN = {name.removeprefix(_PREFIX): value for name, value in os.environ.items() if name.startswith(_PREFIX)}


def _setting(name, default):
    return type(default)(_GIVEN.get(name, default))


def trap(name, upstream):
    return bool(_setting(name, int(upstream)))


def _release(version):
    return tuple(int(part or 10**6) for part in re.match(r"(\d+)\.(\d+)\.(\d+)(?:rc(\d+))?", version).groups())


def before(version):
    return _release(VERSION) < _release(version)


VERSION = _setting("VERSION", "1.2.1")
OLD = before("1.3.0rc0")

# Traps of a version. Those of a model are in _model.py.
HAS_SAMPLER_TYPE = trap("HAS_SAMPLER_TYPE", before("1.3.0rc26"))
GRAPHS_DROP_ADAPTERS = trap("GRAPHS_DROP_ADAPTERS", OLD)
NEEDS_EVERY_LAYER = trap("NEEDS_EVERY_LAYER", OLD)  # a layer looks itself up among the batch's adapters
LEAKS_ON_GPU = trap("LEAKS_ON_GPU", before("1.3.0rc13"))
ABORT_POISONS_CACHE = trap("ABORT_POISONS_CACHE", before("1.2.1") or (not OLD and before("1.3.0rc11")))
STORES_ONLY_PROMPTS = trap("STORES_ONLY_PROMPTS", not before("1.3.0rc27"))  # KV cache manager V2, unless chosen
SPECULATION_NEEDS_OBJECT = trap("SPECULATION_NEEDS_OBJECT", OLD)
REPORTS_USAGE = trap("REPORTS_USAGE", not OLD)
WATCHES_RANKS = trap("WATCHES_RANKS", not OLD)
SINGLE_PROCESS = os.environ.get("TLLM_WORKER_USE_SINGLE_PROCESS") == "1"  # upstream's own switch

# The host.
LOAD_S = _setting("LOAD_S", 0.0)
STEP_S = _setting("STEP_S", 0.002)
FIRST_USE_S = _setting("FIRST_USE_S", 0.0)  # reading a new adapter stops everything for this long
FREE_TOKENS = _setting("FREE_TOKENS", 400_000)  # the GPU's free memory, as KV cache
SPARE_GPU_BYTES = _setting("SPARE_GPU_BYTES", math.inf)  # what adapters can leak before the GPU is full
LIFETIME = _setting("LIFETIME", 1000)  # the same, as a count of adapters
SPARE_HOST_BYTES = _setting("SPARE_HOST_BYTES", math.inf)  # room for the padded copies that no version frees
RECORD = _setting("RECORD", "")  # a folder where each rank writes what it was given, and where usage is reported

# Faults that are not upstream's.
POISON = _setting("POISON", -1)  # a prompt with this token fails the forward pass
ROUNDING = _setting("ROUNDING", 0.0)  # how far a score can move when its request shares a batch
BAD_ALLREDUCE = _setting("BAD_ALLREDUCE", 0)  # without NCCL, a group garbles batched prompts of this many tokens
_VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
ON_DEAD_GPU = _setting("DEAD_GPU", "none") in _VISIBLE  # loading fails
ON_FAULTY_GPU = _setting("FAULTY_GPU", "none") in _VISIBLE  # every answer is garbled
