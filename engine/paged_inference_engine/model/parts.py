"""Loads a part of any kind from its spec."""

from typing import Generic, assert_never

from ..machine.group import Group
from ..machine.settled import Settled
from ..ops.interface import Ops
from ..ops.records import Packed, Rotation
from ..spec.model import (
    AttentionSpec,
    DeltaSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerInputSpec,
    MambaSpec,
    MlpSpec,
    PartSpec,
)
from ..spec.rope import RopeSpec
from ..weights.reader import Reader
from .attention import load_attention, make_rotation
from .delta import load_delta
from .experts import load_experts
from .latent_attention import load_latent_attention
from .layer_inputs import load_layer_input
from .mamba import load_mamba
from .mlp import load_mlp
from .part import Ending, Part, Site


class PartLoader(Generic[Packed]):
    def __init__(self, *, ops: Ops[Packed], group: Group, config: Settled, balanced: bool) -> None:
        """With `balanced`, K's channels are evened out for an int8 cache."""
        self._ops = ops
        self._group = group
        self._config = config
        self._balanced = balanced
        self._rotations: dict[RopeSpec, Rotation] = {}

    def load(self, part: PartSpec, reader: Reader[Packed], *, drops_rows: bool) -> Part:
        reader.checkpoint.unmap()
        site = Site(ops=self._ops, group=self._group, drops_rows=drops_rows, ending=_ending(part, reader))
        match part:
            case AttentionSpec():
                rotation = self._rotation(part.rope) if part.rope else None
                return load_attention(part, reader, site, rotation=rotation, balanced=self._balanced)
            case LatentAttentionSpec():
                return load_latent_attention(part, reader, site, rotation=self._rotation(part.rope))
            case DeltaSpec():
                return load_delta(part, reader, site, cache=self._config.cache)
            case MambaSpec():
                return load_mamba(part, reader, site, cache=self._config.cache)
            case MlpSpec():
                return load_mlp(part, reader, site)
            case ExpertsSpec():
                return load_experts(part, reader, site)
            case LayerInputSpec():
                return load_layer_input(part, reader, site)
        assert_never(part)

    def _rotation(self, rope: RopeSpec) -> Rotation:
        """Layers that rotate alike share one table."""
        if rope not in self._rotations:
            self._rotations[rope] = make_rotation(rope, self._config.max_model_len, self._group.device)
        return self._rotations[rope]


def _ending(part: PartSpec, reader: Reader[Packed]) -> Ending | None:
    if isinstance(part, LatentAttentionSpec | DeltaSpec | MambaSpec | ExpertsSpec) or not part.ending:
        return None
    norm = reader.norm(part.ending.norm)
    scale = reader.exact(part.ending.scale, (1,)).item() if part.ending.scale else 1.0
    return Ending(norm, scale)
