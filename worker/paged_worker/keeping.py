"""Says what a worker needs from a keeper, which holds the same weights for a standby."""

from typing import Protocol

from .versions import Holding


class Keeping(Protocol):
    def let_go(self) -> None:
        """Returns once no other process holds this worker's weights or pool. It comes before a sleep or an update."""

    def keep_again(self, holding: Holding) -> None:
        """Follows `let_go` once the worker is awake and has its weights, so that a new standby can have them too."""


class NoKeeper:
    def let_go(self) -> None:
        pass

    def keep_again(self, holding: Holding) -> None:
        pass
