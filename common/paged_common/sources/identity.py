"""Says which model a folder holds: whether a frontend can use a worker at all, and whether two workers answer alike."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from paged_inference_engine.api import Info
from paged_inference_engine.files.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from paged_inference_engine.files.decision_head import find_head
from paged_inference_engine.files.end_tokens import read_tokenizer_config
from paged_inference_engine.files.json_files import read_optional
from paged_inference_engine.files.shards import shard_paths
from paged_inference_engine.files.task import (
    MODEL_SETTINGS,
    TRANSFORMER_SETTINGS,
    Classifier,
    Embedder,
    Task,
    TokenScorer,
    read_task,
)

from .config_overrides import language_config
from .model_files import TEMPLATE_FILES, processor_template
from .tensor_digests import TensorDigest

# These keys of config.json must be the same for a frontend and its workers.
ARCHITECTURE = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "n_embd", "n_layer", "n_head"),
)
ADAPTER_SCALING = ("lora_alpha", "use_rslora", "alpha_pattern")  # in adapter_config.json. The tensors show the ranks
RECOMMENDED_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")  # in generation_config.json
HASHING_THREADS = 8

CHAT_TEMPLATE = "chat template"
SAMPLING_DEFAULTS = "sampling defaults"
POOLING_SETTINGS = "pooling settings"


def traits(folder: Path) -> dict[str, str]:
    """Describes the vocabulary and the architecture, wherever the files lie and whichever library saved them."""
    config = language_config(read_optional(folder / "config.json"))
    stated = {key: str(config[key]).removesuffix(".0") for key in ARCHITECTURE if config.get(key) is not None}
    return {
        "tokenizer.json": _digest(_text_of(folder / "tokenizer.json")),
        "decision head": "Clef" if find_head(folder) else "none",
        "pooling": _describe(read_task(folder)),
        **stated,
    }


def conventions(folder: Path) -> dict[str, str]:
    """Digests what a frontend takes from the folder, and what a new version of a model may change with its weights."""
    return {
        CHAT_TEMPLATE: _digest(_chat_templates(folder)),
        SAMPLING_DEFAULTS: _digest(_sampling_defaults(folder)),
        POOLING_SETTINGS: _digest(_pooling_settings(folder)),
    }


def differing(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    """Names the traits that differ. One that only one side states is a default that a later library has spelt out."""
    return [name for name, value in ours.items() if theirs.get(name, value) != value]


class Fingerprinter:
    """Hashes a model's and its adapters' tensors on other threads. Load the engine meanwhile, inside its `with`."""

    def __init__(self, folder: Path, adapters: Mapping[str, Path], *, load_format: str = "auto") -> None:
        self._folders = adapters
        self._threads = ThreadPoolExecutor(HASHING_THREADS, "fingerprint")
        try:
            self._model = TensorDigest([] if load_format == "dummy" else weight_files(folder), self._threads)
            self._adapters = {
                name: TensorDigest([path / ADAPTER_WEIGHTS], self._threads) for name, path in adapters.items()
            }
        except BaseException:
            self._threads.shutdown(cancel_futures=True)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def weights(self) -> str:
        """Returns a digest of the model's tensors alone."""
        return self._model.result()

    def model(self, info: Info) -> str:
        """Returns the `system_fingerprint`, which covers the weights and what the engine computes with them."""
        return fingerprint(self.weights(), info)

    def adapters(self) -> dict[str, str]:
        """Returns a digest of each adapter's tensors and scaling, by name."""
        return {name: _adapter_digest(self._folders[name], tensors) for name, tensors in self._adapters.items()}


def fingerprint(weights: str, info: Info) -> str:
    """Returns the `system_fingerprint` of an engine that holds the weights with this digest."""
    return f"fp_{_digest([weights, info.computation])}"


def digest_weights(folder: Path) -> str:
    with Fingerprinter(folder, {}) as fingerprinter:
        return fingerprinter.weights()


def digest_adapter(folder: Path) -> str:
    """Returns what `Fingerprinter.adapters` would for one adapter."""
    with ThreadPoolExecutor(1, "fingerprint") as thread:
        return _adapter_digest(folder, TensorDigest([folder / ADAPTER_WEIGHTS], thread))


def digest_draft(folder: Path) -> str:
    """Digests a draft head's configuration, and those of its tensors that are there."""
    with ThreadPoolExecutor(HASHING_THREADS, "fingerprint") as threads:
        tensors = TensorDigest([path for path in shard_paths(folder) if path.exists()], threads)
        return _digest([tensors.result(), read_optional(folder / "config.json")])


def _adapter_digest(folder: Path, tensors: TensorDigest) -> str:
    config = read_optional(folder / ADAPTER_CONFIG)
    return _digest([tensors.result(), *(config.get(key) or None for key in ADAPTER_SCALING)])


def weight_files(folder: Path) -> list[Path]:
    files = shard_paths(folder)
    if head := find_head(folder):
        files.append(head.weights)
    if isinstance(task := read_task(folder), Embedder):
        files += [step.weights for step in task.dense]
    return files


def _chat_templates(folder: Path) -> dict[str, str]:
    """Returns the templates that a frontend would use, whichever of the possible places holds them."""
    in_config = processor_template(folder) or read_tokenizer_config(folder).get("chat_template")
    if isinstance(in_config, list):
        in_config = {entry["name"]: entry["template"] for entry in in_config}
    elif not isinstance(in_config, dict):
        in_config = {"default": in_config}
    in_files = {name: _text_of(folder / file) for name, file in TEMPLATE_FILES.items() if (folder / file).exists()}
    templates = in_files if "default" in in_files else in_config | in_files
    return {name: str(templates.get(name) or "").replace("\r", "").removesuffix("\n") for name in TEMPLATE_FILES}


def _sampling_defaults(folder: Path) -> dict[str, object]:
    config = read_optional(folder / "generation_config.json")
    defaults = {key: config[key] for key in RECOMMENDED_SAMPLING if config.get(key) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    return {key: float(value) if isinstance(value, int) else value for key, value in defaults.items()}


def _pooling_settings(folder: Path) -> list[object]:
    """Returns what changes an input's tokens or a result's meaning. An empty prompt is the same as none."""
    if read_task(folder) is None:
        return []
    model = read_optional(folder / MODEL_SETTINGS)
    transformer = read_optional(folder / TRANSFORMER_SETTINGS)
    return [
        {name: text for name, text in (model.get("prompts") or {}).items() if text},
        model.get("similarity_fn_name") or "cosine",
        *(model.get(key) for key in ("default_prompt_name", "truncate_dim", "activation_fn")),
        *(transformer.get(key) or None for key in ("do_lower_case", "tokenizer_args", "processor_kwargs")),
    ]


def _describe(task: Task | None) -> str:
    """Says what the engine's pooled values mean."""
    match task:
        case Embedder(positions=positions, dense=dense):
            return " ".join(["embeds", positions, *(f"{step.outputs} {step.squash}" for step in dense)])
        case Classifier(labels=labels):
            return f"classifies {len(labels)}"
        case TokenScorer(yes=yes, no=no):
            return f"scores {yes} {no}"
    return "none"


def _text_of(path: Path) -> str:
    """Reads a file so that its byte-order mark and its line ends make no difference. A missing file is empty."""
    return path.read_text("utf-8-sig", errors="replace") if path.exists() else ""


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
