"""Keeps a rank's weights and its pool in regions of virtual memory, so that they can be lent or given back.

The weights are read-only, so no fault of a step can damage them. A *borrower* maps the same weights, and warms up on
scratch memory at its pool's addresses, since the lender is still using the pool.
"""

import os
import pickle
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from ..api import Info, Loan
from ..files.suppressed_tokens import SuppressedTokens
from ..machine.virtual_memory import Region
from ..model.adapters import AdapterWeights
from ..model.frozen import Frozen
from ..model.loader import Setup
from ..schedule.drafting import DraftPolicy


class Findings(NamedTuple):
    """Holds all that the lender read or measured. A borrower opens no file of the model's, which may have changed."""

    setup: Setup
    info: Info
    suppressed: SuppressedTokens
    adapters: dict[str, AdapterWeights]
    drafting: DraftPolicy


class Manifest(NamedTuple):
    findings: Findings
    skeleton: bytes
    weight_sizes: list[int]


class Borrowed(NamedTuple):
    """Holds an opened loan. The descriptors stay the loan's."""

    manifest: Manifest
    weight_descriptors: tuple[int, ...]
    pool_descriptor: int

    @classmethod
    def of(cls, loan: Loan) -> Self:
        return cls(pickle.loads(loan.manifest), loan.descriptors[:-1], loan.descriptors[-1])

    def map_weights(self, device: torch.device) -> Frozen:
        regions = [Region(size, device) for size in self.manifest.weight_sizes]
        for region, descriptor in zip(regions, self.weight_descriptors, strict=True):
            region.attach(descriptor, writable=False)
        return Frozen(self.manifest.skeleton, regions)


@dataclass(frozen=True, slots=True, kw_only=True)
class Regions:
    skeleton: bytes
    weights: list[Region]
    pool: Region

    def lend(self, findings: Findings) -> Loan:
        manifest = Manifest(findings, self.skeleton, weight_sizes=[region.size for region in self.weights])
        descriptors: list[int] = []
        try:
            for region in *self.weights, self.pool:
                descriptors.append(region.export())
        except BaseException:
            for descriptor in descriptors:
                os.close(descriptor)
            raise
        return Loan(manifest=pickle.dumps(manifest), descriptors=tuple(descriptors))

    def leave_scratch(self, pool_descriptor: int) -> None:
        """Maps the lender's pool in place of the scratch memory, and gives back all that warming up has left."""
        self.pool.unmap()
        self.pool.attach(pool_descriptor, writable=True)
        torch.cuda.empty_cache()

    def clear_pool(self) -> None:
        """Leaves the pool as a new one is. Even a page that is not in use may hold only finite values."""
        self.pool.as_tensor().view(torch.int64).zero_()

    def pool_checksum(self) -> int:
        """Returns the sum of the pool's int64 words, which wraps around."""
        return int(self.pool.as_tensor().view(torch.int64).sum())
