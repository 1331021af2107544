"""Keeps room for LoRA adapters beside each of the model's products, and copies an adapter into it.

CUDA graphs hold addresses, so the room is made once, with a fixed number of places. Whatever the loader does to a
product's outputs is recorded in its stacks, so that an adapter which arrives later is changed in the same way.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..ops.records import LowRank
from ..spec.weights import LinearSpec
from .adapter_file import AdapterFile, Pair, Target

LEAST_RANK = 16  # Ranks are padded to a power of two, and a kernel's tile is never smaller than this.


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterStacks(LowRank):
    """Adds to a product's `LowRank` all that is needed to fill one of its places."""

    targets: dict[str, Target]  # These are the modules, in the order of `down`.
    inputs: slice  # This rank has these of each module's inputs.
    stored_outputs: Tensor  # int32 [outputs]. Each output is this one of its module's.
    factors: Tensor  # float32 [outputs]. Each output is multiplied by this, which is 0 if its module has no room.

    def with_outputs(self, outputs: Tensor) -> Self:
        """Returns stacks that have these of the given ones' outputs, in this order."""
        return replace(
            self,
            up=self.up[outputs],
            matrices=self.matrices[outputs],
            stored_outputs=self.stored_outputs[outputs],
            factors=self.factors[outputs],
        )

    def write(self, place: int, pairs: Mapping[str, Pair]) -> None:
        """Replaces whatever is in one place with this rank's share of an adapter."""
        self.down[:, place] = 0
        self.up[:, place] = 0
        for matrix, module in enumerate(self.targets):
            if module not in pairs:
                continue
            down, up = pairs[module]
            rank = len(down)
            self.down[matrix, place, :rank] = down[:, self.inputs]
            is_own = self.matrices == matrix
            rows = self.stored_outputs.clamp(max=len(up) - 1)  # Other modules' outputs read any row, and then drop it.
            self.up[:, place, :rank] += up.to(self.up.device)[rows] * (self.factors * is_own)[:, None]


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterRoom:
    """Says how much room each product keeps."""

    places: int
    files: list[AdapterFile]  # These adapters are known at start-up, and each of them fits.
    later_rank: int  # Any other adapter fits up to this rank. With 0, modules that no file changes get no room.

    def stacks_for(self, spec: LinearSpec, outputs: list[slice], inputs: slice, like: Tensor) -> AdapterStacks | None:
        """Makes empty stacks for these `outputs` of each piece and these `inputs`, of the type and device of `like`."""
        ranks = {piece.name: self._rank_for(piece.name) for piece in spec.pieces}
        targets = {
            piece.name: Target(inputs=spec.inputs, outputs=piece.stored, scale=spec.scale, dtype=like.dtype)
            for piece in spec.pieces
            if ranks[piece.name]
        }
        if not targets:
            return None

        stored_outputs = []
        matrices = []
        factors = []
        for piece, rows in zip(spec.pieces, outputs, strict=True):
            has_room = piece.name in targets
            matrix = list(targets).index(piece.name) if has_room else 0
            count = rows.stop - rows.start
            stored_outputs.append(torch.arange(rows.start, rows.stop, dtype=torch.int32, device=like.device))
            matrices.append(like.new_full((count,), matrix, dtype=torch.int32))
            factors.append(like.new_full((count,), float(has_room), dtype=torch.float32))

        rank = max(LEAST_RANK, 1 << (max(ranks.values()) - 1).bit_length())
        input_count = len(range(spec.inputs)[inputs])
        return AdapterStacks(
            down=like.new_zeros(len(targets), self.places, rank, input_count),
            up=like.new_zeros(sum(map(len, matrices)), self.places, rank),
            matrices=torch.cat(matrices),
            targets=targets,
            inputs=inputs,
            stored_outputs=torch.cat(stored_outputs),
            factors=torch.cat(factors),
        )

    def _rank_for(self, module: str) -> int:
        return max([self.later_rank, *(file.rank_of(module) for file in self.files)])


NO_ROOM = AdapterRoom(places=0, files=[], later_rank=0)
