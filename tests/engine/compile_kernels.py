"""Launches every kernel at the sizes that are hardest to compile, for the given sm number and with no GPU.

    python -m tests.engine.compile_kernels compile 90 < /dev/null

It prints facts about each variant. With `list`, it only names them. Such a list as input spares it some (compiler.py).
"""

import sys
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from paged_inference_engine.ops import cuda
from paged_inference_engine.ops.cuda import copy
from paged_inference_engine.ops.cuda.attention import cudnn
from paged_inference_engine.ops.cuda.experts import tilings as expert_tilings
from paged_inference_engine.ops.cuda.launch import launch
from paged_inference_engine.ops.cuda.matmul import tilings
from paged_inference_engine.ops.cuda.matmul.epilogue import result_in
from paged_inference_engine.ops.cuda.matmul.kernels import multiply
from paged_inference_engine.ops.cuda.matmul.quantize import quantize_by_group
from paged_inference_engine.ops.cuda.pointwise import normalize_to_fp8
from paged_inference_engine.ops.records import Branch, DecodeRows, DraftSpans, Linear
from paged_inference_engine.ops.weight import Weight
from tests.engine import compiler
from tests.engine.kernel_cases import (
    adapt_case,
    attention_case,
    cudnn_case,
    delta_case,
    drafts_case,
    expanding,
    experts_case,
    held_by_a_rank,
    in_whole_blocks,
    ints,
    latent_case,
    mamba_case,
    norm,
    pick_case,
    prepared,
    quantized,
    sigmoid_case,
    ungated,
)

BF16 = torch.bfloat16


def main(task, arch):
    compiler.pretend(arch)
    if task == "list":
        compiler.list_variants()
    else:
        compiler.compile_variants(arch, of_twin=set(sys.stdin.read().splitlines()))
    with compiler.WithoutValues():
        launch_all(arch)


def launch_all(arch):
    attention()
    if arch == 90:
        long_chunks()
    if arch == 89:  # It has the least shared memory, and this is the largest tile of drafts.
        cuda.attend(*drafts_case(cuda, torch.float32, 16, 2, 256, [(9, 5)]))
    windows()
    latents()
    if arch == 90:  # Elsewhere, a tile holds the 20 heads of only one token.
        latents_with_drafts()
    if arch in (89, 90):
        images()
    towers()
    deltas()
    mambas(arch)
    products(arch)
    formats()
    adapters()
    tokens()
    experts(arch)
    candidates()
    sigmoid_routing()
    if arch in (89, 90):  # These have the least shared memory, and the largest tiles.
        ungated_experts(arch)
    if arch == 90:
        whole_experts()
    if arch != 90:  # There it fits in any case, but spills registers.
        many_experts()


def attention():
    """The widest tiles: heads of 128 and 256 in 16 bits, and of 128 in 32."""
    cuda.attend(*attention_case(cuda, BF16, 16, 8, 128, 64, [9], extras="norm"))
    cuda.attend(*attention_case(cuda, BF16, 16, 8, 128, 64, [9] * 8, int8=True))
    for dim in (64, 128):
        cuda.attend(*attention_case(cuda, BF16, 32, 8, dim, 64, [9], [(0, 9)]))
    cuda.attend(*attention_case(cuda, BF16, 7, 1, 256, 64, [9], [(0, 9)], window=8, int8=True))
    cuda.attend(*attention_case(cuda, torch.float32, 2, 2, 128, 256, [9], [(0, 9)], turned=0))
    for dim in (64, 128):  # a batch of decodes alone, where serving spends most of its time
        cuda.attend(*attention_case(cuda, BF16, 32, 8, dim, 64, [9] * 8))
    cuda.attend(*attention_case(cuda, BF16, 32, 8, 128, 64, [9] * 40))
    cuda.attend(*attention_case(cuda, BF16, 16, 4, 256, 64, [9]))
    cuda.attend(*drafts_case(cuda, BF16, 24, 4, 256, [(9, 5)], extras="norm gates"))
    cuda.attend(*drafts_case(cuda, BF16, 16, 2, 256, [(9, 5)], extras="norm gates"))  # the largest tile
    cuda.attend(*drafts_case(cuda, BF16, 32, 8, 128, [(9, 16)], looks_ahead=True))
    cuda.attend(*attention_case(cuda, BF16, 4, 4, 96, 64, [9], [(0, 9)], extras="scales"))


def windows():
    cuda.attend(*attention_case(cuda, BF16, 16, 2, 512, 64, [9], [(0, 9)], extras="norm values long-tiles"))
    cuda.attend(*attention_case(cuda, BF16, 64, 8, 64, 64, [9], [(0, 9)], window=128, extras="spread sinks"))


def latents():
    """GLM-4.7-Flash's sizes."""
    sizes = {"heads": 20, "latent": 512, "rope": 64, "plain": 192, "value": 256, "block": 64}
    case = latent_case(BF16, **sizes, decodes=[(9, 1)], chunks=[(0, 9)])
    cuda.attend_to_latents(*case)
    cuda.attend_to_latents(*expanding(case, least_rows=9, piece_length=64))


