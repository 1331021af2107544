"""Finds and mends what llguidance would be slow with, refuse, or get wrong without a word, in a JSON Schema."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from paged_inference_engine.api import RequestError

from ..schema import Schema
from .lark import MAX_RULE, Rules, json_rule

# These limits are for one schema, and give a precise error at once. The request's budget covers all schemas together.
MAX_PATTERNS = 10_000  # This counts characters of regex. Compiling is quadratic: 40,000 took 6 s and 800 MB.
MAX_REF_NESTING = 500  # This counts objects that hold a $ref at any depth. 2,000 overflowed llguidance's stack.
MAX_WIDTH = 1000  # Compiling one object is quadratic: 2,000 properties took 0.6 s.
MAX_PROPERTIES = 5000
MAX_ALTERNATIVES = 7900  # A worker follows 8,000 arrays or objects of one list at once, and then ends the reply.

_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}  # Their keys are not keywords.
_ANNOTATIONS = {"title": str, "description": str, "$comment": str, "examples": list}


def check_size(schema: dict[str, Any], param: str) -> None:
    patterns = 0
    nesting = 0
    widths = []

    def has_ref(node: Any) -> bool:
        nonlocal patterns, nesting
        if isinstance(node, list):
            holders = [each for each in node if has_ref(each)]  # All are visited, for the counts.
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
    """Counts the alternatives of a node that start with a bracket, which does not tell them apart."""
    union = node["anyOf"] if isinstance(node.get("anyOf"), list) else []
    options = [option for option in union if isinstance(option, dict)]
    values = [value for each in (node, *options) for value in Schema.of(each).listed or ()]
    typed = sum(option.get("type") in ("array", "object") for option in options)
    return max(typed, sum(isinstance(value, list | dict) for value in values))


def within_doubles(schema: dict[str, Any], param: str) -> dict[str, Any]:
    """Rounds bounds inward and refuses values that would change, since llguidance rounds numbers to doubles."""

    def rounded(key: str, value: Any) -> Any:
        if key == "minimum" and value == -(2**63):  # llguidance cannot negate it.
            value = 1 - 2**63
        if key in ("const", "enum"):
            _check_exact(value, param)
        elif key in _INWARD and _is_inexact(value):
            outside = (int(float(value)) - value) * _INWARD[key] < 0
            return int(math.nextafter(value, _INWARD[key] * math.inf) if outside else float(value))
        return value

    return _rewritten(schema, lambda node: {key: rounded(key, value) for key, value in node.items()})


def _is_inexact(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < 1e308 and float(value) != value  # llguidance refuses larger ones.


def _check_exact(value: Any, param: str) -> None:
    if _is_inexact(value):
        raise RequestError(f"{param} lists {value}, which is too large to enforce exactly: make it a string", param)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            _check_exact(each, param)


def without_annotations(schema: dict[str, Any]) -> dict[str, Any]:
    """Drops the words that are meant for the model. They are most of an agent's schemas, and keep equal ones apart."""

    def is_annotation(key: str, value: Any) -> bool:
        return key in _ANNOTATIONS and isinstance(value, _ANNOTATIONS[key])

    return _rewritten(schema, lambda node: {key: value for key, value in node.items() if not is_annotation(key, value)})


def enforceable_part(schema: dict[str, Any], rules: Rules) -> dict[str, Any]:
    """Returns as much of a schema as llguidance can compile. It is for a tool that is not strict."""
    compiles = partial(_compiles, rules)

    def attempts() -> Iterator[dict[str, Any]]:
        pruned = _rewritten(schema, partial(_without_broken_keywords, rules, Schema.of(schema)))
        yield pruned
        properties = pruned.get("properties")
        if isinstance(properties, dict):
            whole = Schema.of(pruned)
            broken = [name for name, node in properties.items() if not compiles(standing_alone(whole.child(node)))]
            yield pruned | {"properties": properties | {name: {} for name in broken}}
            yield {"type": "object", "properties": {name: {} for name in properties}}

    return within_doubles(next(filter(compiles, attempts()), {"type": "object"}), "tools")


def standing_alone(schema: Schema) -> dict[str, Any]:
    """Returns one node as a schema of its own, which takes along only what its references lead to."""
    names: dict[str, str] = {}
    targets: list[Schema] = []

    def redirected(node: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in node.items() if key not in ("$id", "$schema", "$defs", "definitions")}
        if target := schema.child(node).target():
            if node["$ref"] not in names:
                names[node["$ref"]] = f"#/$defs/{len(targets)}"
                targets.append(target)
            kept["$ref"] = names[node["$ref"]]
        return kept

    alone: dict[str, Any] = _rewritten(schema.node, redirected)
    definitions = {}
    for index, target in enumerate(targets):  # The list grows as further references are found.
        definitions[str(index)] = _rewritten(target.node, redirected)
    return alone | {"$defs": definitions} if definitions else alone


def _compiles(rules: Rules, schema: dict[str, Any]) -> bool:
    rules.budget.check()
    try:
        rule = json_rule(within_doubles(schema, "tools"), lenient=True)
    except RequestError:
        return False
    return len(rule) <= MAX_RULE and not rules.problem(rule)


def _without_broken_keywords(rules: Rules, whole: Schema, node: dict[str, Any]) -> dict[str, Any]:
    kept = dict(node)
    if "$ref" in node and not whole.child(node).target():
        del kept["$ref"]
    if "pattern" in node and not _compiles(rules, {"type": "string", "pattern": node["pattern"]}):
        del kept["pattern"]
    return kept


def _rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Returns a copy with `change` applied to every node, but not to the values that a node lists."""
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
