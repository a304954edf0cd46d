"""What a backend that relays another's stream knows of the client."""

from typing import Protocol


class Reader(Protocol):
    """While it is full, the server's stream is not read."""

    @property
    def full(self) -> bool: ...

    async def room(self) -> None: ...
