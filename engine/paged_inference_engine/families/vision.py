"""Holds what the families that read images share: their processors' common keys, and SigLIP's layers."""

from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from ..spec.images import ImageRules
from ..spec.model import TowerLayerSpec, TowerSpec
from ..spec.model.tower import CHANNELS
from ..spec.weights import LinearSpec, NormSpec, separate
from .config import Config, Count, Factor, Size


class Vision(NamedTuple):
    """A family that reads images gives both of these. The engine needs only the first, and a frontend the second."""

    tower: TowerSpec
    rules: ImageRules


class ProcessorConfig(Config):
    # An operator may override these keys. They decide how an image is resized, which the tower need not know.
    adjustable: ClassVar[tuple[str, ...]] = ("resample",)
    resample: Annotated[Count, Field(le=5)]
    do_resize: Literal[True] = True
    do_rescale: bool = True
    rescale_factor: Factor = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Factor, Factor, Factor] = (0.5, 0.5, 0.5)

    @property
    def pixel_scales(self) -> tuple[float, ...]:
        factor = self.rescale_factor if self.do_rescale else 1.0
        if not self.do_normalize:
            return (factor,) * CHANNELS
        return tuple(factor / std for std in self.image_std)

    @property
    def pixel_shifts(self) -> tuple[float, ...]:
        if not self.do_normalize:
            return (0.0,) * CHANNELS
        return tuple(-mean / std for mean, std in zip(self.image_mean, self.image_std, strict=True))


class SiglipConfig(Config):
    hidden_size: Size
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: float = Field(1e-6, ge=0)

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"num_attention_heads {self.num_attention_heads} does not divide hidden_size")
        return self

    def norm(self, name: str) -> NormSpec:
        return NormSpec(name, self.hidden_size, self.layer_norm_eps, layer_norm=True)

    def layer(self, prefix: str) -> TowerLayerSpec:
        width = self.hidden_size

        def linear(name: str, *, inputs: int = width, outputs: int = width) -> LinearSpec:
            return LinearSpec(pieces=separate({f"{prefix}.{name}": outputs}), inputs=inputs, bias=True)

        return TowerLayerSpec(
            attention_norm=self.norm(f"{prefix}.layer_norm1"),
            q=linear("self_attn.q_proj"),
            k=linear("self_attn.k_proj"),
            v=linear("self_attn.v_proj"),
            out=linear("self_attn.out_proj"),
            mlp_norm=self.norm(f"{prefix}.layer_norm2"),
            up=linear("mlp.fc1", outputs=self.intermediate_size),
            down=linear("mlp.fc2", inputs=self.intermediate_size),
        )
