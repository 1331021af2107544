"""Reads YAML so that each value stays the text that was typed, and its setting decides what it means.

YAML's own guesses would turn the key `0123456` into 42798, and the name `3.10` into 3.1.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from paged_inference_engine.api import SetupError

NULL = "tag:yaml.org,2002:null"


@contextmanager
def yaml_loader(data: bytes, name: str) -> Iterator[yaml.SafeLoader]:
    """Yields a loader for a file's bytes. If they are not YAML, it raises a `SetupError` that opens with `name`."""
    try:
        yield yaml.SafeLoader(data)  # It finds the encoding by the byte-order mark.
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        # The library's own message would quote the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        where = f": see line {mark.line + 1}" if mark else ""
        raise SetupError(f"{name} is not YAML{where}") from None


def as_typed(node: yaml.Node) -> Any:
    """Returns a node as lists, dictionaries and texts, with None for a value that is missing or null."""
    if isinstance(node, yaml.SequenceNode):
        return [as_typed(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {key.value: as_typed(value) for key, value in node.value}
    return None if node.tag == NULL else node.value
