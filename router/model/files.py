"""Turns a folder or a hub name from the config into a folder on this host."""

import re
from pathlib import Path

from huggingface_hub import constants, snapshot_download

from router.core.errors import SetupError

SETTINGS_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
_IN_SUBFOLDERS = ["*/*.json", "*/*.model", "*/*.safetensors", "*/*.bin", "*/*.py"]  # other formats of the same model
_MAX_ETAG_TIMEOUT_S = 86_400


def fetch(source: str, setting: str, *, weights: bool, code: bool = False) -> Path:
    """`setting` names the config key in errors. `code` also brings the repository's Python files."""
    if Path(source).is_dir():
        return Path(source).resolve()
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise SetupError(f"{setting}: the folder {source} does not exist")
    patterns = SETTINGS_FILES + ["*.py"] * code
    folder = _download(source, setting, patterns + ["*.safetensors"] * weights)
    if weights and not any(folder.glob("*.safetensors")):
        folder = _download(source, setting, [*patterns, "pytorch_model*.bin"])
    return folder


def _download(name: str, setting: str, patterns: list[str]) -> Path:
    # Hosts behind a caching mirror set HF_HUB_ETAG_TIMEOUT to years, and the hub's HTTP client overflows above 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_ETAG_TIMEOUT_S)
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=_IN_SUBFOLDERS))
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"{setting}: {name!r} is not a folder, and the Hugging Face hub did not give it ({cause}). "
            "Check the name; a gated model needs HF_TOKEN"
        ) from error
