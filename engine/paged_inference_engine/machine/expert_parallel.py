"""Decides whether each rank has whole experts (expert parallelism), or a slice of every expert.

With slices, all ranks have equal work. With whole experts, a step waits for the rank whose experts its rows chose most
often. So experts go whole only where their slices would be a poor shape to multiply by.
"""

from ..api import EngineConfig
from ..spec.model import ExpertsSpec, ModelSpec

THINNEST_SLICE = 128  # A slice of fewer units leaves part of the experts' tiles empty.


def is_expert_parallel(config: EngineConfig, spec: ModelSpec) -> bool:
    ranks = config.tensor_parallel_size
    if config.enable_expert_parallel is not None:
        return config.enable_expert_parallel
    if ranks == 1 or any(mixture.count % ranks for mixture in spec.mixtures):
        return False
    return any(_slices_badly(mixture, spec, ranks) for mixture in spec.mixtures)


def _slices_badly(mixture: ExpertsSpec, spec: ModelSpec, ranks: int) -> bool:
    units, left_over = divmod(mixture.width, ranks)
    if left_over or units < THINNEST_SLICE:
        return True
    scheme = spec.scheme_of(*mixture.names_of("down"))
    return bool(scheme and scheme.group and units % scheme.group)
