"""What only a GPU can show: graphs, dependent launch, warm-up and memory, on full-size shapes."""

import random
from itertools import product

import pytest
import torch

from paged.bench.shapes import SHAPES, mtp_keys, write_shape
from paged_inference_engine import Engine, EngineConfig, Request, Sampling
from tests.engine.driving import prompt, run, values

pytestmark = pytest.mark.usefixtures("gpu_only", "memory_returned")
PACKED_OR_WINDOWED = ["llama-3.1-8b-int4", "qwen3.5-35b-a3b-fp8", "gpt-oss-20b", "gemma-4-26b-a4b"]
LATENT_OR_MAMBA = ["glm-4.7-flash", "nemotron-3-nano"]
HEADS = {
    "eagle3": {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": 32000,
        "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
    },
    "dflash": {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": 2,
        "block_size": 16,
        "dflash_config": {"mask_token_id": 5, "target_layer_ids": [0, 3]},
    },
}


@pytest.fixture
def shaped(tmp_path):
    def load(shape, config=(), draft=None, **settings):
        changes = dict(config)
        if kinds := SHAPES[shape].get("layer_types"):  # they end in one of each kind
            changes["layer_types"] = kinds[-changes.get("num_hidden_layers", 0) :]
        if "hybrid_override_pattern" in SHAPES[shape]:  # Each of its layers has only one part.
            changes |= {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4}
        folder = write_shape(shape, tmp_path, **changes)
        return Engine.load(folder, EngineConfig(**{"load_format": "dummy", "num_blocks": 1000} | settings), draft=draft)

    return load


@pytest.mark.parametrize("shape", ["qwen3-0.6b", "llama-3.2-1b", "qwen3-30b-a3b", "qwen3.5-9b", *PACKED_OR_WINDOWED])
@pytest.mark.parametrize("streams", [1, 5, 40])
def test_fused_decodes_equal_the_same_tokens_run_as_a_prompt(shaped, shape, streams):
    """The prompt takes none of the small-batch path: cuBLAS, the chunk kernel and a separate KV store."""
    layers = {} if shape in ("qwen3-0.6b", "llama-3.2-1b") else {"num_hidden_layers": 4}
    engine = shaped(shape, layers, enable_prefix_caching=False, warmup=False)
    prompts = [prompt(100, seed) for seed in range(streams)]
    sampling = {"max_tokens": 200, "logprobs": 0, "temperature": 1.0, "seed": 0}
    decoded = run(engine, prompts, **sampling)
    assert run(engine, prompts, **sampling) == decoded  # a race would not repeat to the last bit
    whole = [given + update.tokens for given, update in zip(prompts, decoded, strict=True)]
    for update, scored in zip(decoded, run(engine, whole, score_from=100, max_tokens=0), strict=True):
        torch.testing.assert_close(values(update), values(scored), atol=0.2, rtol=0)
        assert (values(update) - values(scored)).abs().mean() < 0.04


FEATURES = {"kv_cache_dtype": "int8", "quantization": "fp8", "speculative_tokens": 4, "max_num_seqs": 16}


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        *product(["qwen3-0.6b", "qwen3-30b-a3b", "qwen3.5-9b"], [{}, FEATURES]),
        *product(PACKED_OR_WINDOWED + LATENT_OR_MAMBA, [{}]),
    ],
)
def test_nothing_compiles_after_warm_up(shaped, monkeypatch, shape, settings):
    import triton

    small = {"num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": 5003, "hidden_size": 768}
    engine = shaped(shape, small, **settings)
    compiled, rng = [], random.Random(0)
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"])
    )
    options = [{}, {"top_p": 0.5}, {"temperature": 0}, {"logprobs": 3}, {"presence_penalty": 1}, {"min_tokens": 2}]
    for count in (1, 1, 1, 2, 3, 9, 17, 33, 300):
        for n in range(count):
            sampling = Sampling(max_tokens=rng.randint(2, 40), **rng.choice(options))
            tokens = prompt(rng.choice([1, 2, 16, 65, 700, 3000]), rng.random())
            engine.add(Request(str(n), tokens, sampling, score_from=rng.choice([None, None, 1])))
        assert [update.error for update in engine.run_until_done().values()] == [None] * count
    assert compiled == []


