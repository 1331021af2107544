"""Reads what sentence-transformers does before and after the model, as a folder's files describe it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from paged_common.sources.config_overrides import language_config
from paged_inference_engine.api import SetupError
from paged_inference_engine.families.rerankers import positionless_token, reads_token_types, trained_pair_template
from paged_inference_engine.files.json_files import Json, problem_in, read_optional
from paged_inference_engine.files.task import (
    MODEL_SETTINGS,
    TRANSFORMER_SETTINGS,
    Classifier,
    Embedder,
    Task,
    read_pooler_config,
    read_task,
)

from .tokenizing import Tokenizing, read_tokenizing

Activation = Literal["none", "sigmoid", "tanh", "softmax"]
Similarity = Literal["cosine", "dot", "dot_product", "euclidean", "manhattan"]

ACTIVATIONS: dict[str, Activation] = {"Identity": "none", "Sigmoid": "sigmoid", "Tanh": "tanh"}
PROBLEM_TYPES: dict[str, Activation] = {"regression": "none", "multi_label_classification": "sigmoid"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    task: Task
    tokenizing: Tokenizing
    reads_token_types: bool  # The model is told where a pair's second text starts.
    positionless_token: int | None  # An input that holds it is refused.
    trained_pair_template: str | None  # for a reranker whose files lack the chat template that it needs
    prompts: dict[str, str]  # by name
    default_prompt: str
    templated: bool  # Every input goes through the chat template.
    template_variables: Json
    width: int  # of the engine's values
    dimensions: int  # of an embedding, unless a request asks for others
    activation: Activation  # of logits
    similarity: Similarity  # of two embeddings

    @property
    def labels(self) -> tuple[str, ...]:
        return self.task.labels if isinstance(self.task, Classifier) else ("LABEL_0",)


class _Keys(BaseModel):
    model_config = ConfigDict(defer_build=True)


class _ModelSettings(_Keys):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = Field(None, gt=0)
    activation_fn: str | None = None
    similarity_fn_name: Similarity | None = None


class _TransformerSettings(_Keys):
    max_seq_length: int | None = Field(None, gt=0)
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Json] | None = None
    tokenizer_args: Json | None = Field(None, validation_alias=AliasChoices("tokenizer_args", "processor_kwargs"))


Keys = TypeVar("Keys", bound=_Keys)


def read_recipe(folder: Path) -> Recipe | None:
    """Returns None for a model that generates or decides."""
    if (task := read_task(folder)) is None:
        return None
    config = language_config(read_optional(folder / "config.json"))
    model = _read(_ModelSettings, folder / MODEL_SETTINGS)
    transformer = _read(_TransformerSettings, folder / TRANSFORMER_SETTINGS)
    tokenizing = read_tokenizing(
        folder,
        transformer.tokenizer_args or {},
        max_seq_length=transformer.max_seq_length,
        lowercases=transformer.do_lower_case,
    )
    prompts = {name: text or "" for name, text in (model.prompts or {}).items()}
    if model.default_prompt_name and model.default_prompt_name not in prompts:
        raise SetupError(f"{folder / MODEL_SETTINGS} has no prompt for its default, {model.default_prompt_name!r}")
    width = _width(task, config)
    is_raw = isinstance(task, Embedder) or read_pooler_config(folder).use_activation is False
    return Recipe(
        task=task,
        tokenizing=tokenizing,
        reads_token_types=reads_token_types(config),
        positionless_token=positionless_token(config),
        trained_pair_template=trained_pair_template(config, task),
        prompts=prompts,
        default_prompt=prompts.get(model.default_prompt_name or "", ""),
        templated="message" in transformer.modality_config,
        template_variables=(transformer.processing_kwargs or {}).get("chat_template", {}),
        width=width,
        dimensions=min(model.truncate_dim or width, width),
        activation="none" if is_raw else _activation(model, config, labels=width),
        similarity=model.similarity_fn_name or "cosine",
    )


def _width(task: Task, config: Json) -> int:
    if not isinstance(task, Embedder):
        return len(task.labels) if isinstance(task, Classifier) else 1
    width = task.dense[-1].outputs if task.dense else config.get("hidden_size", config.get("n_embd"))
    if not isinstance(width, int):
        raise SetupError("config.json lacks 'hidden_size'")
    return width


def _activation(model: _ModelSettings, config: Json, labels: int) -> Activation:
    """Finds the activation, which each generation of the library keeps elsewhere. Several labels always get one."""
    earlier = config.get("sentence_transformers")
    named = (
        model.activation_fn
        or (earlier.get("activation_fn") if isinstance(earlier, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    name = str(named or "").rpartition(".")[2]
    if labels > 1:
        return PROBLEM_TYPES.get(str(config.get("problem_type")), "sigmoid" if name == "Sigmoid" else "softmax")
    if name and name not in ACTIVATIONS:
        raise SetupError(f"the model's activation {named} is not supported; supported: {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS.get(name, "sigmoid")


def _read(keys: type[Keys], path: Path) -> Keys:
    try:
        return keys.model_validate(read_optional(path))
    except ValidationError as errors:
        raise SetupError(f"{path} {problem_in(errors)}") from None
