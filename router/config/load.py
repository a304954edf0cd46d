"""Reads a config file, and says where in it a mistake is."""

import os
import re
from pathlib import Path
from typing import Any, get_args

import msgspec
import yaml

from router.config.rules import Mistake, Place, check_rules
from router.config.schema import Config, Model
from router.core.errors import SetupError, quote, suggest

_TEXT = "tag:yaml.org,2002:str"
_KINDS = {"int": "a whole number", "float": "a number", "str": "text", "bool": "true or false"}
_KINDS |= {"array": "a list", "object": "a mapping of keys to values", "null": "nothing"}


def load_config(path: Path) -> Config:
    try:
        tree = yaml.compose(path.read_bytes(), yaml.SafeLoader)
        _keep_as_typed(tree, ())
        data = tree and yaml.SafeLoader("").construct_document(tree)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        began = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        fix = "Indent with spaces, close every bracket and quote, and quote text that holds ': ' or begins with '{'"
        raise SetupError(f"{path}:{line}: this is not valid YAML: {error.problem}{began}. {fix}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SetupError(f"{path}: this is not valid YAML in UTF-8: {str(error).splitlines()[0]}") from error
    if tree is None:
        raise SetupError(f"{path} is empty; it needs `models`, as in configs/minimal.yaml")
    lines: dict[Place, int] = {(): 1}
    try:
        _index_lines(tree, (), lines)
        return _with_paths_from(path.absolute().parent, parse_config(data))
    except Mistake as mistake:
        place = mistake.place
        line = next(lines[place[:size]] for size in range(len(place), -1, -1) if place[:size] in lines)
        raise SetupError(f"{path}:{line}: {mistake}") from mistake


def parse_config(data: Any) -> Config:
    """Raises Mistake, a SetupError that knows its place."""
    if isinstance(data, dict) and isinstance(models := data.get("models"), dict):
        # One at a time, because msgspec leaves a mapping's keys out of its messages.
        models = {str(name): _convert(model, Model, ("models", str(name))) for name, model in models.items()}
        data = {key: value for key, value in data.items() if value is not None} | {"models": models}
    config: Config = _convert(data, Config, ())
    check_rules(config)
    return config


def _keep_as_typed(node: yaml.Node | None, place: Place) -> None:
    """A variable is text, where YAML would make 8 of `010` and True of `on`; and so is a key."""
    if isinstance(node, yaml.MappingNode) and len(place) < 4 and place[2:] != ("engine_args",):
        for index, (key, value) in enumerate(node.value):
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                key.tag = _TEXT
                if place[2:] == ("env",) and isinstance(value, yaml.ScalarNode):
                    node.value[index] = key, yaml.ScalarNode(_TEXT, value.value)
                _keep_as_typed(value, (*place, key.value))


def _convert(data: Any, kind: type, place: Place) -> Any:
    try:
        return msgspec.convert(data, kind, strict=False)  # YAML 1.1 reads 5e-5 as text
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `")
        steps = [key or int(index) for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", path.partition("[...]")[0])]
        for step in steps:
            data, kind = data[step], _inner_type(kind, step)
        place = (*place, *steps)
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem):
            known = [field.name for field in msgspec.structs.fields(_section(kind))]
            raise Mistake((*place, unknown[1]), f"unknown key; {suggest(unknown[1], known)}") from error
        if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
            raise Mistake(place, f"`{missing[1]}` is missing") from error
        if problem.startswith("Invalid enum value"):
            choices = [c for option in get_args(kind) for c in get_args(option) or [option] if isinstance(c, str)]
            raise Mistake(place, f"{quote(data)} is not known; {suggest(str(data), choices)}") from error
        wanted = re.sub(r"`(\w+)[\w |]*`", lambda kinds: _KINDS.get(kinds[1], kinds[1]), problem.split(", got")[0])
        shown = "" if "keys" in place or "api_key" in place else f", not {quote(data)}"
        raise Mistake(place, f"{wanted[0].lower()}{wanted[1:]}{shown}") from error


def _inner_type(kind: Any, step: str | int) -> Any:
    if isinstance(step, int):
        return kind
    return next(field.type for field in msgspec.structs.fields(_section(kind)) if field.name == step)


def _section(kind: Any) -> Any:
    """The section in `Section | None` or `list[Section]`."""
    return get_args(kind)[0] if get_args(kind) else kind


def _index_lines(node: yaml.Node, place: Place, lines: dict[Place, int]) -> None:
    if len(place) > 20:
        raise Mistake(place[:3], "it is nested too deeply, or holds itself")
    if place[:1] == ("keys",) and place[2:] in ((), ("models",), ("adapters",)) and node.value == "":
        raise Mistake(place, "it is empty, which would restrict nothing; fill it in, or remove the line")
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            inner = (*place, str(key.value))
            earlier, lines[inner] = lines.get(inner), key.start_mark.line + 1
            if earlier:
                raise Mistake(inner, f"it is already given on line {earlier}; remove one of them")
            _index_lines(value, inner, lines)
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            lines[(*place, index)] = item.start_mark.line + 1
            _index_lines(item, (*place, index), lines)


def _with_paths_from(folder: Path, config: Config) -> Config:
    """A relative path starts at the config's folder, or else, if only there it exists, at the working folder."""

    def settle(section: object, *keys: str, may_be_a_name: bool = False) -> None:
        for key in keys:
            if value := getattr(section, key, None):
                path = os.path.expanduser(value)
                if os.path.exists(folder / path) or not (may_be_a_name or os.path.exists(path)):
                    setattr(section, key, str(folder / path))

    settle(config.tls, "cert", "key", "client_ca")
    settle(config.log, "requests")
    for model in config.models.values():
        settle(model, "model", "tokenizer", "python", "mpirun", may_be_a_name=True)
        settle(model.server_tls, "ca", "cert", "key")
        settle(model.adapters, "dir", "store")
    return config
