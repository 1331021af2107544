"""Describes SigLIP, the vision tower of Idefics3 and Gemma 3. It reads square tiles of one size."""

from typing import Literal

from pydantic import Field

from ..spec.model import TowerLayerSpec, TowerSpec
from ..spec.model.tower import ConvolutionSpec, GridPositionsSpec, ProductSpec, Stages
from ..spec.weights import NormSpec
from .config import Config, Size
from .vision import ProcessorConfig, check_heads


class SiglipConfig(Config):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: float = Field(1e-6, ge=0)

    @property
    def patches(self) -> int:
        """Returns the number of patches along a tile's side."""
        return self.image_size // self.patch_size

    def tower(
        self,
        prefix: str,
        processor: ProcessorConfig,
        *,
        token_id: int,
        merged_side: int,
        projector: Stages,
        patterns: tuple[str, ...],
    ) -> TowerSpec:
        """`projector` follows SigLIP's own last norm."""
        width = self.hidden_size
        check_heads(width, self.num_attention_heads)
        embeddings = f"{prefix}.embeddings"
        return TowerSpec(
            token_id=token_id,
            tile_side=self.image_size,
            most_tokens=(self.patches // merged_side) ** 2,
            patch_side=self.patch_size,
            merged_side=merged_side,
            pixel_scales=processor.pixel_scales,
            pixel_shifts=processor.pixel_shifts,
            width=width,
            stem=(
                ConvolutionSpec(name=f"{embeddings}.patch_embedding", side=self.patch_size, outputs=width, bias=True),
                GridPositionsSpec(name=f"{embeddings}.position_embedding.weight", side=self.patches, width=width),
            ),
            layers=tuple(self._layer(f"{prefix}.encoder.layers.{index}") for index in range(self.num_hidden_layers)),
            projector=(self._norm(f"{prefix}.post_layernorm"), *projector),
            patterns=patterns,
        )

    def _norm(self, name: str) -> NormSpec:
        return NormSpec(name, self.hidden_size, self.layer_norm_eps, layer_norm=True)

    def _layer(self, prefix: str) -> TowerLayerSpec:
        width = self.hidden_size

        def product(name: str, *, inputs: int = width, outputs: int = width) -> ProductSpec:
            return ProductSpec(name=f"{prefix}.{name}", inputs=inputs, outputs=outputs, bias=True)

        return TowerLayerSpec(
            heads=self.num_attention_heads,
            attention_norm=self._norm(f"{prefix}.layer_norm1"),
            qkv=tuple(product(f"self_attn.{each}_proj") for each in "qkv"),
            out=(product("self_attn.out_proj"),),
            mlp_norm=self._norm(f"{prefix}.layer_norm2"),
            up=product("mlp.fc1", outputs=self.intermediate_size),
            activation=self.hidden_act,
            down=(product("mlp.fc2", inputs=self.intermediate_size),),
        )
