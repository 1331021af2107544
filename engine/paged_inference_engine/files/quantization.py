"""How a checkpoint says that it is quantised. A variant that could be misread is refused here, before the download.

Loading goes by each matrix's own tensors, since checkpoints mix formats. The targets here serve random weights.
"""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from ..api import SetupError
from .json_files import Json, problem_in, read_json, read_optional

MODELOPT_CONFIG = "hf_quant_config.json"
EVERY_MATRIX = ".*"


class Scheme(NamedTuple):
    format: Literal["fp8", "int4", "nvfp4", "mxfp4"]
    group: int = 0  # inputs that share a scale; 0 is all
    rows: int = 1  # outputs that share one
    must_have_zeros: bool = False  # for compressed-tensors, which stores none for a symmetric matrix

    @property
    def bytes_each(self) -> float:
        """Without the scales."""
        return 1 if self.format == "fp8" else 0.5


NVFP4, MXFP4 = Scheme("nvfp4", 16), Scheme("mxfp4", 32)


@dataclass(frozen=True, slots=True, kw_only=True)
class Quantization:
    targets: tuple[tuple[str, Scheme], ...]  # patterns for whole module names. The first that matches counts
    skipped: tuple[str, ...] = ()
    zeros: Literal["awq", "gptq", "gptq_v2", "symmetric"] | None = None  # for the layouts with a `qweight`

    @property
    def schemes(self) -> set[Scheme]:
        return {scheme for _, scheme in self.targets}

    def scheme_of(self, names: list[str]) -> Scheme | None:
        """For a module, by each name that it may have."""

        def matches(pattern: str) -> bool:
            return any(re.fullmatch(pattern, name) for name in names)

        if any(map(matches, self.skipped)):
            return None
        return next((scheme for pattern, scheme in self.targets if matches(pattern)), None)


class _Keys(BaseModel):
    model_config = ConfigDict(defer_build=True)


class _Skipping(_Keys):
    modules_to_not_convert: list[str] | None = None

    @property
    def skipped(self) -> tuple[str, ...]:
        """Each names a part of a module's name."""
        parts = (re.escape(part).replace(r"\*", ".*") for part in self.modules_to_not_convert or ())
        return "lm_head", *(rf"(.*\.)?{part}(\..*)?" for part in parts)


class _Fp8(_Skipping):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


class _Awq(_Skipping):
    bits: Literal[4] = 4
    group_size: int = 128
    version: Literal["gemm", "GEMM"] = Field("gemm", validation_alias=AliasChoices("version", "format"))
    backend: str | None = None
    zero_point: Literal[True] = True


class _Gptq(_Skipping):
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


class _Arguments(_Keys):
    num_bits: int
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: Literal[False, "weight", "static"] | None = None


class _Group(_Keys):
    targets: list[str] = ["Linear"]
    weights: _Arguments | None = None


class _Sparsity(_Keys):
    format: Literal["dense"] = "dense"


class _CompressedTensors(_Keys):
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


ModelOptAlgorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"]


class _Layer(_Keys):
    quant_algo: ModelOptAlgorithm


class _ModelOpt(_Keys):
    quant_algo: Literal[ModelOptAlgorithm, "MIXED_PRECISION"]
    group_size: Literal[16] | None = None
    quantized_layers: dict[str, _Layer] = {}
    exclude_modules: list[str] = Field([], alias="ignore")

    model_config = ConfigDict(defer_build=True, populate_by_name=True)


def read_quantization(folder: Path, config: Json) -> Quantization | None:
    path, keys = folder / "config.json", _keys_in(config)
    if not (isinstance(keys, dict) and "quant_method" in keys) and read_optional(folder / MODELOPT_CONFIG):
        path = folder / MODELOPT_CONFIG
        keys = {"quant_method": "modelopt", "quantization": read_json(path).get("quantization")}
    if config.get("quantization") and not (isinstance(keys, dict) and "quant_method" in keys):
        raise SetupError(f"{path} is quantised for MLX, which is not supported: use the original checkpoint")
    if keys is None:
        return None
    named = (keys.get("quant_method") or keys.get("quant_library")) if isinstance(keys, dict) else keys
    if named is None:
        raise SetupError(f"{path} names no quant_method for its quantisation; supported: {', '.join(METHODS)}")
    method = re.sub(r"^modelopt_.*", "modelopt", str(named).lower())
    if method not in METHODS:
        raise SetupError(f"{path} has quant_method {method!r}, which is not supported; supported: {', '.join(METHODS)}")
    try:
        return METHODS[method](keys)
    except ValidationError as errors:
        raise SetupError(f"the {method} quantisation in {path} {problem_in(errors)}") from None
    except ValueError as error:
        raise SetupError(f"the {method} quantisation in {path} has {error}, which is not supported") from None


