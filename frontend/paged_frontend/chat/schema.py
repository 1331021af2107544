"""What a tool's JSON Schema says about its values. Notations that leave strings unquoted depend on it.

A schema comes from the client unchecked, so anything that is not understood here just says nothing.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any
from urllib.parse import unquote

TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
MAX_CONSULTED = 1000  # Replies are read on the event loop, so only this many nodes are asked about one value.

_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_ASSERTIONS = {
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "type", "enum", "const"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}
_TEXT_ASSERTIONS = {"type", "enum", "const", "minLength", "maxLength"}


@dataclass(frozen=True, slots=True)
class Schema:
    """One node, and the whole schema that its references point into."""

    node: dict[str, Any]
    root: dict[str, Any]
    is_enforced: bool = True  # Otherwise a grammar lets any value be written, and the schema only gives it its type.

    @classmethod
    def of(cls, root: dict[str, Any] | None) -> "Schema":
        return cls(root or {}, root or {})

    @property
    def assertions(self) -> set[str]:
        """These are the node's keywords that rule values out."""
        return self.node.keys() & _ASSERTIONS

    @property
    def listed(self) -> list[Any] | None:
        """These are the only values that the node allows, if it lists them."""
        values = [self.node["const"]] if "const" in self.node else self.node.get("enum")
        return values if isinstance(values, list) else None

    @property
    def length_bounds(self) -> tuple[int, float]:
        """These are the fewest and the most characters of a string. The node must have passed llguidance's check."""
        return int(self.node.get("minLength", 0)), self.node.get("maxLength", math.inf)

    def child(self, node: Any) -> "Schema":
        if node is False:  # No value fits this schema.
            return Schema({"enum": []}, self.root, self.is_enforced)
        return Schema(node if isinstance(node, dict) else {}, self.root, self.is_enforced)

    def target(self) -> "Schema | None":
        """Returns what the node's `$ref` points to."""
        ref = self.node.get("$ref")
        if not isinstance(ref, str) or not (ref == "#" or ref.startswith("#/")):
            return None
        node: Any = self.root
        with suppress(LookupError, TypeError, ValueError):
            for step in unquote(ref).split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                node = node[int(name)] if isinstance(node, list) else node[name]
            return self.child(node)
        return None

    def options(self) -> list["Schema"]:
        """Returns the schemas of which a value must fit one: where plain references and unions lead, or else this."""
        return [each for each in self._reach(exact=True) if not each._has_branches(exact=True)]

    def member(self, name: str) -> "Schema":
        for properties in self._properties():
            if name in properties:
                return self.child(properties[name])
        return self.child(self.node.get("additionalProperties"))

    def lists_member(self, name: str) -> bool:
        return any(name in properties for properties in self._properties())

    def types(self) -> frozenset[str]:
        """Returns the types that a value may have. An integer counts as a number."""
        if own := self._own_types():
            return own
        found: frozenset[str] = frozenset()
        for count, each in enumerate(self._reach(exact=False)):
            own = each._own_types()
            if count == MAX_CONSULTED or not (own or each._has_branches(exact=False)):
                return TYPES
            found |= own
        return found or TYPES

    def is_text(self) -> bool:
        """Says whether values are strings, or maybe null, that a grammar can enforce without JSON's quotes."""
        if self.types() - {"null"} != {"string"}:
            return False
        return all(option.assertions <= _TEXT_ASSERTIONS for option in self.options())

    def _properties(self) -> Iterator[dict[str, Any]]:
        for each in islice(self._reach(exact=False), MAX_CONSULTED):
            properties = each.node.get("properties")
            if isinstance(properties, dict):
                yield properties

    def _own_types(self) -> frozenset[str]:
        declared = self.node.get("type")
        names = declared if isinstance(declared, list) else [declared]
        known = TYPES.intersection("number" if name == "integer" else str(name) for name in names)
        return known or frozenset(_TYPE_NAMES.get(kind, "null") for kind in set(map(type, self.listed or ())))

    def _has_branches(self, exact: bool) -> bool:
        return next(self._branches(exact), None) is not None

    def _branches(self, exact: bool) -> Iterator["Schema"]:
        """Yields the members of unions and the target. If `exact`, fitting one of them must be all that is asked."""
        if exact and not self._is_only_a_choice():
            return
        for keyword in "anyOf", "oneOf", "allOf":
            union = self.node.get(keyword)
            if isinstance(union, list):
                yield from map(self.child, union)
        if target := self.target():
            yield target

    def _is_only_a_choice(self) -> bool:
        """llguidance takes a strict `oneOf` only if no value fits two members, and then it is the same as `anyOf`."""
        if self.assertions == {"allOf"}:
            return isinstance(self.node["allOf"], list) and len(self.node["allOf"]) == 1
        return self.assertions in ({"$ref"}, {"anyOf"}, {"oneOf"})

    def _reach(self, exact: bool) -> Iterator["Schema"]:
        """Yields this schema, and once each all that its branches lead to."""
        yield self
        found = [self]
        seen = {id(self.node)}
        for each in found:
            for branch in each._branches(exact):
                if id(branch.node) not in seen:
                    seen.add(id(branch.node))
                    found.append(branch)
                    yield branch


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")
