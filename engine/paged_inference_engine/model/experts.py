"""The part that is a mixture of experts. Each rank has a slice of every expert, and routes for itself."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from ..ops.records import Batch, Experts, Norm, Packed, Stores
from ..weights.reader import Reader
from .part import Site
from .spec import ExpertsSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertsPart(Generic[Packed]):
    site: Site[Packed]
    norm: Norm
    experts: Experts[Packed]

    def __call__(self, x: Tensor, batch: Batch, stores: Stores) -> Tensor:
        site = self.site
        # The batch's slots do not describe the kept rows. Those are padded with copies of a real one, which all route.
        slots = batch.slots if site.kept_rows(batch) is None else None
        return site.group.sum(site.ops.mix(x, self.experts, norm=self.norm, slots=slots, add_to=site.residual(x)))


def load_experts(spec: ExpertsSpec, reader: Reader[Packed], site: Site[Packed]) -> ExpertsPart[Packed]:
    layout, hidden = reader.expert_layout(spec.layouts), spec.norm.width
    experts = Experts(
        router=reader.router(layout, spec.shared, count=spec.count, hidden=hidden),
        up=reader.experts_up(layout, spec.shared, count=spec.count, hidden=hidden, width=spec.width),
        down=reader.experts_down(layout, spec.shared, count=spec.count, hidden=hidden, width=spec.width),
        chosen=spec.chosen,
        renormalize=spec.renormalize,
        scale=spec.scale,
        shared=spec.shared is not None,
    )
    return ExpertsPart(site=site, norm=reader.norm(spec.norm), experts=experts)
