"""Describes the multi-token prediction (MTP) head that some checkpoints hold beside the model's own layers."""

from dataclasses import replace

from ..api import MAX_DRAFTS
from ..spec.model import ModelSpec, PartSpec
from ..spec.model.drafts import CHAIN_COUNTS, ChainSpec, DraftPartSpec, DraftSpec
from ..spec.weights import LinearSpec, separate


def mtp_head(
    model: ModelSpec, parts: tuple[PartSpec, ...], *, projection: str, embedding_norm: str, feature_norm: str, norm: str
) -> DraftSpec:
    """Returns a head with this one layer, and these names for its other modules. Its norms are like the model's."""
    layer = tuple(part for part in parts if isinstance(part, DraftPartSpec))
    assert layer == parts
    chain = ChainSpec(
        embedding_norm=replace(model.norm, name=embedding_norm),
        feature_norm=replace(model.norm, name=feature_norm),
        projection=LinearSpec(pieces=separate({projection: model.hidden}), inputs=2 * model.hidden),
    )
    return DraftSpec(
        method="mtp",
        rule=chain,
        counts=CHAIN_COUNTS,
        most_drafts=MAX_DRAFTS,
        taps=(len(model.layers),),
        parts=layer,
        norm=replace(model.norm, name=norm),
        vocab_size=model.vocab_size,
    )


def with_mtp_layers(model: ModelSpec, count: int, parts: tuple[PartSpec, ...] = ()) -> ModelSpec:
    """Lets a checkpoint hold an MTP head as so many layers after the last, as DeepSeek V3 does.

    Given the `parts` of the first of those layers, the head drafts with it. Otherwise it is skipped.
    """
    if not count:
        return model
    numbers = "|".join(str(len(model.layers) + index) for index in range(count))
    tensors = rf"layers\.({numbers})\."
    prefix = f"layers.{len(model.layers)}"
    head = None
    if parts:
        head = mtp_head(
            model,
            parts,
            projection=f"{prefix}.eh_proj",
            embedding_norm=f"{prefix}.enorm",
            feature_norm=f"{prefix}.hnorm",
            norm=f"{prefix}.shared_head.norm",
        )
    return replace(model, mtp=tensors, mtp_head=head, ignored=(*model.ignored, tensors))