def _keys_in(config: Json) -> Any:
    text, older = config.get("text_config"), config.get("compression_config")
    if keys := config.get("quantization_config"):
        return keys
    if isinstance(older, dict) and older.get("config_groups"):  # without groups, it describes only pruning
        return older
    return text.get("quantization_config") if isinstance(text, dict) else None


def _starting_with(expression: str) -> str:
    """A checkpoint's own regular expression, which need match only the start of a name."""
    try:
        return re.compile(f"{expression}.*").pattern
    except re.error as error:
        raise ValueError(f"the pattern {expression!r} ({error})") from None


def _fp8(keys: Json) -> Quantization:
    c = _Fp8.model_validate(keys)
    rows, group = c.weight_block_size or (1, 0)
    return Quantization(targets=((EVERY_MATRIX, Scheme("fp8", group, rows)),), skipped=c.skipped)


def _mxfp4(keys: Json) -> Quantization:
    return Quantization(targets=((EVERY_MATRIX, MXFP4),), skipped=_Skipping.model_validate(keys).skipped)


def _awq(keys: Json) -> Quantization:
    c = _Awq.model_validate(keys)
    if c.backend == "llm-awq":
        raise ValueError("the layout of llm-awq")
    return Quantization(targets=((EVERY_MATRIX, Scheme("int4", max(0, c.group_size))),), skipped=c.skipped, zeros="awq")


def _gptq(keys: Json) -> Quantization:
    c, dynamic = _Gptq.model_validate(keys), keys.get("dynamic") or {}
    if c.desc_act and c.group_size > 0 and not c.static_groups:
        raise ValueError("desc_act with groups")
    if changed := [pattern for pattern, own in dynamic.items() if own and not pattern.startswith("-:")]:
        raise ValueError(f"other settings for some modules (dynamic: {changed[0]})")
    return Quantization(
        targets=((EVERY_MATRIX, Scheme("int4", max(0, c.group_size))),),
        skipped=(*c.skipped, *(_starting_with(key.removeprefix("-:")) for key in dynamic if key.startswith("-:"))),
        zeros="symmetric" if c.sym else c.format,  # some symmetric ones store their 8 without the offset
    )


def _compressed_tensors(keys: Json) -> Quantization | None:
    def pattern(target: str) -> str:
        if target == "Linear":
            return EVERY_MATRIX
        return _starting_with(target.removeprefix("re:")) if target.startswith("re:") else re.escape(target)

    if keys.get("transform_config"):
        raise ValueError("a transform_config")
    c = _CompressedTensors.model_validate(keys)
    groups = [(group.targets, _scheme(group.weights)) for group in c.config_groups.values() if group.weights]
    targets = [(pattern(target), scheme) for named, scheme in groups for target in named]
    if c.format == "naive-quantized" and any(scheme.format != "fp8" for _, scheme in groups):
        raise ValueError("4-bit weights that are not packed (naive-quantized)")
    targets.sort(key=lambda target: target[0] == EVERY_MATRIX)
    return Quantization(targets=tuple(targets), skipped=tuple(map(pattern, c.ignore or ()))) if targets else None


def _scheme(weights: _Arguments) -> Scheme:
    group = max(0, weights.group_size or 0)
    match weights.type, weights.num_bits, group:
        case "float", 8, 0:
            rows, group = weights.block_structure or (1, 0)
            return Scheme("fp8", group, rows)
        case "int", 4, _ if not weights.block_structure:
            return Scheme("int4", group, must_have_zeros=not weights.symmetric)
        case "float", 4, 16:
            return NVFP4
        case "float", 4, 32:
            return MXFP4
    raise ValueError(f"{weights.type}{weights.num_bits} weights" + (f" in groups of {group}" if group else ""))


def _modelopt(keys: Json) -> Quantization:
    def scheme(algorithm: str) -> Scheme:
        return NVFP4 if algorithm.endswith("NVFP4") else Scheme("fp8")

    c = _ModelOpt.model_validate(keys.get("quantization") or keys)
    own = tuple((re.escape(name), scheme(layer.quant_algo)) for name, layer in c.quantized_layers.items())
    skipped = tuple(map(fnmatch.translate, c.exclude_modules))
    return Quantization(targets=own or ((EVERY_MATRIX, scheme(c.quant_algo)),), skipped=skipped)


METHODS: dict[str, Callable[[Json], Quantization | None]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
