"""A surface is {owner: {member: traits}}: a command and its flags, a route and its fields, a call and its arguments.

The .txt files hold the released one. In each block, every unindented owner has all of the indented members, and
`(a|b)` in an owner stands for each in turn. Add to them at a release, and never take anything out.
"""

import re
from itertools import product
from pathlib import Path

KINDS = {"string", "integer", "number", "boolean", "null", "array", "object"}


def released(name):
    surface = {}
    for block in (Path(__file__).parent / f"{name}.txt").read_text().split("\n\n"):
        lines = [line for line in block.splitlines() if not line.startswith("#")]
        members = [line.split() for line in lines if line.startswith(" ")]
        for owner in [line for line in lines if not line.startswith(" ")]:
            surface.setdefault(owner, {}).update({member: set(traits) for member, *traits in members})
    assert surface, f"{name}.txt is empty"
    return surface


def breaks(then, now):
    """Each difference that could stop a program written against `then`."""
    then, now = _spelt_out(then), _spelt_out(now)
    found = [f"{owner} is gone" for owner in then.keys() - now.keys()]
    for owner in then.keys() & now.keys():
        old, new = then[owner], now[owner]
        found += [f"{owner}: {member} is gone" for member in old.keys() - new.keys()]
        for member, traits in new.items():
            if "required" in traits and "required" not in old.get(member, ()):
                found.append(f"{owner}: {member} has become required")
            if lost := [trait for trait in old.get(member, ()) if not _kept(trait, traits)]:
                found.append(f"{owner}: {member} had {' '.join(sorted(lost))}, and now has {' '.join(sorted(traits))}")
    return sorted(found)


def _kept(trait, traits):
    """Taking more values than before is an addition. `=x` is a choice, and `any` takes every value."""
    if trait in traits or trait == "required":
        return True
    if trait.startswith(("[]", "{}")):  # what an array or an object holds
        return "any" in traits or _kept(trait[2:], {each[2:] for each in traits if each.startswith(trait[:2])})
    if trait.startswith("="):
        return bool(traits & {"string", "any"})
    return (trait in KINDS and "any" in traits) or (trait == "integer" and "number" in traits)


def _spelt_out(surface):
    def spellings(owner):
        parts = re.split(r"(?<=\()([\w|]+)(?=\))", owner)
        return map("".join, product(*(part.split("|") for part in parts)))

    return {spelling: members for owner, members in surface.items() for spelling in spellings(owner)}
