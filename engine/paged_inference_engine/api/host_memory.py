"""Holds the record that tells an engine where to keep KV outside its own process."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True, kw_only=True)
class HostMemory:
    """Names *segments*, which are files in memory. Whoever made them has set their sizes, and keeps them private."""

    own: Path  # The engine writes this one. It keeps what an earlier engine of the same model and settings left there.
    siblings: tuple[Path, ...] = ()  # Other engines write these, and this one only reads them.
    weights: str  # This must differ whenever the bytes of the weights do, or those of an adapter given at start-up.
