"""Users' adapter folders, which may change at any moment: listing them, seeing changes, and copying them safely."""

import os
import shutil
import stat
import time
from pathlib import Path
from typing import NamedTuple

from router.core.errors import Code, RequestError, invalid

SETTLE_S = 0.5  # files must have been still for this long before they are read
LONE_SETTLE_S = 5.0  # the same, when one of weights and config changed and the other may yet follow
MAX_CONFIG_BYTES = 2**20
NO_PICKLE = (
    "A .bin file is a pickle, which could run code when loaded; "
    "save the adapter again with `save_pretrained(folder, safe_serialization=True)`"
)


class Layout(NamedTuple):
    weights: str
    config: str


PEFT = Layout("adapter_model.safetensors", "adapter_config.json")
TRITON = Layout("model.lora_weights.npy", "model.lora_config.npy")


class FileStamp(NamedTuple):
    inode: int
    size: int
    changed_s: float  # ctime, which `cp -p` and its like cannot set back


Stamp = dict[str, FileStamp]


class Incomplete(RequestError):
    """A fault that a copy in progress would explain."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.INVALID_ARGUMENT, message)


def is_name(name: str) -> bool:
    return 0 < len(name) <= 255 and name.isprintable() and "/" not in name and not name.startswith(".")


def list_names(root: Path) -> set[str]:
    with os.scandir(root) as entries:
        # Unlike `is_dir`, `isdir` takes a loop of links for no folder.
        found = [e.name for e in entries if (os.path.isdir(e) if e.is_symlink() else e.is_dir())]
    return {name for name in found if is_name(name) and name != "lost+found"}


def stamp(folder: Path) -> Stamp:
    """Covers the temporary names that rsync and download tools give these files too, to see them at work."""
    try:
        with os.scandir(folder) as entries:
            files = {e.name: _stat(e) for e in entries if any(name in e.name for name in (*PEFT, *TRITON))}
    except OSError:
        return {}
    return {name: FileStamp(file.st_ino, file.st_size, file.st_ctime) for name, file in files.items()}


def _stat(entry: os.DirEntry[str]) -> os.stat_result:
    return entry.stat(follow_symlinks=not entry.is_symlink() or os.path.exists(entry))


def layout_of(files: Stamp) -> Layout:
    return TRITON if PEFT.weights not in files and not files.keys().isdisjoint(TRITON) else PEFT


def settle_s(old: Stamp, new: Stamp) -> float:
    """How long a folder that has gone from `old` to `new` must be still."""
    lone = any(old.get(name) == new.get(name) for name in layout_of(new))
    return LONE_SETTLE_S if lone else SETTLE_S


def unsettled_s(files: Stamp) -> float:
    """The wait that is left for a folder which we have not been watching, judged by its files' ages."""
    if any(name not in files for name in layout_of(files)):
        return 0
    times = [file.changed_s for file in files.values()]
    needed = LONE_SETTLE_S if max(times) - min(times) > LONE_SETTLE_S else SETTLE_S
    return min(needed, max(times) + needed - time.time())


def copy(folder: Path, target: Path, limit_bytes: int, root: Path | None = None, expected: Stamp | None = None) -> None:
    """Copies the weights and the config as of one moment. No link may lead out of `root`."""
    _resolve(folder, root)
    before = stamp(folder) if expected is None else expected
    layout = layout_of(before)
    if layout.weights not in before and os.path.lexists(folder / "adapter_model.bin"):
        raise invalid(f"it has only adapter_model.bin. {NO_PICKLE}")
    for name, limit in ((layout.config, MAX_CONFIG_BYTES), (layout.weights, limit_bytes)):
        path = _resolve(folder / name, root)
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise invalid(f"{name} is not a regular file")
            source = open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")  # noqa: SIM115
        except OSError as error:
            raise Incomplete(f"{name} cannot be read: {error.strerror}") from error
        with source, (target / name).open("xb") as output:
            if (size := os.fstat(source.fileno()).st_size) > limit:
                raise invalid(f"{name} has {size} bytes, and the limit is {limit}")
            shutil.copyfileobj(source, output, 2**20)
    if stamp(folder) != before:
        raise Incomplete("its files are still being written; try again when the copy is done")


def _resolve(path: Path, root: Path | None) -> Path:
    real = Path(os.path.realpath(path))
    if root and not real.is_relative_to(os.path.realpath(root)):
        raise invalid(f"{path.name} is a link that leads out of `adapters.dir`; copy it in, or use `adapters add`")
    return real
