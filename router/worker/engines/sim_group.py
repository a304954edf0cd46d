"""The ranks of a simulated group. They share no work, but like real ones they all must take part in every step."""

import asyncio
import socket
import sys
import time

from router.worker.ranks import launched_rank


class SimGroup:
    def __init__(self, size: int) -> None:
        self.rank = launched_rank(size) if size > 1 else 0
        self._meeting = f"{sys.argv[-1]}.ranks"  # beside the worker's socket
        self._followers: list[socket.socket] = []
        if size > 1 and self.rank == 0:
            with socket.create_server(self._meeting, family=socket.AF_UNIX) as server:
                self._followers = [server.accept()[0] for _ in range(size - 1)]
            for follower in self._followers:
                follower.setblocking(False)

    async def meet(self) -> None:
        for follower in self._followers:
            follower.send(b".")
            if not await asyncio.get_running_loop().sock_recv(follower, 1):
                raise ConnectionError("a rank of the group has ended")

    def follow(self) -> None:
        with socket.socket(socket.AF_UNIX) as leader:
            while leader.connect_ex(self._meeting):
                time.sleep(0.02)
            while leader.recv(1):
                leader.send(b".")
