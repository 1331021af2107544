"""A `--config` file: YAML whose keys are the names of flags. A value is read as it would be on a command line."""

import json
from pathlib import Path
from typing import Any

import yaml

from paged_common.settings.yaml_text import NULL, as_typed, yaml_loader
from paged_inference_engine.api import SetupError

from .spelling import set_key, split_name


def read_config(path: str) -> dict[str, Any]:
    """Returns each flag's value: a text, a list, a JSON object, or None if the file gives it no value.

    The value of `--models` is a list, with such a dictionary of flags for each model.
    """
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read --config {path}: {error.strerror}") from None
    with yaml_loader(data, f"--config {path}") as loader:
        root = loader.get_single_node()
        if root is None or root.tag == NULL:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise SetupError(f"--config {path} must have lines such as `max-model-len: 4096`")
        if _has_twice(root, "models"):
            raise SetupError(f"--config {path} has `models` twice: put them all in one list")
        return _flags(loader, root)


def _flags(loader: yaml.SafeLoader, root: yaml.MappingNode) -> dict[str, Any]:
    loader.flatten_mapping(root)  # This applies the merge key, `<<`.
    flags: dict[str, Any] = {}
    for name, node in root.value:
        flag, keys = split_name(f"--{name.value}")
        if keys:
            value = as_typed(node)
            text = value if isinstance(value, str) else json.dumps(loader.construct_object(node, deep=True))
            if not isinstance(flags.get(flag), dict):
                flags[flag] = {}
            set_key(flags[flag], keys, text)
        elif flag == "--models" and isinstance(node, yaml.SequenceNode):
            flags[flag] = [_model_flags(loader, entry) for entry in node.value]
        elif isinstance(node, yaml.MappingNode):
            # A JSON object needs its numbers and booleans, but JSON has no dates.
            flags[flag] = json.loads(json.dumps(loader.construct_object(node, deep=True), default=str))
        else:
            flags[flag] = as_typed(node)
    return flags


def _model_flags(loader: yaml.SafeLoader, entry: yaml.Node) -> dict[str, Any]:
    if not isinstance(entry, yaml.MappingNode):
        return {"--model": as_typed(entry)}
    if _has_twice(entry, "model"):
        where = f"in --config, the entry at line {entry.start_mark.line + 1}"
        raise SetupError(f"{where} has `model` twice: start each model with a hyphen")
    return _flags(loader, entry)


def _has_twice(mapping: yaml.MappingNode, key: str) -> bool:
    """Looks for a repeated key, of which YAML would keep only the last. Call it before `<<` is applied."""
    return sum(name.value == key for name, _ in mapping.value) > 1
