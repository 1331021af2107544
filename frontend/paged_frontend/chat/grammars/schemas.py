"""What llguidance would be slow with, refuse, or get wrong without a word, in a JSON Schema."""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from paged_inference_engine.api import RequestError

from ..schema import Schema
from .lark import MAX_RULE, json_rule, problem

MAX_PATTERNS = 10_000  # characters of regex in one schema. Compiling is quadratic: 40,000 took 6 s and 800 MB
MAX_REF_NESTING = 500  # objects that hold a $ref at any depth. llguidance recurses, and 2,000 overflowed its stack
MAX_WIDTH, MAX_PROPERTIES = 1000, 5000  # compiling one object is quadratic: 2,000 properties took 0.6 s
MAX_ALTERNATIVES = 7900  # arrays or objects in one list. A worker follows 8,000 at once, and then ends the reply
MAX_SEARCHED = 2**22  # characters to compile in looking for the properties that break a schema

_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}  # their keys are not keywords


def check_cost(schema: dict[str, Any], param: str) -> None:
    patterns = nesting = 0
    widths = []

    def has_ref(node: Any) -> bool:
        nonlocal patterns, nesting
        if isinstance(node, list):
            holders = [each for each in node if has_ref(each)]  # all are visited, for the counts
            return bool(holders)
        if not isinstance(node, dict):
            return False
        patterns += sum(len(str(node.get(keyword, ""))) for keyword in ("pattern", "patternProperties"))
        listed = (node.get(keyword) for keyword in ("properties", "required"))
        widths.append(max((len(names) for names in listed if isinstance(names, dict | list)), default=0))
        if _branching(node) > MAX_ALTERNATIVES:
            raise RequestError(f"{param} lists more than {MAX_ALTERNATIVES} arrays or objects to choose from", param)
        found = has_ref(list(node.values())) or "$ref" in node
        nesting += found
        return found

    has_ref(schema)
    if patterns > MAX_PATTERNS:
        raise RequestError(f"{param} has more than {MAX_PATTERNS} characters of regular expressions", param)
    if max(widths) > MAX_WIDTH or sum(widths) > MAX_PROPERTIES:
        raise RequestError(
            f"{param} has more than {MAX_WIDTH} properties in an object or {MAX_PROPERTIES} in all", param
        )
    if nesting > MAX_REF_NESTING:
        raise RequestError(f"{param} has more than {MAX_REF_NESTING} objects that hold or enclose a $ref", param)


def _branching(node: dict[str, Any]) -> int:
    """How many of a node's alternatives start with a bracket, which does not tell them apart."""
    union = node["anyOf"] if isinstance(node.get("anyOf"), list) else []
    options = [option for option in union if isinstance(option, dict)]
    values = [value for each in (node, *options) for value in Schema.of(each).listed or ()]
    typed = sum(option.get("type") in ("array", "object") for option in options)
    return max(typed, sum(isinstance(value, list | dict) for value in values))


def within_doubles(schema: dict[str, Any], param: str) -> dict[str, Any]:
    """llguidance rounds numbers to doubles. A bound is rounded inward first; a value that would change is refused."""

    def rounded(key: str, value: Any) -> Any:
        if key == "minimum" and value == -(2**63):  # llguidance cannot negate it
            value = 1 - 2**63
        if key in ("const", "enum"):
            _check_exact(value, param)
        elif key in _INWARD and _is_inexact(value):
            outside = (int(float(value)) - value) * _INWARD[key] < 0
            return int(math.nextafter(value, _INWARD[key] * math.inf) if outside else float(value))
        return value

    return _rewritten(schema, lambda node: {key: rounded(key, value) for key, value in node.items()})


def _is_inexact(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < 1e308 and float(value) != value  # llguidance refuses larger ones


def _check_exact(value: Any, param: str) -> None:
    if _is_inexact(value):
        raise RequestError(f"{param} lists {value}, which is too large to enforce exactly: make it a string", param)
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_exact(each, param)


def enforceable_part(schema: dict[str, Any]) -> dict[str, Any]:
    """For a tool that is not strict: as much of its schema as llguidance can compile."""

    def attempts() -> Iterator[dict[str, Any]]:
        yield schema
        yield (pruned := _rewritten(schema, partial(_without_broken_keywords, Schema.of(schema))))
        if isinstance(properties := pruned.get("properties"), dict):
            if len(properties) * len(json.dumps(pruned)) <= MAX_SEARCHED:
                whole = Schema.of(pruned)
                broken = [name for name, node in properties.items() if not _compiles(standing_alone(whole.child(node)))]
                yield pruned | {"properties": properties | {name: {} for name in broken}}
            yield {"type": "object", "properties": {name: {} for name in properties}}

    return within_doubles(next(filter(_compiles, attempts()), {"type": "object"}), "tools")


def standing_alone(schema: Schema) -> dict[str, Any]:
    """One node as a schema of its own, which takes along whatever its references point to."""
    if '"$ref"' not in json.dumps(schema.node):
        return schema.node

    def moved(node: dict[str, Any]) -> dict[str, Any]:
        ref = node.get("$ref")
        return node | {"$ref": f"#/$defs/root{ref[1:]}"} if isinstance(ref, str) and ref.startswith("#") else node

    root = {key: value for key, value in schema.root.items() if key not in ("$id", "$schema")}
    return {"allOf": [_rewritten(schema.node, moved)], "$defs": {"root": _rewritten(root, moved)}}


def _compiles(schema: dict[str, Any]) -> bool:
    try:
        rule = json_rule(within_doubles(schema, "tools"), lenient=True)
    except RequestError:
        return False
    return len(rule) <= MAX_RULE and not problem(rule)


def _without_broken_keywords(whole: Schema, node: dict[str, Any]) -> dict[str, Any]:
    kept = dict(node)
    if "$ref" in node and not whole.child(node).target():
        del kept["$ref"]
    if "pattern" in node and not _compiles({"type": "string", "pattern": node["pattern"]}):
        del kept["pattern"]
    return kept


def _rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """With `change` applied to every node, but not to the values that a node lists."""
    if isinstance(schema, list):
        return [_rewritten(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in change(schema).items():
        if key in _BY_NAME and isinstance(value, dict):
            result[key] = {name: _rewritten(each, change) for name, each in value.items()}
        else:
            result[key] = value if key in ("const", "enum") else _rewritten(value, change)
    return result
