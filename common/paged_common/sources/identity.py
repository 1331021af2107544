"""Which model a folder holds: whether a frontend can use a worker at all, and whether two workers answer alike."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from paged_inference_engine.api import EngineConfig
from paged_inference_engine.files.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from paged_inference_engine.files.decision_head import find_head
from paged_inference_engine.files.json_files import Json, read_optional
from paged_inference_engine.files.shards import shard_paths
from paged_inference_engine.files.task import Classifier, Embedder, Task, TokenScorer, read_task

from .config_overrides import language_config

# Keys of config.json. Any other may differ between a frontend and its workers.
ARCHITECTURE = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "n_embd", "n_layer", "n_head"),
)
POSITIONS = ("rope_theta", "rope_scaling", "rope_parameters", "sliding_window")  # the same tensors, other answers
SCALING = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")  # likewise, of adapter_config.json
SAMPLE_BYTES = 512  # from the middle of each tensor. Training changes nearly every value of a tensor that it touches


def traits(folder: Path) -> dict[str, str]:
    """The vocabulary and the architecture, wherever the files lie and whichever library saved them."""
    config = _language_config(folder)
    stated = {key: str(config[key]).removesuffix(".0") for key in ARCHITECTURE if config.get(key) is not None}
    head, pooling = "Clef" if find_head(folder) else "none", _describe(read_task(folder))
    return {"tokenizer.json": _digest(_vocabulary(folder)), "decision head": head, "pooling": pooling} | stated


def differing(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    """A key that only one side states is a default that a later library has spelt out."""
    return [name for name, value in ours.items() if theirs.get(name, value) != value]


def weights_identity(folder: Path, engine: EngineConfig) -> str:
    """From a sample of every tensor, however they are split into files. Call it once the engine has loaded them."""
    config = _language_config(folder)
    usage = json.dumps([engine.quantization, *(config.get(key) for key in POSITIONS)], sort_keys=True).encode()
    if engine.load_format == "dummy":
        return f"fp_{_digest(usage)}"
    head, task = find_head(folder), read_task(folder)
    dense = [step.weights for step in task.dense] if isinstance(task, Embedder) else []
    files = [*shard_paths(folder), *([head.weights] if head else []), *dense]
    return f"fp_{_digest(usage + b''.join(sorted(sample for path in files for sample in _samples(path))))}"


def adapter_identity(folder: Path) -> str:
    """As `weights_identity`, for a LoRA adapter."""
    config = read_optional(folder / ADAPTER_CONFIG)
    scaling = json.dumps([config.get(key) or None for key in SCALING], sort_keys=True).encode()
    return _digest(scaling + b"".join(sorted(_samples(folder / ADAPTER_WEIGHTS))))


def _samples(path: Path) -> Iterator[bytes]:
    """A safetensors file is the length of a JSON header, that header, and the data that its offsets point into."""
    with path.open("rb", buffering=0) as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes) or "{}")
        header.pop("__metadata__", None)
        data_at = file.tell()
        for name, tensor in header.items():
            start, end = tensor["data_offsets"]
            size = min(end - start, SAMPLE_BYTES)
            file.seek(data_at + (start + end - size) // 2)
            yield name.encode() + file.read(size)


def _language_config(folder: Path) -> Json:
    return language_config(read_optional(folder / "config.json"))


def _describe(task: Task | None) -> str:
    """What the engine's values mean. What a frontend then does with them is its own affair."""
    match task:
        case Embedder(positions=positions, dense=dense):
            return " ".join(["embeds", positions, *(f"{step.outputs} {step.squash}" for step in dense)])
        case Classifier(labels=labels):
            return f"classifies {len(labels)}"
        case TokenScorer(yes=yes, no=no):
            return f"scores {yes} {no}"
    return "none"


def _vocabulary(folder: Path) -> bytes:
    path = folder / "tokenizer.json"
    return path.read_bytes().replace(b"\r", b"") if path.exists() else b""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
