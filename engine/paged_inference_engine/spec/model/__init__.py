"""Describes a model as frozen data, with every weight's name. It needs only config.json, so checks precede a download.

A *part* is usually half a layer: a norm, some products, and their sum with the part's input. Every part's spec has:

- `width`, the number of inputs of its last product;
- `divided`, the counts that tensor parallelism divides among the ranks, by name;
- `working_values`, the number of values that it holds at once for each row;
- `weights_read(rows)`, the number of weights that a step with so many rows reads.
"""

from .ending import EndingSpec
from .feedforward import (
    BesideSpec,
    ExpertsSpec,
    LatentSpec,
    LayerInputSpec,
    LayerInputsSpec,
    MlpSpec,
    SigmoidRoutingSpec,
)
from .heads import DecisionHeadSpec, DenseSpec, PoolingSpec
from .latent_attention import LatentAttentionSpec
from .mixers import AttentionSpec, DeltaSpec, MambaSpec, MixerSpec, RecurrentSpec, recent_tokens
from .tower import TowerLayerSpec, TowerSpec
from .whole import ModelSpec, PartSpec, SegmentsSpec

__all__ = [
    "AttentionSpec",
    "BesideSpec",
    "DecisionHeadSpec",
    "DeltaSpec",
    "DenseSpec",
    "EndingSpec",
    "ExpertsSpec",
    "LatentAttentionSpec",
    "LatentSpec",
    "LayerInputSpec",
    "LayerInputsSpec",
    "MambaSpec",
    "MixerSpec",
    "MlpSpec",
    "ModelSpec",
    "PartSpec",
    "PoolingSpec",
    "RecurrentSpec",
    "SegmentsSpec",
    "SigmoidRoutingSpec",
    "TowerLayerSpec",
    "TowerSpec",
    "recent_tokens",
]
