"""Times one engine in a process of its own. Jobs arrive as JSON lines, and each is answered with the seconds it took.

It is run by path and imports only the engine that it times, so that a peer can live in another environment.
"""

import gc
import json
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paged_inference_engine.engine import Engine

Generate = Callable[[list[list[int]], list[int], dict[str, Any]], list[int]]  # returns the output lengths: 0 to embed
ROUTER = re.compile(r"\.((mlp|mixer|block_sparse_moe)\.gate|router|router\.proj)\.weight$")  # as vLLM names it
VLLM_METHODS = {"gemma4_assistant": "mtp", "dflash2": "dflash"}  # It names the others as we do.
SGLANG_SPARE = 16  # positions, since it refuses a request that comes near the end of its context
GAINS = "layernorm.weight", "q_norm.weight", "k_norm.weight", "layer_scalar", "router.scale"
LAYER_NORM = re.compile(r"layers\.\d+\.norm\.weight$")  # as Nemotron names it
BEFORE_ATTENTION = "qkv_proj.weight", "qkv_a_proj.weight", "q_b_proj.weight", "kv_b_proj.weight"


def paged(folder: str, config: dict[str, Any]) -> Generate:
    from paged_inference_engine import Engine, EngineConfig, Request, Sampling
    from paged_inference_engine.api import PoolingParams

    settings = {name: value for name, value in config.items() if name in EngineConfig.model_fields}
    engine = Engine.load(folder, EngineConfig(**settings), draft=config.get("draft"))
    if "acceptance" in config:
        engine.force_acceptance(config["acceptance"])
    if "kv_offloading_size" in config:
        attach_host_memory(engine, config["kv_offloading_size"])
    gc.freeze()  # as a worker does

    def generate(prompts: list[list[int]], lengths: list[int], sampling: dict[str, Any]) -> list[int]:
        for index, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
            options = Sampling(max_tokens=length, ignore_eos=True, **sampling)
            engine.add(Request(str(index), prompt, options, pooling=None if length else PoolingParams()))
        made = [0] * len(prompts)
        unfinished = len(prompts)
        while unfinished:  # As for the peers, the clock stops at the last token, whatever goes on in the background.
            for update in engine.step():
                made[int(update.id)] += len(update.tokens)
                unfinished -= bool(update.finish)
        return made

    return generate


def attach_host_memory(engine: "Engine", gib: float) -> None:
    """Gives our engine host memory for KV, as a server's supervisor would, and waits until that is pinned."""
    from paged.segments import make_segment, paths_of
    from paged_inference_engine import HostMemory

    segment = make_segment(int(gib * 2**30))
    engine.use_host_memory(HostMemory(own=paths_of([segment])[0], weights="benchmark"))
    os.close(segment)
    while engine.is_pinning:
        time.sleep(0.1)


class LikeOurWeights:
    """vLLM mixes this into its worker. Its own random weights are all tiny, and its int4 codes are left unset.

    So every token would choose the same experts, and weigh all positions equally. A card at its power limit also
    multiplies equal numbers faster than varied ones. This draws what decides those things as ours are drawn.
    """

    def redraw_weights(self: Any) -> None:
        model = self.model_runner.get_model()
        for name, weight in (dict(model.named_parameters()) | dict(model.named_buffers())).items():
            if name.endswith(("embed_tokens.weight", ".embedding.weight")):  # these outweigh the layers
                weight.data.normal_()
            elif name.endswith(GAINS) or LAYER_NORM.search(name):
                weight.data.fill_(1)
            elif name.endswith("e_score_correction_bias"):
                weight.data.zero_()
            elif ROUTER.search(name) or (name.endswith(BEFORE_ATTENTION) and weight.itemsize > 1):
                weight.data.normal_(std=weight.shape[1] ** -0.5)
            elif name.endswith("weight_packed"):
                weight.data.random_(-(2**31), 2**31)
            elif name.endswith("weight") and weight.is_floating_point() and weight.itemsize == 1:  # FP8 codes
                weight.data.copy_(weight.data.float().normal_())


