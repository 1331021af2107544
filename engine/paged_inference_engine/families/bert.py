"""Describes the encoders BERT, RoBERTa and XLM-RoBERTa. Each row attends to the whole prompt, and none generates.

They norm after each sum. Here that norm opens the next part and replaces its input, so the embeddings' norm opens the
first part and the last layer's is the model's.
"""

from dataclasses import replace
from typing import Literal

from ..files.json_files import Json
from ..spec.model import AttentionSpec, MlpSpec, ModelSpec, PartSpec, SegmentsSpec
from ..spec.weights import LinearSpec, NormSpec, separate
from .config import Count, Size, Stored


class BertConfig(Stored):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    type_vocab_size: Size = 2
    layer_norm_eps: float = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False


class RobertaConfig(BertConfig):
    pad_token_id: Count = 1  # Positions are numbered from the one after it.


def bert(config: Json) -> ModelSpec:
    return _encoder(BertConfig.model_validate(config), "bert.", classifier=("pooler.dense", "classifier"))


def roberta(config: Json) -> ModelSpec:
    keys = RobertaConfig.model_validate(config)
    model = _encoder(keys, "roberta.", classifier=("classifier.dense", "classifier.out_proj"))
    first = keys.pad_token_id + 1
    return replace(model, first_position=first, max_positions=model.max_positions - first)


def _encoder(keys: BertConfig, model_prefix: str, *, classifier: tuple[str, str]) -> ModelSpec:
    hidden = keys.hidden_size
    width = keys.intermediate_size
    dim = max(1, hidden // keys.num_attention_heads)

    def norm(owner: str) -> NormSpec:
        return NormSpec(f"{owner}.LayerNorm", hidden, keys.layer_norm_eps, layer_norm=True, replaces_input=True)

    def norm_before(layer: int) -> NormSpec:
        return norm(f"encoder.layer.{layer - 1}.output" if layer else "embeddings")

    def linear(*names: str, inputs: int = hidden, outputs: int = hidden) -> LinearSpec:
        return LinearSpec(pieces=separate(dict.fromkeys(names, outputs)), inputs=inputs, bias=True)

    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        attention = AttentionSpec(
            norm=norm_before(index),
            qkv=linear(*(f"{prefix}.attention.self.{name}" for name in ("query", "key", "value"))),
            out=linear(f"{prefix}.attention.output.dense"),
            heads=keys.num_attention_heads,
            kv_heads=keys.num_attention_heads,
            dim=dim,
            scale=dim**-0.5,
            rope=None,
            causal=False,
        )
        mlp = MlpSpec(
            norm=norm(f"{prefix}.attention.output"),
            up=linear(f"{prefix}.intermediate.dense", outputs=width),
            down=linear(f"{prefix}.output.dense", inputs=width),
            activation="exact_gelu" if keys.hidden_act == "gelu" else "gelu",
        )
        return attention, mlp

    return ModelSpec(
        vocab_size=keys.vocab_size,
        max_positions=keys.max_position_embeddings,
        dtype=keys.stored_dtype,
        embedding="embeddings.word_embeddings.weight",
        position_embedding="embeddings.position_embeddings.weight",
        segments=SegmentsSpec("embeddings.token_type_embeddings.weight", keys.type_vocab_size),
        layers=tuple(layer(index, f"encoder.layer.{index}") for index in range(keys.num_hidden_layers)),
        norm=norm_before(keys.num_hidden_layers),
        tied_head=True,
        classifier=classifier,
        prefixes=(model_prefix,),
        ignored=(r"embeddings\.(position|token_type)_ids$", r"pooler\.", r"cls\."),  # The last is for pre-training.
    )
