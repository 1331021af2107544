"""Holds what the configs of separate heads have in common, and checks a head against its target."""

from dataclasses import replace

from ...api.errors import DraftUnavailable
from ...files.json_files import Json
from ...spec.model import AttentionSpec, ModelSpec
from ...spec.weights import LinearSpec, separate
from ..config import Size
from ..llama_like import Windowed
from ..parts import attention

# The speculators library may save its copies of the target's weights, and a map from the target's tokens to the head's.
UNUSED_TENSORS = r"verifier_(lm_head|norm)\.", r"t2d$", r"d2t$", r"(.*\.)?rotary_emb\."


class DoesNotFit(Exception):
    """A head was made for another model. The message says what differs."""


class HeadLayers(Windowed):
    """Holds the keys of a head's layers, which are Llama's or Qwen3's whatever the target's family is."""

    model_type: str = "llama"
    attention_bias: bool = False
    is_causal: bool = True  # type: ignore[assignment]  # It speaks only of a block's own rows. See `DFlashConfig`.
    sliding_window: int | None = None
    max_position_embeddings: Size = 2048  # A head is used for the target's whole context all the same.

    def attention(self, index: int, prefix: str) -> AttentionSpec:
        bias = self.attention_bias
        attends = attention(self, prefix, qk_norm=self.model_type == "qwen3", qkv_bias=bias, out_bias=bias)
        return replace(attends, window=self.window(index, by_default=False) or 0)


def read_layers(config: Json, target: ModelSpec) -> HeadLayers:
    layers = HeadLayers.model_validate(config.get("transformer_layer_config", config))
    if layers.model_type not in ("llama", "qwen3"):
        raise DraftUnavailable(
            f"the head has layers of {layers.model_type}, and only Llama's and Qwen3's are supported"
        )
    check_equal("vocab_size", layers.vocab_size, target.vocab_size)
    return layers


def feature_product(taps: list[int], layers: HeadLayers, target: ModelSpec, *, target_width: int | None) -> LinearSpec:
    """Returns `fc`, once the target is known to have such taps. Unless the head says otherwise, both are as wide."""
    check_equal("hidden size", target_width or layers.hidden_size, target.hidden)
    if not all(0 <= tap <= len(target.layers) for tap in taps):
        raise DoesNotFit(f"it reads the hidden states {taps}, but the model has {len(target.layers)} layers")
    return LinearSpec(pieces=separate({"fc": layers.hidden_size}), inputs=len(taps) * target.hidden)


def check_equal(name: str, expected: int, actual: int) -> None:
    if expected != actual:
        raise DoesNotFit(f"it needs a {name} of {expected}, but the model's is {actual}")