@pytest.mark.parametrize(
    ("shape", "config"),
    [
        ("qwen3-0.6b", {}),
        ("qwen3-30b-a3b", {"num_hidden_layers": 4}),
        ("qwen3.5-9b", {"num_hidden_layers": 4, "max_position_embeddings": 8192}),
        ("qwen3.5-35b-a3b-fp8", {"num_hidden_layers": 4, "max_position_embeddings": 8192}),
    ],
    ids=["dense", "experts", "states", "long-steps"],
)
def test_the_largest_batch_stays_inside_the_memory_share(shaped, shape, config):
    engine = shaped(shape, config, num_blocks=None, gpu_memory_utilization=0.2)
    heavy = {"logprobs": 20, "repetition_penalty": 1.1, "top_p": 0.9, "temperature": 1.0, "max_tokens": 20}
    run(engine, [prompt(100 + seed, seed) for seed in range(256)], score_from=1, **heavy)
    run(engine, [prompt(8000, seed) for seed in range(2)], score_from=1, **heavy)
    free, total = torch.cuda.mem_get_info()  # torch's allocator keeps what it took, so this is the peak
    assert 0.15 < 1 - free / total <= 0.2


def test_the_largest_batch_of_drafts_stays_inside_the_memory_share(shaped):
    config = {"num_hidden_layers": 4, "max_position_embeddings": 8192, "mtp_num_hidden_layers": 1}
    engine = shaped("qwen3.5-9b", config, num_blocks=None, gpu_memory_utilization=0.3, speculative_tokens=7)
    heavy = {"logprobs": 20, "repetition_penalty": 1.1, "top_p": 0.9, "temperature": 1.0, "max_tokens": 20}
    run(engine, [prompt(100 + seed, seed) for seed in range(256)] + [prompt(8000)], **heavy)
    free, total = torch.cuda.mem_get_info()
    assert engine.info.drafter == "mtp" and 0.25 < 1 - free / total <= 0.3


@pytest.mark.parametrize(
    ("shape", "method"),
    [("qwen3.5-9b", "mtp"), ("glm-4.7-flash", "mtp"), ("qwen3-8b", "eagle3"), ("qwen3-8b", "dflash")],
)
def test_drafts_in_graphs_score_as_a_prompt_does_and_compile_nothing(shaped, tmp_path, monkeypatch, shape, method):
    """The engine chooses its own counts. At this temperature the noise decides, so that random heads are right."""
    import triton

    head = None
    if method != "mtp":
        head = write_shape(shape, tmp_path / "head", **HEADS[method])
    engine = shaped(shape, {"num_hidden_layers": 4} | mtp_keys(shape), draft=head)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"])
    )
    for streams in 1, 5, 40:
        prompts = [prompt(100 + 70 * seed, seed) for seed in range(streams)]
        decoded = run(engine, prompts, max_tokens=100, logprobs=0, temperature=1000.0, presence_penalty=1.5)
        for given, update in zip(prompts, decoded, strict=True):
            (scored,) = run(engine, [given + update.tokens], score_from=len(given), max_tokens=0)
            assert (values(update) - values(scored)).abs().mean() < 0.04
    assert engine.info.drafter == method and engine.stats().accepted_tokens > 0
    assert compiled == []


