"""Reads what a model is for, if not to generate. sentence-transformers' files say so, or else config.json's class.

The keys `runner`, `convert` and `pooler_config` of config.json stand for vLLM's flags, and go before both.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from ..api import SetupError
from .json_files import Json, problem_in, read_json
from .shards import WEIGHTS

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"
Positions = Literal["first", "all", "last"]  # whose hidden states are averaged
Squash = Literal["tanh", "gelu", "relu", "sigmoid"]

POOLING_MODES: dict[str, Positions] = {"cls": "first", "mean": "all", "lasttoken": "last"}
POOLING_TYPES: dict[str, Positions] = {"CLS": "first", "MEAN": "all", "LAST": "last"}  # as vLLM calls them
OLD_POOLING_FLAGS = {"cls_token": "cls", "mean_tokens": "mean"}  # after "pooling_mode_"
SQUASHES: dict[str, Squash | None] = {
    "Tanh": "tanh",
    "GELU": "gelu",
    "ReLU": "relu",
    "Sigmoid": "sigmoid",
    "Identity": None,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class DenseModule:
    weights: Path  # This file may not have been fetched.
    inputs: int
    outputs: int
    bias: bool
    squash: Squash | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Embedder:
    positions: Positions = "all"
    dense: tuple[DenseModule, ...] = ()
    includes_prompt: bool = True  # If not, a request should have the prompt's tokens `skipped`.
    normalizes: bool = False  # This is left to the caller, who may shorten the vector first.


@dataclass(frozen=True, slots=True)
class Classifier:
    """The checkpoint has a head with a logit for each label."""

    labels: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class TokenScorer:
    """The checkpoint is a language model, whose one logit is that of answering yes, less that of answering no."""

    yes: int
    no: int | None


Task = Embedder | Classifier | TokenScorer


class _Keys(BaseModel):
    model_config = ConfigDict(defer_build=True)


class PoolerConfig(_Keys):
    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = Field(
        None, validation_alias=AliasChoices("pooling_type", "seq_pooling_type")
    )
    use_activation: bool | None = Field(  # For an embedding, the activation is to normalise it.
        None, validation_alias=AliasChoices("use_activation", "normalize", "activation", "softmax")
    )


class _Model(_Keys):
    runner: Literal["auto", "generate", "pooling"] = "auto"
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    pooler_config: PoolerConfig = Field(default_factory=PoolerConfig)
    architectures: list[str] | None = None
    id2label: dict[int, str] | None = None
    num_labels: int = Field(2, gt=0)
    classifier_from_token: tuple[str, str] | None = None  # no, then yes: how vLLM is told of Qwen3-Reranker


class _Module(_Keys):
    type: str
    path: str = Field(pattern=r"^([\w-][\w.-]*)?$")  # a folder beside modules.json


class _Dense(_Keys):
    in_features: int = Field(gt=0)
    out_features: int = Field(gt=0)
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: Literal[False] = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _LogitScore(_Keys):
    true_token_id: int = Field(ge=0)
    false_token_id: int | None = Field(None, ge=0)


Keys = TypeVar("Keys", bound=_Keys)


def read_task(folder: Path) -> Task | None:
    """Returns None for a model that generates."""
    model = _read(_Model, folder / "config.json")
    if model.runner == "generate":
        return None
    task = _published_task(folder, model)
    if model.convert == "classify" and not isinstance(task, Classifier | TokenScorer):
        remedy = "name the tokens that it answers with, as in --hf-overrides.classifier_from_token+ no,yes"
        raise SetupError(f"this model has no head to classify with: {remedy}")
    if model.convert == "embed" and isinstance(task, Classifier | TokenScorer):
        raise SetupError("this model scores or classifies, so it cannot be converted to embed")
    if task is None and (model.runner == "pooling" or model.convert == "embed"):
        task = Embedder(positions="last", normalizes=True)
    return _as_configured(task, model.pooler_config)


def read_pooler_config(folder: Path) -> PoolerConfig:
    return _read(_Model, folder / "config.json").pooler_config


def _as_configured(task: Task | None, pooler: PoolerConfig) -> Task | None:
    if not isinstance(task, Embedder):
        if task and pooler.pooling_type == "MEAN":
            raise SetupError("a classifier's head reads one position, so its pooling_type cannot be MEAN")
        return task
    positions = POOLING_TYPES[pooler.pooling_type] if pooler.pooling_type else task.positions
    normalizes = task.normalizes if pooler.use_activation is None else pooler.use_activation
    return replace(task, positions=positions, normalizes=normalizes)


def _published_task(folder: Path, model: _Model) -> Task | None:
    classes = model.architectures or []
    modules = list_modules(folder)
    if model.classifier_from_token:
        no, yes = (_token_id(folder, text) for text in model.classifier_from_token)
        return TokenScorer(yes=yes, no=no)
    match modules:
        case [("LogitScore", path)]:
            score = _read(_LogitScore, folder / path / "config.json")
            return TokenScorer(yes=score.true_token_id, no=score.false_token_id)
        case [_, *_]:
            return _embedder(folder, modules)
    if any(name.endswith("ForSequenceClassification") for name in classes):
        labels = model.id2label or {index: f"LABEL_{index}" for index in range(model.num_labels)}
        return Classifier(tuple(labels[index] for index in sorted(labels)))
    if any(name.endswith(("BertModel", "RobertaModel", "ForMaskedLM", "ForPreTraining")) for name in classes):
        return Embedder()  # sentence-transformers mean-pools a plain encoder.
    return None


def list_modules(folder: Path) -> list[tuple[str, str]]:
    """Returns the class and the folder of each step that follows the transformer."""
    path = folder / MODULES
    if not path.exists():
        return []
    try:
        modules = TypeAdapter(list[_Module]).validate_json(path.read_text("utf-8-sig"))
    except ValidationError as errors:
        raise SetupError(f"{path} {problem_in(errors)}") from None
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if foreign := [module.type for module in modules if not module.type.startswith("sentence_transformers.")]:
        raise SetupError(f"{path} names {foreign[0]}, and a checkpoint's own code is never run")
    steps = [(module.type.rpartition(".")[2], module.path) for module in modules]
    if steps[:1] != [("Transformer", "")]:
        raise SetupError(f"{path} must start with a Transformer whose files lie beside it: save the model again")
    return steps[1:]


def _embedder(folder: Path, modules: list[tuple[str, str]]) -> Embedder:
    classes = [name for name, _ in modules]
    normalizes = classes[-1] == "Normalize"
    between = modules[1:-1] if normalizes else modules[1:]
    if classes[0] != "Pooling" or any(name != "Dense" for name, _ in between):
        supported = "Pooling, then any Dense, then Normalize; or LogitScore"
        raise SetupError(f"{folder / MODULES} has the steps {', '.join(classes)}; supported: {supported}")
    path = folder / modules[0][1] / "config.json"
    pooling = read_json(path)
    return Embedder(
        positions=_choice(POOLING_MODES, _pooling_mode(pooling), path, "pooling mode"),
        dense=tuple(_dense(folder / name) for _, name in between),
        includes_prompt=bool(pooling.get("include_prompt", True)),
        normalizes=normalizes,
    )


def _pooling_mode(pooling: Json) -> str:
    """Older files have a flag for each mode. Several modes give one joined name, which is then refused."""
    flags = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    modes = pooling.get("pooling_mode") or [OLD_POOLING_FLAGS.get(flag, flag) for flag in flags] or "mean"
    return " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)


def _dense(folder: Path) -> DenseModule:
    path = folder / "config.json"
    dense = _read(_Dense, path)
    squash = _choice(SQUASHES, dense.activation_function.rpartition(".")[2], path, "activation_function")
    return DenseModule(
        weights=folder / WEIGHTS, inputs=dense.in_features, outputs=dense.out_features, bias=dense.bias, squash=squash
    )


def _token_id(folder: Path, text: str) -> int:
    vocabulary = read_json(folder / "tokenizer.json").get("model", {}).get("vocab", {})
    if text not in vocabulary:
        raise SetupError(f"classifier_from_token names {text!r}, which is no token in {folder / 'tokenizer.json'}")
    return vocabulary[text]


def _choice(choices: dict[str, Any], given: str, path: Path, what: str) -> Any:
    if given not in choices:
        raise SetupError(f"{path} has the {what} {given}, which is not supported; supported: {', '.join(choices)}")
    return choices[given]


def _read(keys: type[Keys], path: Path) -> Keys:
    try:
        return keys.model_validate(read_json(path))
    except ValidationError as errors:
        raise SetupError(f"{path} {problem_in(errors)}") from None
