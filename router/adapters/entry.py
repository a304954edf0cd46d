"""What the catalogue knows of one name or task id."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from router.adapters.snapshots import Fill, Snapshots, Version
from router.adapters.store import Key
from router.core.adapter import Adapter, AdapterInfo, Source
from router.core.errors import Code, RequestError, quote
from router.core.messages import Weights


@dataclass(slots=True, eq=False)
class Entry:
    key: Key
    source: Source
    folder: Path  # what its snapshots are made from
    origin: str = ""
    version: Version | None = None  # its snapshot may since have been deleted for room
    error: str | None = None
    size: int = 0  # of what the store keeps for it
    used_s: float = 0

    async def load(self, snapshots: Snapshots, fill: Fill) -> Adapter:
        """Makes its snapshot, which comes back held."""
        try:
            version = await snapshots.take(label(self.key), fill)
        except RequestError as error:
            if error.code is Code.INVALID_ARGUMENT:
                self.become(snapshots, None, error.message)
            raise
        self.become(snapshots, version)
        return version.adapter

    def become(self, snapshots: Snapshots, version: Version | None, error: str | None = None) -> None:
        if version:
            snapshots.own(version.adapter.key)
        if self.version:
            snapshots.disown(self.version.adapter.key)
        self.version, self.error = version, error

    def info(self, refusal: Callable[[Weights], str | None]) -> AdapterInfo:
        version = self.version
        weights = version.adapter.weights if version else None
        return AdapterInfo(
            name=label(self.key),
            source=self.source,
            origin=self.origin,
            tenant=None if isinstance(self.key, str) else self.key[0],
            version=version.adapter.key if version else None,
            rank=version.rank if version else None,
            bytes=self.size or (version.size if version else None),
            error=self.error or (refusal(weights) if weights else None),
        )


def label(key: Key) -> str:
    return key if isinstance(key, str) else f"task-{key[1]}"


@contextmanager
def about(key: Key) -> Iterator[None]:
    """Names the adapter in errors."""
    try:
        yield
    except RequestError as error:
        raise RequestError(error.code, f"adapter {quote(label(key))} cannot be used: {error}") from error
