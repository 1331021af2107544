"""Measures what a sleep frees and how long waking takes, and checks an update of the weights against a fresh start.

python -m benchmarks.sleep llama-3.1-8b [flags of paged serve]

It takes a Llama shape, and writes a checkpoint of that size to the temp folder.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pynvml
import torch
from safetensors.torch import save_file

from paged.bench.shapes import SHAPES, write_shape, write_tokenizer
from tests.servers import Server, bearer
from tests.system.keeping import with_standbys

KEY = "benchmark"
GIB = 2**30
PROMPT = list(range(1000, 1200))


def write_checkpoint(shape, folder):
    """Saves random weights under Llama's names, with a file for each layer."""
    config = SHAPES[shape]
    hidden = config["hidden_size"]
    width = config["intermediate_size"]
    kv_width = config["num_key_value_heads"] * config["head_dim"]
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv_width, hidden),
        "self_attn.v_proj": (kv_width, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    shards = [{"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}]
    if not config["tie_word_embeddings"]:
        shards.append({"lm_head": (config["vocab_size"], hidden)})
    for index in range(config["num_hidden_layers"]):
        shards.append({f"model.layers.{index}.{name}": size for name, size in layer.items()})

    def write_shard(index):
        generator = torch.Generator().manual_seed(index)
        tensors = {}
        for name, size in shards[index].items():
            mean, spread = (0, size[1] ** -0.5) if len(size) > 1 else (1, 0.02)
            tensors[f"{name}.weight"] = torch.empty(size).normal_(mean, spread, generator=generator).bfloat16()
        save_file(tensors, folder / f"{index}.safetensors")
        return dict.fromkeys(tensors, f"{index}.safetensors")

    weight_map = {}
    with ThreadPoolExecutor(8) as threads:
        for names in threads.map(write_shard, range(len(shards))):
            weight_map |= names
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def gib_in_use(server):
    """Counts what the driver charges to the server's processes, or the whole card if it does not know their ids."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return float("nan")
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    pids = {child.pid for child in server.process.children(recursive=True)}
    own = [each.usedGpuMemory for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card) if each.pid in pids]
    if own and all(own):
        return sum(own) / GIB
    print("(counting the whole card)")
    return pynvml.nvmlDeviceGetMemoryInfo(card).used / GIB


def timed_post(server, path, **body):
    started = time.perf_counter()
    reply = httpx.post(server.url + path, json=body, headers=bearer(KEY), timeout=None, trust_env=False)
    assert reply.is_success, reply.text
    return time.perf_counter() - started


def logprobs(server):
    body = {"prompt": PROMPT, "max_tokens": 16, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    return torch.tensor(server.post("/v1/completions", **body).json()["choices"][0]["logprobs"]["token_logprobs"])


def distance(ours, theirs):
    return f"{(ours - theirs).abs().max():.2g}"


def start(folder, flags):
    server = Server("serve", folder, "--admin-key", KEY, *flags, env={"OMP_NUM_THREADS": str(psutil.cpu_count())})
    server.wait_for(server.ready_workers, 600)
    return server


def measure_sleep(server, level, wanted):
    awake = gib_in_use(server)
    sleep_seconds = timed_post(server, f"/sleep?level={level}")
    asleep = gib_in_use(server)
    wake_seconds = timed_post(server, "/wake_up")
    moved = distance(logprobs(server), wanted)
    print(
        f"level {level}: {awake:.1f} GiB awake, {asleep:.1f} GiB asleep ({1 - asleep / awake:.1%} freed); "
        f"sleep {sleep_seconds:.2f} s, wake {wake_seconds:.2f} s; logprobs moved by {moved}",
        flush=True,
    )


def measure_takeover(server, wanted):
    (worker,) = with_standbys(server)
    started = time.perf_counter()
    psutil.Process(worker["pid"]).kill()
    moved = distance(logprobs(server), wanted)
    print(f"the standby answered {time.perf_counter() - started:.2f} s after a kill; logprobs moved by {moved}")
    measure_sleep(server, 1, wanted)


def main(shape, *flags):
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(1) as thread:
        folder = write_shape(shape, Path(name))
        write_tokenizer(folder, SHAPES[shape]["vocab_size"])
        trained = write_shape(shape, folder / "trained")
        writing = thread.submit(write_checkpoint, shape, trained)
        with start(folder, ["--load-format", "dummy", *flags]) as server:
            before = logprobs(server)
            writing.result()
            for level in 1, 1:  # The first sleep also pins the host's memory.
                measure_sleep(server, level, before)
            seconds = timed_post(server, "/update_weights_from_disk", model_path=str(trained))
            updated = logprobs(server)
            print(f"update: {seconds:.2f} s; logprobs moved by {distance(updated, before)}", flush=True)
            measure_sleep(server, 2, updated)
            if "--standby" in flags:
                measure_takeover(server, updated)
            workers = server.process.children(recursive=True)
        psutil.wait_procs(workers)
        with start(trained, ["--tokenizer", folder, *flags]) as server:
            print(f"a fresh start on the new weights differs from the update by {distance(logprobs(server), updated)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
