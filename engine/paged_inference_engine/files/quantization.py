"""Reads how a checkpoint is quantised. A variant that could be misread is refused here, before the download.

Loading goes by each matrix's own tensors, since checkpoints mix formats. The targets here serve random weights and
forecasts.
"""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from ..api import SetupError
from .json_files import Json, problem_in, read_optional
from .quantization_keys import (
    AutoRoundKeys,
    AwqKeys,
    CompressedTensorsKeys,
    Fp8Keys,
    GptqKeys,
    ModelOptKeys,
    SkippingKeys,
    WeightArguments,
)

# Some tools describe the quantisation only in a file of their own, which need not name its method.
OWN_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
EVERY_MATRIX = ".*"
_compiled = cache(re.compile)  # A checkpoint may list more patterns than `re` itself keeps compiled.

ZeroPoints = Literal["awq", "gptq", "gptq_v2", "symmetric"]
AUTO_ROUND_PACKINGS: dict[str, ZeroPoints] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
}


class Scheme(NamedTuple):
    format: Literal["fp8", "int4", "nvfp4", "mxfp4"]
    group: int = 0  # inputs that share a scale; 0 is all
    rows: int = 1  # outputs that share one
    must_have_zeros: bool = False  # for compressed-tensors, which stores none for a symmetric matrix

    @property
    def bytes_each(self) -> float:
        """Returns the bytes of one weight, without the scales."""
        return 1 if self.format == "fp8" else 0.5


NVFP4 = Scheme("nvfp4", 16)
MXFP4 = Scheme("mxfp4", 32)


@dataclass(frozen=True, slots=True, kw_only=True)
class Quantization:
    targets: tuple[tuple[str, Scheme], ...]  # patterns for whole module names. The first that matches counts
    skipped: tuple[str, ...] = ()
    zeros: ZeroPoints | None = None  # for the layouts with a `qweight`
    # A forecast asks about each matrix many times, and each search may try thousands of patterns.
    _found: dict[tuple[str, ...], Scheme | None] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def schemes(self) -> set[Scheme]:
        return {scheme for _, scheme in self.targets}

    def scheme_of(self, names: list[str]) -> Scheme | None:
        """Returns the scheme of a module that may have any of these names, or None if it stays plain."""
        key = tuple(names)
        if key not in self._found:
            self._found[key] = self._search(names)
        return self._found[key]

    def _search(self, names: list[str]) -> Scheme | None:
        def matches(pattern: str) -> bool:
            return any(map(_compiled(pattern).fullmatch, names))

        if any(map(matches, self.skipped)):
            return None
        return next((scheme for pattern, scheme in self.targets if matches(pattern)), None)


def read_quantization(folder: Path, config: Json) -> Quantization | None:
    """Returns None if the weights are plain, as they are in a checkpoint that quantises only its KV cache."""
    path, keys = _description(folder, config)
    if config.get("quantization") and not _names_method(keys):
        raise SetupError(f"{path} is quantised for MLX, which is not supported: use the original checkpoint")
    if keys is None or _leaves_weights_plain(keys):
        return None
    named = (keys.get("quant_method") or keys.get("quant_library")) if isinstance(keys, dict) else keys
    if named is None:
        raise SetupError(f"{path} names no quant_method for its quantisation; supported: {', '.join(METHODS)}")
    method = re.sub(r"^modelopt_.*", "modelopt", str(named).lower())
    method = re.sub(r"^(intel/)?auto[-_]round$", "auto-round", method)
    if method not in METHODS:
        raise SetupError(f"{path} has quant_method {method!r}, which is not supported; supported: {', '.join(METHODS)}")
    try:
        return METHODS[method](keys)
    except ValidationError as errors:
        raise SetupError(f"the {method} quantisation in {path} {problem_in(errors)}") from None
    except ValueError as error:
        raise SetupError(f"the {method} quantisation in {path} has {error}, which is not supported") from None


def _description(folder: Path, config: Json) -> tuple[Path, Any]:
    """Returns the file that describes the quantisation, and the keys that it has for that."""
    keys = _keys_in(config)
    if not _names_method(keys):
        for name, method in OWN_FILES.items():
            own_keys = read_optional(folder / name)
            if own_keys and (method != "awq" or "w_bit" in own_keys):  # Other tools use AWQ's name for the file too.
                return folder / name, {"quant_method": method} | own_keys
    return folder / "config.json", keys


def _keys_in(config: Json) -> Any:
    if keys := config.get("quantization_config"):
        return keys
    older = config.get("compression_config")
    if isinstance(older, dict) and older.get("config_groups"):  # Without groups, it describes only pruning.
        return older
    text = config.get("text_config")
    return text.get("quantization_config") if isinstance(text, dict) else None


def _names_method(keys: object) -> bool:
    return isinstance(keys, dict) and "quant_method" in keys


def _leaves_weights_plain(keys: object) -> bool:
    """Recognises each tool's way of saying that only the KV cache or the activations are quantised."""
    if not isinstance(keys, dict) or keys.get("transform_config"):
        return False
    modelopt = keys.get("quantization") or keys
    if isinstance(modelopt, dict) and {"quant_algo", "kv_cache_quant_algo"} & modelopt.keys():
        return modelopt.get("quant_algo") in (None, "NO_QUANT")
    if keys.get("quant_method") == "quark":
        return not (_sets_any(keys, "weight") or _sets_any(keys, "algo_config"))
    lists_its_targets = str(keys.get("quant_method")).startswith(("compressed-tensors", "modelopt"))
    return lists_its_targets and bool(keys.get("kv_cache_scheme")) and not _sets_any(keys, "weights")


