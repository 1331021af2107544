"""A `--config` file: YAML whose keys are the names of flags.

A value stays the text that was typed, as it would on a command line, and its setting decides what it means. YAML's own
guesses would turn the key `0123456` into 42798, and the name `3.10` into 3.1.
"""

import json
from pathlib import Path
from typing import Any

import yaml

from paged_inference_engine.api import SetupError

from .spelling import set_key, split_name

_NULL = "tag:yaml.org,2002:null"


def read_config(path: str) -> dict[str, Any]:
    """Returns each flag's value: a text, a list, a JSON object, or None if the file gives it no value."""
    try:
        loader = yaml.SafeLoader(Path(path).read_bytes())  # It finds the encoding by the byte-order mark.
        root = loader.get_single_node()
        if root is None or root.tag == _NULL:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise SetupError(f"--config {path} must have lines such as `max-model-len: 4096`")
        return _flags(loader, root)
    except OSError as error:
        raise SetupError(f"cannot read --config {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        # The library's own message would quote the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        where = f": see line {mark.line + 1}" if mark else ""
        raise SetupError(f"--config {path} is not YAML{where}") from None


def _flags(loader: yaml.SafeLoader, root: yaml.MappingNode) -> dict[str, Any]:
    loader.flatten_mapping(root)  # This applies the merge key, `<<`.
    flags: dict[str, Any] = {}
    for name, node in root.value:
        flag, keys = split_name(f"--{name.value}")
        if keys:
            value = _as_typed(node)
            text = value if isinstance(value, str) else json.dumps(loader.construct_object(node, deep=True))
            if not isinstance(flags.get(flag), dict):
                flags[flag] = {}
            set_key(flags[flag], keys, text)
        elif isinstance(node, yaml.MappingNode):
            # A JSON object needs its numbers and booleans, but JSON has no dates.
            flags[flag] = json.loads(json.dumps(loader.construct_object(node, deep=True), default=str))
        else:
            flags[flag] = _as_typed(node)
    return flags


def _as_typed(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_as_typed(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {key.value: _as_typed(value) for key, value in node.value}
    return None if node.tag == _NULL else node.value