def latents_with_drafts():
    """GLM-4.7-Flash drafts by default, and then its decodes take the tile of 64 queries."""
    *case, batch = latent_case(BF16, heads=20, latent=512, rope=64, plain=192, value=256, block=64, decodes=[(9, 3)])
    cuda.attend_to_latents(*case, replace(batch, draft_spans=DraftSpans(ahead=ints([0, 1, 2, 0]), longest=3)))


def images():
    """Gemma's window, in which rows look ahead, and Qwen3-VL's shifted RoPE."""
    cuda.attend(*attention_case(cuda, BF16, 16, 8, 256, 64, [], [(0, 9)], window=1024, extras="norm spread ahead"))
    cuda.attend(*attention_case(cuda, BF16, 32, 8, 128, 64, [9], [(0, 9)], extras="norm shifts"))


def towers():
    qkv = torch.empty(1, 200, 3, 16, 72, dtype=BF16)
    cuda.rotate_patches(qkv, *torch.empty(2, 200, 1, 36))
    cuda.attend_to_patches(qkv, range(200), 0.1)


def long_chunks():
    cudnn.cudnn_attention = lambda rows, *_, causal: cudnn.Attended(rows, rows[:, :, 0].T.float())  # needs a GPU
    for sizes in (32, 8, 128), (16, 4, 256):
        cuda.attend(*cudnn_case(cuda, BF16, *sizes, [(3072, 1040)]))


def deltas():
    cuda.delta_rule(*delta_case(BF16, 16, 32, 128, [(9, 9, 1)], [(0, 9)], interval=2, slab_rows=256))
    for spans in 1, 5:  # Many spans keep to fewer registers, so that more programs run at once.
        cuda.delta_rule(*delta_case(BF16, 16, 32, 128, [(9, 9, 4)] * spans, drafts=3, interval=2, slab_rows=256))
    cuda.attend(*attention_case(cuda, BF16, 16, 4, 256, 64, [9], [(0, 9)], turned=64, extras="norm gates"))


def mambas(arch):
    """Nemotron 3 Nano's sizes, and on sm_90 also heads that are no power of two, in one wide group, and float16."""
    spans = {"decodes": [(9, 9, 1)], "chunks": [(0, 9)], "interval": 2, "slab_rows": 64}
    cuda.selective_scan(*mamba_case(BF16, groups=8, heads=64, head_dim=64, state_size=128, **spans))
    if arch == 90:
        cuda.selective_scan(*mamba_case(BF16, groups=1, heads=96, head_dim=80, state_size=128, **spans))
        cuda.selective_scan(*mamba_case(torch.float16, 8, 64, 64, 128, chunks=[(0, 9)], interval=2, slab_rows=64))


def products(arch):
    before, wide = norm(4096, BF16), torch.zeros(8192, 4096, dtype=BF16)
    layer, biased = prepared(Linear(wide), cuda), prepared(Linear(wide, wide.view(-1)[:8192]), cuda)
    for rows in (1, 8, 32, 64, 128, 256, 512):  # on sm_90, each tiling
        cuda.linear(wide[:rows], layer, norm=before, activation="swiglu")
    for outputs in (4096, 6144):
        cuda.linear(wide[:64], prepared(Linear(wide[:outputs]), cuda))
    longest = prepared(Linear(torch.zeros(4096, 14336, dtype=BF16)), cuda)  # it needs nearly every register
    cuda.linear(longest.weight.codes[:1], longest, add_to=wide[:1])
    cuda.linear(wide[:1], Linear(layer.weight, more=(layer.weight,)), norm=before)  # two GEMVs, side by side
    cuda.linear(wide[:8], layer)
    cuda.linear(wide[:8], prepared(Linear(wide[:4096]), cuda), add_to=wide[:8])  # these two take the most memory
    cuda.linear(wide[:256], biased, norm=before, activation="gelu")
    cuda.linear(wide[:640], prepared(Linear(wide[:1024], scale=0.5), cuda), norm=before)  # left to cuBLAS everywhere
    cuda.add_branches(wide[:8], Branch(wide[:8], before), Branch(wide[:8], before), before, 0.5)
    if arch >= 89:
        normalize_to_fp8(wide[:64], before)
        quantize_by_group(wide[:6], norm=before)
        quantize_by_group(wide[:6], gate="swiglu")
        cuda.linear(wide[:1], prepared(Linear(wide[:64]), cuda, "fp8"), norm=before, activation="swiglu")


