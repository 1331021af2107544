"""What a tool's JSON Schema says about its values. Notations that leave strings unquoted depend on it.

A schema comes from the client unchecked, so anything that is not understood here just says nothing.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})

_ASSERTIONS = {
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "type", "enum", "const"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}
_OF_TEXT = {"type", "enum", "const", "minLength", "maxLength"}


@dataclass(frozen=True, slots=True)
class Schema:
    """One node, and the whole schema that its references point into."""

    node: dict[str, Any]
    root: dict[str, Any]

    @classmethod
    def of(cls, root: dict[str, Any] | None) -> "Schema":
        return cls(root or {}, root or {})

    @property
    def assertions(self) -> set[str]:
        """Its keywords that rule values out."""
        return self.node.keys() & _ASSERTIONS

    @property
    def listed(self) -> list[Any] | None:
        """The only values that it allows, if it lists them."""
        values = [self.node["const"]] if "const" in self.node else self.node.get("enum")
        return values if isinstance(values, list) else None

    def child(self, node: Any) -> "Schema":
        return Schema(node if isinstance(node, dict) else {}, self.root)

    def target(self) -> "Schema | None":
        """What its `$ref` points to."""
        ref, node = self.node.get("$ref"), self.root
        if isinstance(ref, str) and (ref == "#" or ref.startswith("#/")):
            with suppress(LookupError, TypeError, ValueError):
                for step in unquote(ref).split("/")[1:]:
                    node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
                return self.child(node)
        return None

    def options(self) -> list["Schema"]:
        """Schemas of which a value must fit one: those that plain references and unions lead to, or else this one."""
        return [each for each in self._reach(exact=True) if not each._branches(exact=True)]

    def member(self, name: str) -> "Schema":
        for each in self._reach(exact=False):
            if isinstance(properties := each.node.get("properties"), dict) and name in properties:
                return self.child(properties[name])
        return self.child(self.node.get("additionalProperties"))

    def types(self) -> frozenset[str]:
        """An integer counts as a number."""
        if own := self._own_types():
            return own
        leaves = (each for each in self._reach(exact=False) if each._own_types() or not each._branches(exact=False))
        return frozenset().union(*(each._own_types() or TYPES for each in leaves)) or TYPES

    def is_text(self) -> bool:
        """A string, or maybe null, about which it says no more than a grammar can enforce without JSON's quotes."""
        return self.types() - {"null"} == {"string"} and all(each.assertions <= _OF_TEXT for each in self.options())

    def _own_types(self) -> frozenset[str]:
        named = self.node.get("type")
        listed = named if isinstance(named, list) else [named]
        names = {"number" if name == "integer" else str(name) for name in listed}
        return (TYPES & names) or frozenset(map(type_of, self.listed or ()))

    def _branches(self, exact: bool) -> list["Schema"]:
        """`exact`: only if fitting one of them is all that it asks."""
        if exact and self.assertions not in ({"$ref"}, {"anyOf"}):
            return []
        unions = (self.node.get(keyword) for keyword in ("anyOf", "oneOf", "allOf"))
        branches = [self.child(node) for union in unions if isinstance(union, list) for node in union]
        return [*branches, target] if (target := self.target()) else branches

    def _reach(self, exact: bool) -> Iterator["Schema"]:
        found, seen = [self], {id(self.node)}
        for each in found:
            yield each
            for branch in each._branches(exact):
                if id(branch.node) not in seen:
                    seen.add(id(branch.node))
                    found.append(branch)


def type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")
