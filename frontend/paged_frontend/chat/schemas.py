"""What llguidance would be slow with, or get wrong without a word, in a JSON Schema."""

import math
from typing import Any

from paged_inference_engine.api import RequestError

MAX_PATTERNS = 10_000  # characters of regex in one schema. Compiling is quadratic: 40,000 took 6 s and 800 MB
MAX_REF_NESTING = 500  # objects that hold a $ref at any depth. llguidance recurses, and 2,000 overflowed its stack
MAX_WIDTH, MAX_PROPERTIES = 1000, 5000  # compiling one object is quadratic: 2,000 properties took 0.6 s

_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}  # their keys are not keywords


def check_cost(schema: dict[str, Any], param: str) -> None:
    patterns = nesting = 0
    widths = []

    def has_ref(node: Any) -> bool:
        nonlocal patterns, nesting
        if isinstance(node, list):
            return sum(map(has_ref, node)) > 0
        if not isinstance(node, dict):
            return False
        patterns += sum(len(str(node.get(keyword, ""))) for keyword in ("pattern", "patternProperties"))
        listed = (node.get(keyword) for keyword in ("properties", "required"))
        widths.append(max((len(names) for names in listed if isinstance(names, dict | list)), default=0))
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


def within_doubles(schema: Any, param: str) -> Any:
    """llguidance rounds numbers to doubles. A bound is rounded inward first; a value that would change is refused."""
    if isinstance(schema, list):
        return [within_doubles(each, param) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in schema.items():
        if key == "minimum" and value == -(2**63):  # llguidance cannot negate it
            value = 1 - 2**63
        if key in ("const", "enum"):
            _check_exact(value, param)
        elif key in _INWARD and _is_inexact(value):
            outside = (int(float(value)) - value) * _INWARD[key] < 0
            value = int(math.nextafter(value, _INWARD[key] * math.inf) if outside else float(value))
        elif key in _BY_NAME and isinstance(value, dict):
            value = {name: within_doubles(each, param) for name, each in value.items()}
        else:
            value = within_doubles(value, param)
        result[key] = value
    return result


def _is_inexact(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < 1e308 and float(value) != value  # llguidance refuses larger ones


def _check_exact(value: Any, param: str) -> None:
    if _is_inexact(value):
        raise RequestError(f"{param} lists {value}, which is too large to enforce exactly: make it a string", param)
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_exact(each, param)
