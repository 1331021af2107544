"""Says how one engine lends its weights and its pool to the engines that may succeed it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Loan:
    """Any process can hold a loan, even one without CUDA. Its memory lasts while any copy of a descriptor is open."""

    manifest: bytes  # This describes the model. It is a pickle, so take it only from a process of your own.
    descriptors: tuple[int, ...]
