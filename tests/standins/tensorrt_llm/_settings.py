import os


def _setting(name, default):
    return type(default)(os.environ.get(f"TRTLLM_STANDIN_{name}", default))


VERSION = _setting("VERSION", "1.2.1")
OLD = VERSION.startswith("1.2")
STEP_S = _setting("STEP_S", 0.002)
FREE_TOKENS = _setting("FREE_TOKENS", 400_000)  # the GPU's free memory, as KV cache
LIFETIME = _setting("LIFETIME", 1000)  # distinct adapters that 1.2 can leak before the GPU is full
POISON = _setting("POISON", -1)  # a prompt with this token fails the forward pass
RECORD = _setting("RECORD", "")  # a folder where each rank writes what it was given
LOCKSTEP = _setting("LOCKSTEP", 0)  # every step waits for every rank, as an all-reduce does
ROUNDING = _setting("ROUNDING", 0.0)  # how far a score can move when its request shares a batch
BAD_ALLREDUCE = _setting("BAD_ALLREDUCE", 0)  # without NCCL, a group garbles batched prompts of this many tokens
IGNORE_ADAPTERS = _setting("IGNORE_ADAPTERS", 0)
_VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
ON_DEAD_GPU = _setting("DEAD_GPU", "none") in _VISIBLE  # loading fails
ON_FAULTY_GPU = _setting("FAULTY_GPU", "none") in _VISIBLE  # every answer is garbled