def test_random_weights_route_evenly_in_every_layer(shaped, monkeypatch):
    """Or the benchmark would read fewer experts than a trained model does."""
    from paged_inference_engine.ops.cuda.experts import dispatch as experts

    chosen, route = [], experts._route

    def keeping_choices(*arguments):
        choices, groups = route(*arguments)
        chosen.append(choices.experts)  # a graph's replays write to the same tensors
        return choices, groups

    monkeypatch.setattr(experts, "_route", keeping_choices)
    engine = shaped("qwen3-30b-a3b", {"moe_intermediate_size": 64}, warmup=False)
    run(engine, [prompt(100, seed) for seed in range(16)], max_tokens=100, temperature=0.6)
    distinct = torch.tensor([len(pairs.unique()) for pairs in chosen[-48:]], dtype=torch.float32)
    even = 128 * (1 - (1 - 8 / 128) ** 16)
    print("distinct experts", distinct.mean().item(), "of an even", even)
    assert {len(pairs) for pairs in chosen[-48:]} == {16 * 8}
    assert distinct.min() > 0.8 * even
    assert distinct.mean() > 0.97 * even


@pytest.mark.parametrize("shape", ["llama-3.2-1b", "qwen3-0.6b", "qwen3.5-9b"])
def test_cudnn_and_shared_tiles_change_no_result_and_compile_nothing(shaped, monkeypatch, shape):
    """Long prompts beside decodes that share one, then a short turn. For comparison our kernels read it all."""
    import triton

    from paged_inference_engine.run import layout

    config = {"num_hidden_layers": 4, "full_attention_interval": 2, "vocab_size": 5003, "hidden_size": 768}
    engine, used = shaped(shape, config | {"max_position_embeddings": 32000}, num_blocks=2000), set()
    prompts = [prompt(9000) + prompt(20, seed) for seed in range(6)] + [prompt(30000, 7), prompt(30000, 7) + prompt(70)]
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **details: used.add(details["repr"]))
    begin = engine._runner._rank.begin

    def noting(step):
        if step.layout and step.layout.shape.cudnn:
            used.add("cudnn")
        if step.layout and step.layout.shape.fields(step.layout.data).shared_tiles.any():
            used.add("shared")
        return begin(step)

    monkeypatch.setattr(engine._runner._rank, "begin", noting)
    replies = run(engine, prompts, max_tokens=30, logprobs=0, temperature=1.0)
    assert used == {"cudnn", "shared"}
    monkeypatch.setattr(layout, "cudnn_chunks", lambda *_: [])
    monkeypatch.setattr(layout, "fill_shared", lambda *_: None)
    for tokens, reply in zip(prompts, replies, strict=True):
        (plain,) = run(engine, [tokens + reply.tokens], score_from=len(tokens), max_tokens=0, use_prefix_cache=False)
        assert (values(plain) - values(reply)).abs().mean() < 0.04


@pytest.mark.parametrize("aborted", [False, True])
def test_a_stream_gets_its_token_before_a_step_without_a_graph_starts(shaped, aborted):
    engine = shaped("qwen3-0.6b", {"num_hidden_layers": 4}, warmup=False, enable_prefix_caching=False)
    long, sampling = prompt(5000), Sampling(max_tokens=8, logprobs=0, ignore_eos=True)
    engine.add(Request("stream", prompt(10), Sampling(max_tokens=20, ignore_eos=True)))
    for _ in range(4):
        engine.step()
    engine.add(Request("long", long, sampling))
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert [update.id for update in engine.step() if update.tokens] == ["stream"]
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before  # so nothing has been launched
    if aborted:  # the saved step then runs in a slot that this request takes
        engine.abort("long")
        engine.add(Request("long", long := prompt(300, 1), sampling))
    done = engine.run_until_done()
    assert done["stream"].index + len(done["stream"].tokens) == 10 + 20
    (scored,) = run(engine, [long + done["long"].tokens], score_from=len(long), max_tokens=0)
    torch.testing.assert_close(values(scored), values(done["long"]), atol=0.2, rtol=0)


def test_a_32k_prompt_decodes_as_it_scores(shaped):
    config, tokens = {"max_position_embeddings": 33000}, prompt(32768)
    engine = shaped("llama-3.1-8b", config, num_blocks=520, warmup=False)
    (first,) = run(engine, [tokens], max_tokens=8, logprobs=0)
    (again,) = run(engine, [tokens + first.tokens], score_from=32768, max_tokens=0)
    assert again.cached == 32768 - 64
    torch.testing.assert_close(values(again), values(first), atol=0.2, rtol=0)
