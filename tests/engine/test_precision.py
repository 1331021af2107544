"""16-bit and 8-bit weights and KV stay near Transformers' float32, and really are what runs."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from paged_inference_engine.ops.cpu import packing
from paged_inference_engine.weights.reader import Reader
from tests.checkpoints import WITH_EXPERTS, WITH_SIGMOID_ROUTING, model_class
from tests.engine.driving import assert_logprobs_match, generate, oracle, poisoned, typical_error

ROUNDING = 1e-4  # an error below it means that the setting was ignored


def test_weights_stored_in_16_bits_keep_float32_results(load, tiny, tmp_path):
    oracle(tiny("gpt2")).bfloat16().save_pretrained(tmp_path)
    assert_logprobs_match(load(tmp_path), oracle(tmp_path))


class ProductsSeen(TorchDispatchMode):
    """Notes which of torch's matrix products run."""

    PRODUCTS = "linear_dynamic_fp16", "_linear_pointwise", "embedding_bag_byte_rowwise_offsets", "linear"

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names |= {operator.overloadpacket.__name__} & set(self.PRODUCTS)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.parametrize(
    ("form", "product"),
    [
        ("float16", "linear_dynamic_fp16"),
        ("bfloat16", "linear_dynamic_fp16"),
        ("oneDNN", "_linear_pointwise"),
        ("unpacked", "linear"),
        ("int8", "embedding_bag_byte_rowwise_offsets"),
    ],
)
def test_every_form_of_weights_in_16_bits_on_a_cpu(load, tiny, monkeypatch, family, form, product):
    if form not in ("unpacked", "int8") and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("torch has packed forms on x86 only")
    if form == "oneDNN" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 on this CPU")
    monkeypatch.setattr(packing, "native_bfloat16", lambda: form == "oneDNN")
    if form == "unpacked":  # as on ARM
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    settings = {"float16": {"dtype": "float16"}, "int8": {"quantization": "int8"}}.get(form, {})
    engine, model = load(tiny(family), **{"device": "cpu", "dtype": "bfloat16"} | settings), oracle(tiny(family))
    assert_logprobs_match(engine, model, 0.03 if form == "float16" else 0.35)
    assert typical_error(engine, model, streams=1) > ROUNDING
    with ProductsSeen() as seen:
        generate(engine, [[5]], max_tokens=1)
    assert seen.names == {product}


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_int8_weights_stay_near(load, tiny, family):
    engine, model = load(tiny(family), device="cpu", quantization="int8"), oracle(tiny(family))
    assert_logprobs_match(engine, model, 0.35)
    assert typical_error(engine, model) > ROUNDING


@pytest.mark.parametrize("family", WITH_EXPERTS)
@pytest.mark.parametrize("setting", ["dtype", "kv_cache_dtype", "quantization"])
def test_experts_stay_near(load, tiny, device, family, setting):
    eight_bits = {"quantization": "fp8", "dtype": "auto"} if device == "cuda" else {"quantization": "int8"}
    settings = {"dtype": {"dtype": "bfloat16"}, "kv_cache_dtype": {"kv_cache_dtype": "int8"}}.get(setting, eight_bits)
    # On Qwen3.5, Transformers itself errs by 0.09 with weights rounded to int8, and by 0.33 with products in fp8.
    usual, in_fp8 = (0.12, 0.45) if family == "qwen3_5_moe" else (0.05, 0.3)
    most = in_fp8 if settings.get("quantization") == "fp8" else usual
    assert ROUNDING < typical_error(load(tiny(family), **settings), oracle(tiny(family))) < most


@pytest.mark.parametrize("family", [*WITH_SIGMOID_ROUTING, "nemotron_h"])
def test_a_router_stays_in_float32_where_it_does_in_transformers(load, tiny, family):
    theirs = model_class(family).from_pretrained(tiny(family), dtype=torch.bfloat16)
    *_, expected = (weight for name, weight in theirs.named_parameters() if name.endswith(".gate.weight"))
    router = load(tiny(family), dtype="bfloat16")._runner._rank.model.parts[-1].experts.router
    assert torch.equal(router[: len(expected)].float().cpu(), expected.float())


def test_a_router_that_rounding_does_not_change_stays_in_16_bits_on_a_gpu(load, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Reader, "as_small", lambda self, values: values.to(self.dtype))  # A CPU widens it again.
    oracle(tiny("glm4_moe")).bfloat16().save_pretrained(tmp_path)
    assert load(tmp_path, dtype="bfloat16")._runner._rank.model.parts[-1].experts.router.dtype == torch.bfloat16


def test_quantization_reaches_the_experts(load, tiny, device, monkeypatch):
    from paged_inference_engine.ops.interface import ops_for

    ops, code, stacks = ops_for(device), "fp8" if device == "cuda" else "int8", []
    prepare = ops.prepare
    monkeypatch.setattr(
        ops, "prepare", lambda *args: (stacks.append((args[0].codes.dim(), args[1])), prepare(*args))[1]
    )
    load(tiny("mixtral"), quantization=code, dtype="auto")
    last_layer = "float" if code == "fp8" else code
    assert [code for dims, code in stacks if dims == 3] == [code, code, last_layer, last_layer]


@pytest.mark.parametrize(("family", "weight"), [("qwen2", "proj.bias"), ("qwen3", "norm.weight")])
def test_int8_kv_bears_a_huge_key_channel(load, edited, family, weight):
    """The channel's pair is 60 times larger in K and as much smaller in Q, as training tends to leave it."""
    path = edited(family) / "model.safetensors"
    weights = load_file(path)
    for layer in range(2):
        at, half = f"model.layers.{layer}.self_attn", 8 if family == "qwen2" else 16
        weights[f"{at}.k_{weight}"][half - 1 :: half] = 200 if family == "qwen2" else 60
        for name in {weight, weight.replace("bias", "weight")}:
            weights[f"{at}.q_{name}"][half - 1 :: half] /= 60
    save_file(weights, path, {"format": "pt"})
    engine, model = load(path.parent, kv_cache_dtype="int8"), oracle(path.parent)
    assert_logprobs_match(engine, model, 0.3)
    assert typical_error(engine, model) > ROUNDING


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
@pytest.mark.parametrize("value", [torch.inf, 1e7, 1e37])
def test_a_request_that_overflows_harms_no_other(load, edited, kv_cache_dtype, value):
    """Only token 9 has the channel that K and V read with this weight."""
    path = edited() / "model.safetensors"
    weights = load_file(path)
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][9, 0] = 1
    for name in "kv" if value < torch.inf else "":
        weights[f"model.layers.0.self_attn.{name}_proj.weight"][:, 0] = value
    save_file(weights, path)
    engine = load(path.parent, kv_cache_dtype=kv_cache_dtype)
    if value == torch.inf:
        poisoned(engine, 9)
    before = generate(engine, [[5, 6, 7]])
    assert len(before[0]) == 12
    generate(engine, [[5] * 8 + [9] * 4], max_tokens=2, may_fail=True)
    assert generate(engine, [[5, 6, 7]]) == before
