"""This part is a mixture of experts (MoE). Each rank has a slice of every routed expert, or some of them whole.

Either way every rank has all the rows and routes for itself, so one sum joins their results.
"""

from dataclasses import dataclass
from operator import itemgetter
from typing import Generic

import torch
from torch import Tensor

from ..ops.records import Batch, Experts, Linear, Norm, Packed
from ..ops.weight import Weight
from ..spec.model import ExpertsSpec
from ..weights.experts import (
    cut_into_pieces,
    owned_experts,
    read_biases,
    read_routed,
    read_router,
    read_shared,
    read_sigmoid_routing,
    stacked,
    stored_layout,
)
from ..weights.reader import Reader
from .part import Site


@dataclass(frozen=True, slots=True, kw_only=True)
class SharedApart(Generic[Packed]):
    """Holds a shared expert that cannot join the others' stacks, as when it has another format."""

    share: Linear[Packed] | None  # Without one, its share is 1.
    up: Linear[Packed]
    down: Linear[Packed]


@dataclass(frozen=True, slots=True, kw_only=True)
class Latent(Generic[Packed]):
    """Holds the weights of a `LatentSpec`."""

    narrow: Linear[Packed]
    widen: Linear[Packed]


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertsPart(Generic[Packed]):
    site: Site[Packed]
    norm: Norm
    experts: Experts[Packed]
    apart: SharedApart[Packed] | None
    latent: Latent[Packed] | None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        site = self.site
        ops = site.ops
        add_to = site.residual(x)
        if apart := self.apart:
            wide = ops.linear(x, apart.up, norm=self.norm, activation=self.experts.activation)
            if apart.share:
                wide = wide * ops.linear(x, apart.share, norm=self.norm).sigmoid()
            add_to = ops.linear(wide, apart.down, add_to=None if add_to is None else add_to.clone())
        # The batch's slots do not describe the kept rows. Those are padded with copies of a real one, which all route.
        slots = batch.slots if site.kept_rows(batch) is None else None
        if not self.latent:
            return site.group.sum(ops.moe(x, self.experts, norm=self.norm, slots=slots, add_to=add_to))
        adapters = site.kept_adapters(batch)
        narrow = site.linear(x, self.latent.narrow, adapters, norm=self.norm)
        routed = ops.moe(x, self.experts, norm=self.norm, slots=slots, add_to=None, latent=narrow)
        # The last product is linear, so each rank can apply it to its own part of the sum.
        return site.group.sum(site.linear(routed, self.latent.widen, adapters, add_to=add_to))


def load_experts(spec: ExpertsSpec, reader: Reader[Packed], site: Site[Packed]) -> ExpertsPart[Packed]:
    layout = stored_layout(reader, spec.layouts)
    hidden = spec.norm.width
    router = read_router(reader, layout.router, rows=spec.count, hidden=hidden, float32=spec.float32_router)
    stacks = read_routed(reader, layout, spec)
    owned = owned_experts(reader, spec)
    apart = None
    if spec.shared:
        share = read_router(reader, spec.shared.share, rows=1, hidden=hidden) if spec.shared.share else None
        shared = read_shared(reader, spec.shared, spec)
        pieces = [] if owned else cut_into_pieces(shared, spec.stacked_shared)  # A shared expert is always sliced.
        if {piece.form for piece in pieces} == {stacks.form}:
            router = torch.cat([router, router.new_zeros(len(pieces), hidden) if share is None else share])
            stacks = stacked([stacks, *pieces], spec.shared.modules[0])
        else:
            up, down = (weight.change(itemgetter(0)) for weight in shared)
            apart = SharedApart(
                share=None if share is None else reader.unquantized.pack(Linear(Weight(share.to(reader.dtype)))),
                up=reader.pack(Linear(up)),
                down=reader.pack(Linear(down, scale=spec.scale)),
            )
    biases = read_biases(reader, layout, spec)
    sigmoid = None
    if spec.sigmoid:
        sigmoid = read_sigmoid_routing(reader, spec.sigmoid, count=spec.count, chosen=spec.chosen)
    router_norm = None
    if spec.router_gains:
        router_norm = Norm(reader.exact(spec.router_gains, (hidden,)) * hidden**-0.5, None, spec.norm.eps)
    experts = Experts(
        router=router,
        up=reader.prepare(stacks.up),
        down=reader.prepare(stacks.down),
        owned=owned,
        chosen=spec.chosen,
        renormalize=spec.renormalize,
        sigmoid=sigmoid,
        scale=spec.scale,
        shared=len(router) - spec.count,
        activation=spec.activation,
        router_norm=router_norm,
        router_bias=biases.router,
        up_bias=biases.up,
        down_bias=biases.down,
        share_scales=reader.exact(spec.share_scales, (spec.count,)) if spec.share_scales else None,
    )
    latent = None
    if spec.latent:
        unsplit = reader.unsplit
        latent = Latent(
            narrow=unsplit.pack(unsplit.split_outputs(spec.latent.narrow)),
            widen=unsplit.pack(unsplit.split_outputs(spec.latent.widen)),
        )
    return ExpertsPart(site=site, norm=reader.norm(spec.norm), experts=experts, apart=apart, latent=latent)
