"""Holds the handle by which a request refers to the content of a LoRA adapter."""

import secrets
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Adapter:
    """Keeps an adapter's tensors in host memory for as long as anything refers to it. An engine makes it.

    Its content never changes. Reading a folder again gives another one, which shares no cached block with this one.
    """

    name: str
    made_for: object = field(repr=False)  # This is the `Info` of the one engine that can run it.
    weights: Any = field(repr=False)  # Only that engine's runner looks inside.
    reads_images: bool = True  # Otherwise it changes the vision tower in a way that cannot be served.
    identity: str = field(default_factory=lambda: secrets.token_hex(16))
