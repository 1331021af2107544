"""Quantised checkpoints made by compressed-tensors, each with a plain twin that holds the values which it decodes."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float"}
WEIGHTS = {
    "int4": INT4,
    "int4-zeros": INT4 | {"symmetric": False},
    "int4-channel": INT4 | {"strategy": "channel", "group_size": None},
    "fp8-tensor": FP8 | {"strategy": "tensor"},
    "fp8-channel": FP8 | {"strategy": "channel"},
    "fp8-blocks": FP8 | {"strategy": "block", "block_structure": [128, 128]},
    "nvfp4": FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
    "mxfp4": FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
}
PRODUCTS = r".*layers.*(proj|proj_qkvz?|proj_z|\.w\d)$|lm_head"


def compress(source, folder, kinds):
    """`kinds` has a key of WEIGHTS for each pattern of module names. Returns the checkpoint and its twin."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    packed, twin = (shutil.copytree(source, folder / name) for name in ("packed", "twin"))
    tensors, groups = load_file(source / "model.safetensors"), {kind: [] for kind in kinds.values()}
    model = torch.nn.Module()  # with the names on disk, where each expert is apart
    for name in [key.removesuffix(".weight") for key in tensors]:
        if kind := next((kind for pattern, kind in kinds.items() if re.fullmatch(pattern, name)), None):
            _add_linear(model, name, tensors.pop(f"{name}.weight").float())
            groups[kind].append(name)
    schemes = {kind: {"targets": names, "weights": WEIGHTS[kind]} for kind, names in groups.items()}
    assert all(groups.values())
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes))
    linears = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    values = {f"{name}.weight": _calibrate(module) for name, module in linears.items()}
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    _save(tensors | model.state_dict(), packed)
    compressor.update_config(packed)
    compressor.decompress_model(model)
    for name, module in linears.items():  # which rounds some formats to bfloat16
        torch.testing.assert_close(module.weight.float(), values[f"{name}.weight"], rtol=0.01, atol=0)
    _save(tensors | values, twin)
    return packed, twin


def _add_linear(model, name, weight):
    *path, last = name.split(".")
    for step in path:
        if step not in model._modules:
            model.add_module(step, torch.nn.Module())
        model = model._modules[step]
    model.add_module(last, torch.nn.Linear(*reversed(weight.shape), bias=False))
    model._modules[last].weight.data = weight


def _calibrate(module):
    """Returns the values that the codes will stand for."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, arguments = module.weight.data, module.quantization_scheme.weights
    rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    if arguments.strategy == "tensor":
        rows = len(weight)
    most, least = (sign * torch.max_pool2d(sign * weight[None], (rows, columns), ceil_mode=True)[0] for sign in (1, -1))
    whole = generate_gparam(least.min(), most.max()) if arguments.strategy == "tensor_group" else None
    scale, zero = calculate_qparams(least, most, arguments, whole)
    for name, value in {"weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": whole}.items():
        if (parameter := getattr(module, name, None)) is not None:
            parameter.data = value.view(parameter.shape).to(parameter.dtype)
    return fake_quantize(
        weight, module.weight_scale, getattr(module, "weight_zero_point", None), arguments, global_scale=whole
    )


def _save(tensors, folder):
    save_file(
        {key: value.contiguous().clone() for key, value in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )


def rewrite(folder, quantization_config, change):
    """Into another tool's layout. `change` maps a quantised module's tensors, by their last names, to new ones."""
    tensors = load_file(folder / "model.safetensors")
    for module in [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]:
        own = {
            key.removeprefix(f"{module}."): tensors.pop(key) for key in list(tensors) if key.startswith(f"{module}.")
        }
        tensors |= {f"{module}.{key}": value for key, value in change(**own).items()}
    _save(tensors, folder)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config))


def _nibbles(words):
    return (words[:, :, None] >> torch.arange(0, 32, 4) & 15).flatten(1)


def _words(nibbles, order=range(8)):
    return (nibbles.unflatten(1, (-1, 8))[:, :, list(order)] << torch.arange(0, 32, 4)).sum(2).int()


def as_awq(weight_packed, weight_scale, weight_zero_point, weight_shape):
    codes, zeros, order = _nibbles(weight_packed).T, _nibbles(weight_zero_point.T), [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _words(codes, order), "qzeros": _words(zeros, order), "scales": weight_scale.T}


def as_gptq(weight_packed, weight_scale, weight_shape, weight_zero_point=None, offset=1):
    zeros = torch.full(weight_scale.T.shape, 8) if weight_zero_point is None else _nibbles(weight_zero_point.T)
    groups, bias = torch.arange(weight_shape[1]).int() // 32, torch.zeros(len(weight_scale))
    zero_words = _words(zeros) - offset * 0x11111111  # GPTQModel packs the zero points, and then offsets whole words.
    stored = {"qweight": weight_packed.T, "qzeros": zero_words, "scales": weight_scale.T}
    return stored | {"g_idx": groups, "bias": bias}


def as_modelopt(weight_scale, weight=None, weight_packed=None, weight_global_scale=None):
    scales = {"weight_scale": weight_scale, "input_scale": torch.tensor(3.0)}
    if weight_packed is None:
        return scales | {"weight": weight, "weight_scale": weight_scale.view(())}
    return scales | {"weight": weight_packed, "weight_scale_2": 1 / weight_global_scale.view(())}


def as_fp8(weight, weight_scale):
    return {"weight": weight, "weight_scale_inv": weight_scale}