def _sets_any(value: object, key: str) -> bool:
    """Says whether the key has a value at any depth."""
    if not isinstance(value, dict):
        return False
    return bool(value.get(key)) or any(_sets_any(inner, key) for inner in value.values())


def _starting_with(expression: str) -> str:
    """Turns a checkpoint's own regular expression, which need match only the start of a name, into a whole pattern."""
    try:
        return re.compile(f"{expression}.*").pattern
    except re.error as error:
        raise ValueError(f"the pattern {expression!r} ({error})") from None


def _int4(group_size: int) -> Scheme:
    """The tools write a group size of -1 for one scale in each row."""
    return Scheme("int4", max(0, group_size))


def _fp8(keys: Json) -> Quantization:
    fp8 = Fp8Keys.model_validate(keys)
    rows, group = fp8.weight_block_size or (1, 0)
    return Quantization(targets=((EVERY_MATRIX, Scheme("fp8", group, rows)),), skipped=fp8.skipped)


def _mxfp4(keys: Json) -> Quantization:
    return Quantization(targets=((EVERY_MATRIX, MXFP4),), skipped=SkippingKeys.model_validate(keys).skipped)


def _awq(keys: Json) -> Quantization:
    awq = AwqKeys.model_validate(keys)
    if awq.backend == "llm-awq":
        raise ValueError("the layout of llm-awq")
    return Quantization(targets=((EVERY_MATRIX, _int4(awq.group_size)),), skipped=awq.skipped, zeros="awq")


def _gptq(keys: Json) -> Quantization:
    gptq = GptqKeys.model_validate(keys)
    if gptq.desc_act and gptq.group_size > 0 and not gptq.static_groups:
        raise ValueError("desc_act with groups")
    skipped = list(gptq.skipped)
    for pattern, own_settings in (gptq.dynamic or {}).items():
        if pattern.startswith("-:"):
            skipped.append(_starting_with(pattern.removeprefix("-:")))
        elif own_settings:
            raise ValueError(f"other settings for some modules (dynamic: {pattern})")
    return Quantization(
        targets=((EVERY_MATRIX, _int4(gptq.group_size)),),
        skipped=tuple(skipped),
        zeros="symmetric" if gptq.sym else gptq.format,  # Some symmetric ones store their 8 without the offset.
    )


def _auto_round(keys: Json) -> Quantization:
    """AutoRound only chooses the codes. It stores them as GPTQ or AWQ does."""
    auto_round = AutoRoundKeys.model_validate(keys)
    zeros = AUTO_ROUND_PACKINGS.get(auto_round.packing_format)
    if zeros is None:
        raise ValueError(f"packing_format {auto_round.packing_format!r}")
    modules = auto_round.extra_config or {}
    quantized = {name: module for name, module in modules.items() if module.bits == 4}
    own_groups = [(re.escape(name), _int4(each.group_size)) for name, each in quantized.items() if each.group_size]
    is_symmetric = auto_round.sym and all(module.sym is not False for module in quantized.values())
    return Quantization(
        targets=(*own_groups, (EVERY_MATRIX, _int4(auto_round.group_size))),
        skipped=(*auto_round.skipped, *(re.escape(name) for name in modules if name not in quantized)),
        zeros="symmetric" if is_symmetric and zeros != "awq" else zeros,
    )


def _compressed_tensors(keys: Json) -> Quantization | None:
    def pattern(target: str) -> str:
        if target == "Linear":
            return EVERY_MATRIX
        return _starting_with(target.removeprefix("re:")) if target.startswith("re:") else re.escape(target)

    compressed = CompressedTensorsKeys.model_validate(keys)
    if keys.get("transform_config") and not (compressed.transform_config and compressed.transform_config.is_folded):
        raise ValueError("a transform_config that rotates activations")
    groups = [(group.targets, _scheme(group.weights)) for group in compressed.config_groups.values() if group.weights]
    if compressed.format == "naive-quantized" and any(scheme.format != "fp8" for _, scheme in groups):
        raise ValueError("4-bit weights that are not packed (naive-quantized)")
    targets = [(pattern(target), scheme) for named, scheme in groups for target in named]
    if not targets:
        return None
    targets.sort(key=lambda target: target[0] == EVERY_MATRIX)  # Modules that are named go first.
    return Quantization(targets=tuple(targets), skipped=tuple(map(pattern, compressed.ignore or ())))


def _scheme(weights: WeightArguments) -> Scheme:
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
    grouping = f" in groups of {group}" if group else ""
    raise ValueError(f"{weights.type}{weights.num_bits} weights{grouping}")


def _modelopt(keys: Json) -> Quantization:
    def scheme(algorithm: str) -> Scheme:
        return NVFP4 if algorithm.endswith("NVFP4") else Scheme("fp8")

    modelopt = ModelOptKeys.model_validate(keys.get("quantization") or keys)
    by_layer = tuple((re.escape(name), scheme(layer.quant_algo)) for name, layer in modelopt.quantized_layers.items())
    skipped = tuple(map(fnmatch.translate, modelopt.exclude_modules))
    return Quantization(targets=by_layer or ((EVERY_MATRIX, scheme(modelopt.quant_algo)),), skipped=skipped)


METHODS: dict[str, Callable[[Json], Quantization | None]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