def formats():
    x, mixture = experts_case(BF16, 1, count=8, chosen=2, hidden=512, width=512)
    for kind, sizes in ("int4", (1, 16, 64, 128, 256, 2048)), ("nvfp4", (1, 16)), ("fp8-blocks", (1, 16, 64, 128)):
        layer = prepared(Linear(quantized(kind, 256, 4096)), cuda)
        for rows in sizes:
            cuda.linear(torch.zeros(rows, 4096, dtype=BF16), layer, activation="swiglu")
    wide_x, wide = experts_case(BF16, 1, count=16, chosen=8, hidden=4096, width=256)
    wide = replace(wide, up=quantized("fp8-blocks", 16, 512, 4096), down=quantized("fp8-blocks", 16, 4096, 256))
    cuda.moe(wide_x, prepared(wide, cuda), norm=norm(4096, BF16), slots=None, add_to=None)
    for draw in partial(quantized, "mxfp4"), partial(quantized, "fp8-blocks"), in_whole_blocks:
        packed = replace(mixture, up=draw(8, 1024, 512), down=draw(8, 512, 512))
        for rows in 1, 16, 512:
            cuda.moe(x.repeat(rows, 1), prepared(packed, cuda), norm=norm(512, BF16), slots=None, add_to=None)


def candidates():
    """Every way that timing can choose for a gated product, but for how many programs split its inputs."""
    y = torch.zeros(128, 128, dtype=BF16)
    for weight in Weight(torch.zeros(256, 8192, dtype=BF16)), in_whole_blocks(256, 8192), quantized("int4", 256, 8192):
        matrix = cuda.prepare(weight, "float")
        for rows in 1, 16, 64, 128:
            x = torch.zeros(rows, 8192, dtype=BF16)
            for way in tilings.candidates(tilings.Product(matrix, rows, 8192, BF16, has_activation=True)):
                if way.splits == 1 and way != tilings.CUBLAS:
                    multiply(x, matrix, norm(8192, BF16), result_in(y[:rows], activation="swiglu"), way)


def adapters():
    for rows, rank in (16, 16), (512, 16), (512, 64), (512, 512):
        x, layer, each = adapt_case(BF16, rows, 4096, [1024, 1024], count=8, rank=rank)
        cuda.adapted(x, prepared(layer, cuda), each, activation="swiglu", add_to=None)
    cuda.attend(*attention_case(cuda, torch.float16, 12, 12, 32, 64, [], [(0, 9)], turned=0, extras="encoder"))


def tokens():
    logits, table, decode_rows = pick_case(151936, [(1, 0, 1, 0)], BF16)
    cuda.append(table, decode_rows, cuda.pick(logits, table, decode_rows, filtered=True))
    cuda.rescore(logits, torch.empty(1, 4096, dtype=BF16), torch.empty(151936, 4096, dtype=BF16))
    cuda.propose(table, DecodeRows(ints([0]), ints([1])))
    cuda.locate(table, ints([0]), ints([0]), decode_rows)
    launch(copy._copy_words, grid=(1,), source=ints([0]), target=ints([0]), count=1)


def experts(arch):
    def moe(dtype, code, sizes):
        x, mixture = experts_case(dtype, 1, count=128, chosen=8, hidden=512, width=256)
        for rows in sizes:
            slots, rows = ints([0] * rows), x.repeat(rows, 1)
            cuda.moe(rows, prepared(mixture, cuda, code), norm=norm(512, dtype), slots=slots, add_to=rows)

    moe(BF16, "float", (1, 16, 256, 1024, 4096))  # each tiling
    moe(torch.float32, "float", (16,))
    with patch.object(expert_tilings, "fastest", lambda _, candidates: candidates()[-1]):
        moe(BF16, "float", (1,))
    if arch >= 89:
        moe(BF16, "fp8", (1, 16, 4096))


def sigmoid_routing():
    """GLM-4.7's experts, which have a shared one, and then groups."""
    for routing in {"count": 161}, {"count": 257, "groups": 8, "chosen_groups": 4}:
        x, mixture = sigmoid_case(BF16, 1, chosen=8, hidden=512, width=256, shared=1, **routing)
        for rows in 1, 16:
            cuda.moe(x.repeat(rows, 1), prepared(mixture, cuda), norm=norm(512, BF16), slots=None, add_to=None)


def ungated_experts(arch):
    """Nemotron's experts, with a float32 router and a narrower space of their own."""
    x, mixture = sigmoid_case(BF16, 1, count=128, chosen=6, hidden=1024, width=256)
    mixture = prepared(ungated(replace(mixture, router=mixture.router.float()), latent=512), cuda)
    for rows in (1, 1024) if arch == 90 else (1024,):
        latent = x.new_zeros(rows, 512)
        cuda.moe(x.repeat(rows, 1), mixture, norm=norm(1024, BF16), slots=None, add_to=None, latent=latent)


def whole_experts():
    """The second rank of four, under expert parallelism."""
    x, mixture = experts_case(BF16, 1, count=32, chosen=4, hidden=512, width=256)
    mixture = prepared(held_by_a_rank(mixture, range(8, 16)), cuda)
    for rows in 1, 16:
        cuda.moe(x.repeat(rows, 1), mixture, norm=norm(512, BF16), slots=None, add_to=None)


def many_experts():
    """Qwen3-Next's 512, for a prompt. Routing's usual run of rows would outgrow a small card's shared memory."""
    x, mixture = experts_case(BF16, 1, count=513, chosen=10, hidden=1024, width=128, shared=1)
    cuda.moe(x.repeat(4096, 1), prepared(mixture, cuda), norm=norm(1024, BF16), slots=None, add_to=None)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
