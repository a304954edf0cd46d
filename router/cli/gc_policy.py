"""Keeps the router's memory in check without pausing its streams."""

import asyncio
import ctypes
import gc
import sys
from collections.abc import Callable

_CHECK_S = 5.0
_FEW_REQUESTS = 64
_REQUEST_BLOCKS = 200  # about what an open one holds
_QUIET_GROWTH, _BUSY_GROWTH = 1.1, 2.0


def collection_due(blocks: int, blocks_before: int, requests: int) -> bool:
    """A full collection takes about 50 µs for each open request, so under load it waits for twice the usual memory."""
    if requests < _FEW_REQUESTS:
        return blocks > _QUIET_GROWTH * blocks_before
    return blocks > _BUSY_GROWTH * (blocks_before + _REQUEST_BLOCKS * requests)


async def keep_memory(open_requests: Callable[[], int]) -> None:
    """Python would collect in full every second or so under load, though requests leave little for it to find."""
    gc.freeze()  # or it would walk every imported module too
    gc.set_threshold(*gc.get_threshold()[:2], 1 << 30)
    blocks_before = sys.getallocatedblocks()
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while True:
        await asyncio.sleep(_CHECK_S)
        blocks_before = min(blocks_before, blocks := sys.getallocatedblocks())
        if collection_due(blocks, blocks_before, open_requests()):
            gc.collect()
            blocks_before = sys.getallocatedblocks()
        if trim:  # a large gRPC message arrives in many small buffers, whose memory glibc would keep for good
            await asyncio.to_thread(trim, 0)
