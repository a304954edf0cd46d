"""The ranks of a tensor-parallel worker. mpirun starts them; they talk through torch.distributed, on loopback."""

import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from router.core.errors import SetupError
from router.plan import EngineSpec
from router.worker.engines.torch.attention import Piece
from router.worker.engines.torch.model import Model
from router.worker.ranks import launched_rank

_NEVER = timedelta(days=3650)  # a group may be idle for any time; the supervisor notices one that hangs


class Group:
    def __init__(self, spec: EngineSpec) -> None:
        self.rank, self.size = 0, spec.ranks
        if self.size == 1:
            return
        if spec.shape.kv_heads % self.size:
            raise SetupError(
                f"tensor_parallel is {self.size}, but it must divide the model's {spec.shape.kv_heads} key-value heads"
            )
        self.rank = launched_rank(self.size)
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, LOCAL_RANK=str(self.rank))
        if spec.gpu_memory_bytes is None:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # transformers shards a model onto any GPU that it sees
        # Beside the worker's socket, in a private folder. The launcher's pid tells this group from earlier ones.
        self._meeting = Path(f"{sys.argv[-1]}.ranks-{os.getppid()}").absolute()
        store = dist.FileStore(str(self._meeting), self.size)  # type: ignore[attr-defined]
        backend = "gloo" if spec.gpu_memory_bytes is None else "nccl"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)
        self._control: Any = dist.new_group(backend="gloo", timeout=_NEVER)  # gloo sleeps where NCCL would spin

    def wait_for_all(self) -> None:
        if self.size > 1:
            dist.barrier(self._control)
            self._meeting.unlink(missing_ok=True)

    def lead(self, pieces: list[Piece]) -> None:
        """Have the other ranks join in the forward pass that rank 0 is about to make."""
        if self.size > 1:
            dist.broadcast_object_list([pieces], src=0, group=self._control)

    def follow(self, model: Model) -> None:
        while True:
            message: list[Any] = [None]
            try:
                dist.broadcast_object_list(message, src=0, group=self._control)
            except RuntimeError:  # rank 0 is gone, and the cause is in its own last words
                return
            model.forward(message[0])