def vllm(folder: str, config: dict[str, Any]) -> Generate:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    from vllm import LLM, SamplingParams

    alike = {name: config[name] for name in ("dtype", "load_format", "quantization", "tensor_parallel_size")}
    alike |= {"max_model_len": config["max_model_len"]}
    alike |= config.get("vllm_options", {})
    if "acceptance" in config:
        alike["speculative_config"] = alike.get("speculative_config", {}) | {
            "method": VLLM_METHODS.get(config["draft_method"], config["draft_method"]),
            "model": config["draft"],
            "num_speculative_tokens": config["speculative_tokens"],
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_length": config["acceptance"],
        }
    sys.path.append(str(Path(__file__).parent))  # vLLM's worker imports this file, and inherits the path
    no_tokenizer = not Path(folder, "tokenizer.json").exists()
    llm = LLM(folder, skip_tokenizer_init=no_tokenizer, worker_extension_cls="contender.LikeOurWeights", **alike)
    if config["load_format"] == "dummy":
        llm.collective_rpc("redraw_weights")

    def generate(prompts: list[list[int]], lengths: list[int], sampling: dict[str, Any]) -> list[int]:
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        if not any(lengths):
            return [0 for _ in llm.embed(inputs, use_tqdm=False)]
        params = [SamplingParams(max_tokens=n, ignore_eos=True, detokenize=False, **sampling) for n in lengths]
        done = llm.generate(inputs, params, use_tqdm=False)
        return [len(result.outputs[0].token_ids) for result in done]

    return generate


def sglang(folder: str, config: dict[str, Any]) -> Generate:
    from sglang import Engine

    alike = {name: config[name] for name in ("dtype", "load_format", "quantization")}
    alike |= {"tp_size": config["tensor_parallel_size"], "context_length": config["max_model_len"] + SGLANG_SPARE}
    shape = json.loads(Path(folder, "config.json").read_text("utf-8"))
    routes_at_random = config["load_format"] == "dummy" and any("experts" in key for key in shape)
    if routes_at_random and shape["model_type"] != "qwen3_moe":
        sys.exit("with random weights, SGLang's routing can be evened out only for Qwen3's experts")
    engine = Engine(model_path=folder, skip_tokenizer_init=True, **alike)
    if routes_at_random:
        engine.begin_weight_update()
        is_updated, reason = engine.update_weights_from_tensor(even_routing(shape))
        engine.end_weight_update()
        if not is_updated:
            sys.exit(reason)

    def generate(prompts: list[list[int]], lengths: list[int], sampling: dict[str, Any]) -> list[int]:
        params = [{"max_new_tokens": length, "ignore_eos": True} | sampling for length in lengths]
        done = engine.generate(input_ids=prompts, sampling_params=params)
        return [result["meta_info"]["completion_tokens"] for result in done]

    return generate


def even_routing(shape: dict[str, Any]) -> list[tuple[str, Any]]:
    """Weights by their names in a Qwen3 checkpoint. Without them, SGLang's tokens would all choose the same experts."""
    import torch

    hidden = shape["hidden_size"]
    with torch.device("cuda"):
        weights = {"model.embed_tokens.weight": torch.randn(shape["vocab_size"], hidden, dtype=torch.bfloat16)}
        for layer in range(shape["num_hidden_layers"]):
            weights[f"model.layers.{layer}.mlp.gate.weight"] = torch.randn(shape["num_experts"], hidden) / hidden**0.5
            weights[f"model.layers.{layer}.post_attention_layernorm.weight"] = torch.ones(hidden)
    return list(weights.items())


def transformers(folder: str, config: dict[str, Any]) -> Generate:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    dtype = getattr(torch, config["dtype"])
    if config["load_format"] == "dummy":
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.to(config["device"]).eval()

    def generate(prompts: list[list[int]], lengths: list[int], sampling: dict[str, Any]) -> list[int]:
        """One padded batch, which runs for as long as its longest request."""
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=config["device"])
        options = {"do_sample": True, "top_k": 0} | sampling if sampling["temperature"] else {"do_sample": False}
        out = model.generate(
            ids, attention_mask=ids != 0, max_new_tokens=max(lengths), eos_token_id=None, pad_token_id=0, **options
        ).cpu()
        return [min(length, out.shape[1] - width) for length in lengths]

    return generate


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the engine prints is no answer
    os.register_at_fork(after_in_child=answers.close)  # or a child that outlived this process would hide its death
    name, folder, config = json.loads(sys.stdin.readline())
    generate = {"paged": paged, "vllm": vllm, "sglang": sglang, "transformers": transformers}[name](folder, config)
    for line in sys.stdin:
        prompts, lengths, sampling = json.loads(line)
        start = time.perf_counter()
        made = generate(prompts, lengths, sampling)
        seconds = time.perf_counter() - start
        if made != lengths:
            sys.exit(f"{name} made {sum(made)} tokens, not {sum(lengths)}: is the context long enough?")
        print(f"seconds={seconds}", file=answers, flush=True)


if __name__ == "__main__":
    main()
