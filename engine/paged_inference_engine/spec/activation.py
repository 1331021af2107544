"""Names the activations, for both a model's description and the operations."""

from typing import Literal

# The gated ones take the first half of their input as gates. gelu and geglu use tanh. The last is gpt-oss's.
# relu2 is the square of ReLU.
Activation = Literal["gelu", "exact_gelu", "relu2", "swiglu", "geglu", "clamped_swiglu"]
CLAMP = 7.0
CLAMPED_SLOPE = 1.702


def halves(activation: Activation | None) -> int:
    """Returns how many inputs the activation takes for each of its outputs."""
    return 2 if activation in ("swiglu", "geglu", "clamped_swiglu") else 1
