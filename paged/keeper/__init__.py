"""The *keeper* holds a model's weights and runs no steps. It forks the worker and its standby.

Its children are in its process group, which the supervisor ends as a whole, so its own death is an ordinary restart.
"""

from .keeper import Keeper

__all__ = ["Keeper"]
