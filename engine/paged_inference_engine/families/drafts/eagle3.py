"""Describes EAGLE-3 and 3.1. The head is one layer, whose attention reads a token's embedding beside a feature."""

from dataclasses import replace

from ...api import MAX_DRAFTS
from ...api.errors import DraftUnavailable
from ...files.json_files import Json
from ...spec.model import ModelSpec
from ...spec.model.drafts import CHAIN_COUNTS, ChainSpec, DraftSpec
from ..config import Config, Count, Size
from ..parts import mlp, rms_norm
from .fitting import UNUSED_TENSORS, feature_product, read_layers


class Eagle3Config(Config):
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    eagle_aux_hidden_state_layer_ids: list[Count] | None = None
    use_aux_hidden_state: bool = True
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


def eagle3(config: Json, target: ModelSpec) -> DraftSpec:
    inner = config.get("eagle_config")
    defaults = {"norm_before_residual": "speculators_model_type" in config}
    keys = Eagle3Config.model_validate(defaults | config | (inner if isinstance(inner, dict) else {}))
    layers = read_layers(config, target)
    if layers.num_hidden_layers > 1 or not keys.use_aux_hidden_state:
        raise DraftUnavailable("only an EAGLE-3 head with one layer, which reads several hidden states, is supported")
    depth = len(target.layers)
    taps = keys.eagle_aux_hidden_state_layer_ids or [2, depth // 2, depth - 3]
    fc = feature_product(taps, layers, target, target_width=keys.target_hidden_size)
    tap_norms = tuple(rms_norm(layers, f"fc_norm.{index}", width=target.hidden) for index in range(len(taps)))

    # The layer has one of two names. `prefixes` takes either off, so its modules' names start with a dot.
    attends = layers.attention(0, "")
    attends = replace(attends, qkv=replace(attends.qkv, inputs=2 * layers.hidden_size))
    chain = ChainSpec(
        embedding_norm=attends.norm,
        feature_norm=rms_norm(layers, ".hidden_norm"),
        projection=None,
        adds_to_normed=keys.norm_before_residual,
        feeds_back_normed=keys.norm_output,
    )
    return DraftSpec(
        method="eagle3",
        rule=chain,
        counts=CHAIN_COUNTS,
        most_drafts=MAX_DRAFTS,
        taps=tuple(taps),
        joined_norm=rms_norm(layers, "input_norm", width=fc.inputs) if keys.norm_before_fc else None,
        tap_norms=tap_norms if keys.fc_norm else (),
        fc=fc,
        parts=(attends, mlp(layers, "")),
        norm=rms_norm(layers, "norm"),
        vocab_size=keys.draft_vocab_size or target.vocab_size,
        embedding="embed_tokens.weight",
        head="lm_head.weight",
        prefixes=("midlayer", "layers.0"),
        ignored=UNUSED_TENSORS,
    )
