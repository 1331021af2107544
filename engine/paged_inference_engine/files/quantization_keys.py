"""Lists the keys that each quantising tool writes into a config, with the values of them that are supported."""

import re
from typing import Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt


class _Keys(BaseModel):
    model_config = ConfigDict(defer_build=True)


class SkippingKeys(_Keys):
    modules_to_not_convert: list[str] | None = None

    @property
    def skipped(self) -> tuple[str, ...]:
        """Returns a pattern for each module that stays plain. An entry may be any part of a module's name."""
        parts = (re.escape(part).replace(r"\*", ".*") for part in self.modules_to_not_convert or ())
        return "lm_head", *(rf"(.*\.)?{part}(\..*)?" for part in parts)


class Fp8Keys(SkippingKeys):
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


class AwqKeys(SkippingKeys):
    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Literal["gemm", "GEMM"] = Field("gemm", validation_alias=AliasChoices("version", "format"))
    backend: str | None = None
    zero_point: Literal[True] = True


class GptqKeys(SkippingKeys):
    bits: Literal[4]
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    format: Literal["gptq", "gptq_v2"] = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: Literal[False] = False
    rotation: None = None
    dynamic: dict[str, dict[str, object]] | None = None


class AutoRoundModule(_Keys):
    """A module may have settings of its own. With 16 bits or more, it is not quantised."""

    bits: Literal[4, 16, 32] = 4
    group_size: int | None = None
    sym: bool | None = None


class AutoRoundKeys(SkippingKeys):
    bits: Literal[4]
    group_size: int = 128
    sym: bool = True
    data_type: Literal["int", "int_sym", "int_asym"] = "int"
    packing_format: str = Field("auto_round:auto_gptq", validation_alias=AliasChoices("packing_format", "backend"))
    extra_config: dict[str, AutoRoundModule] | None = None
    rotation_config: None = None
    hadamard_config: None = None


class WeightArguments(_Keys):
    num_bits: int
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: Literal[False, "weight", "static"] | None = None


class _Group(_Keys):
    targets: list[str] = ["Linear"]
    weights: WeightArguments | None = None


class _Sparsity(_Keys):
    format: Literal["dense"] = "dense"


class _Transform(_Keys):
    location: str


class _TransformGroup(_Keys):
    apply: list[_Transform] = []
    requires_grad: Literal[False] = False  # A rotation that is being trained is kept apart from the weights.


class _Transforms(_Keys):
    config_groups: dict[str, _TransformGroup] = {}

    @property
    def is_folded(self) -> bool:
        """Says whether every rotation was multiplied into the stored weights, so that none is left to run."""
        locations = {transform.location for group in self.config_groups.values() for transform in group.apply}
        return bool(locations) and locations <= {"weight_input", "weight_output"}


class CompressedTensorsKeys(_Keys):
    format: Literal[
        "float-quantized",
        "naive-quantized",
        "pack-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mixed-precision",
    ]
    config_groups: dict[str, _Group]
    ignore: list[str] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None


ModelOptAlgorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"]


class _Layer(_Keys):
    quant_algo: ModelOptAlgorithm


class ModelOptKeys(_Keys):
    quant_algo: Literal[ModelOptAlgorithm, "MIXED_PRECISION"]
    group_size: Literal[16] | None = None
    quantized_layers: dict[str, _Layer] = {}
    exclude_modules: list[str] = Field([], alias="ignore")

    model_config = ConfigDict(defer_build=True, populate_by_name=True)
