"""Digests all that decides a model's answers, apart from the bytes of its weights.

The digest is derived from the `ModelSpec`, so a new family or field enters it unasked. It leaves out what changes only
rounding or speed: the device, the precision, the number of ranks, and the sizes of steps and of the pool.
"""

import dataclasses
import hashlib
import json
from pathlib import Path

from ..files.end_tokens import read_end_tokens
from ..files.suppressed_tokens import read_suppressed_tokens
from ..spec.model import ModelSpec
from ..spec.rope import RopeSpec
from .settled import Settled

# These fields of a `ModelSpec` say how a checkpoint is stored, or what it allows, and not what it computes.
NOT_COMPUTED = ("dtype", "max_positions", "outgrows_float16", "prefixes", "ignored", "quantization")
# The tower is left out too. It changes no answer to text, so a model keeps its digest when it gains or loses images.
NOT_DIGESTED = (*NOT_COMPUTED, "tower")


def digest_computation(folder: Path, spec: ModelSpec, config: Settled) -> str:
    model = _fields_of(spec, config.max_model_len)
    stored = spec.quantization
    described = {
        "model": {name: value for name, value in model.items() if name not in NOT_DIGESTED},
        "stored formats": [stored.zeros, *sorted(stored.schemes)] if stored else None,
        "quantization": config.quantization,
        "kv_cache_dtype": config.kv_cache_dtype,
        "end tokens": sorted(read_end_tokens(folder, spec.vocab_size)),
        "suppressed tokens": read_suppressed_tokens(folder, spec.vocab_size),
    }
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]


def differences(served: ModelSpec, other: ModelSpec, config: Settled) -> list[str]:
    """Names the fields that keep another checkpoint's weights from taking the place of the served ones."""
    ours = _fields_of(served, config.max_model_len)
    theirs = _fields_of(other, config.max_model_len)
    compared = {*ours, *theirs} - {*NOT_DIGESTED} | {"quantization"}
    if config.tower_of(served):
        compared.add("tower")
    return [name for name in sorted(compared) if ours.get(name) != theirs.get(name)]


def _fields_of(record: object, context: int) -> dict[str, object]:
    """Leaves out each field that has its default, so that a release which adds one keeps every model's digest."""
    assert dataclasses.is_dataclass(record)
    return {
        field.name: _as_json(getattr(record, field.name), context)
        for field in dataclasses.fields(record)
        if field.compare and getattr(record, field.name) != field.default
    }


def _as_json(value: object, context: int) -> object:
    if isinstance(value, RopeSpec):
        return _fields_of(_as_served(value, context), context)
    if dataclasses.is_dataclass(value):
        return _fields_of(value, context)
    if isinstance(value, tuple | list):
        return [_as_json(each, context) for each in value]
    if isinstance(value, float):
        return f"{value:.7g}"  # The last digits of a power differ between machines.
    return None if isinstance(value, Path) else value


def _as_served(rope: RopeSpec, context: int) -> RopeSpec:
    """Keeps only the frequencies that LongRoPE takes for this context, and the original context only if it is used."""
    is_long = context > rope.original_positions
    return dataclasses.replace(
        rope,
        frequencies=rope.long_frequencies if rope.long_frequencies and is_long else rope.frequencies,
        long_frequencies=None,
        original_positions=rope.original_positions if rope.query_growth else 0,
    )
