"""Builds a `Decoder` from its spec, a part at a time, so that the whole model is never held at full size."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from ..api import SPARE_ADAPTER_PLACES, SetupError
from ..api.errors import DraftUnavailable
from ..files.safetensors_header import stored_tensors
from ..files.shards import shard_paths
from ..machine.group import Group
from ..machine.settled import Settled
from ..ops.interface import Ops
from ..ops.records import Linear, Packed
from ..ops.weight import Weight
from ..spec.model import AttentionSpec, ModelSpec, PartSpec
from ..spec.model.drafts import DraftSpec
from ..weights.adapter_file import AdapterFile
from ..weights.adapter_stacks import NO_ROOM, AdapterRoom
from ..weights.checkpoint import Checkpoint, RandomWeights, Safetensors
from ..weights.formats import FOR_ACTIVATIONS
from ..weights.matrices import Matrices
from ..weights.reader import Reader
from .decision_head import DecisionHead
from .decoder import Decoder
from .drafts.block import BlockHead
from .drafts.chain import ChainHead
from .drafts.loader import Target, load_draft_head
from .embeddings import (
    normed_embedding,
    read_embedding_and_head,
    read_position_embedding,
    read_segment_embedding,
    vocab_split_of,
)
from .layer_inputs import load_layer_inputs
from .part import Part
from .parts import PartLoader
from .pooling_head import Dense, answer_logit, load_dense
from .seeing import fitted_to_tower, part_fitter
from .tower import load_tower

# Random layers soon make all rows alike, and they would all choose the same few experts. Embeddings that outweigh the
# layers spread the rows evenly, which is what a trained router is pushed towards, and the most weights to read.
ROUTED_EMBEDDING_SPREAD = 64.0


class Setup(NamedTuple):
    """Holds all that a rank needs to load its share."""

    folder: Path
    adapters: dict[str, Path]
    spec: ModelSpec
    config: Settled

    @property
    def adapter_places(self) -> int:
        """Returns how many adapters can be on the device at once."""
        given = len(self.adapters)
        if self.config.max_lora_rank:
            return self.config.max_loras or given + SPARE_ADAPTER_PLACES
        return min(given, self.config.max_loras or given)


def load_decoder(
    setup: Setup,
    ops: Ops[Packed],
    group: Group,
    *,
    take_part: Callable[[int, Part], Part] = lambda index, part: part,
    with_draft_head: bool = True,
) -> Decoder[Packed]:
    """`take_part` gets each part as soon as it is loaded, and returns what the decoder holds in its place."""
    spec = setup.spec
    config = setup.config
    dtype = getattr(torch, config.dtype)
    checkpoint = open_checkpoint(shard_paths(setup.folder), spec, config, group.device)
    adapters = AdapterRoom(
        places=setup.adapter_places,
        files=[AdapterFile(name, folder, spec.prefixes) for name, folder in setup.adapters.items()],
        later_rank=config.max_lora_rank or 0,
    )
    matrices = Matrices(checkpoint=checkpoint, quantization=spec.quantization, prefixes=spec.prefixes, dtype=dtype)
    reader = Reader(
        matrices=matrices,
        ops=ops,
        group=group,
        code=config.quantization or "float",
        adapters=adapters,
        expert_parallel=config.enable_expert_parallel,
    )
    # fp8 keeps only 4 significant bits. In SmolLM2-135M, the last of 30 layers makes a fifth of its error.
    near_logits = reader.unquantized if reader.code == "fp8" else reader
    # A layer that borrows K could not follow a change to it.
    lends_kv = any(isinstance(part, AttentionSpec) and part.borrows is not None for part in spec.all_parts)
    balanced = config.kv_cache_dtype == "int8" and not lends_kv
    part_loader = PartLoader(ops=ops, group=group, config=config, balanced=balanced)
    last_mixer = spec.last_mixer
    drops_rows = not (spec.decision_head or spec.taps_last_parts)
    fitted = part_fitter(spec, config)

    def load_part(part: PartSpec, index: int) -> Part:
        is_last = index >= last_mixer
        loaded = part_loader.load(part, near_logits if is_last else reader, drops_rows=is_last and drops_rows)
        return take_part(index, fitted(index, loaded))

    tower_spec = config.tower_of(spec)
    tower = load_tower(tower_spec, reader) if tower_spec and group.leads else None  # If this fails, little is lost.
    split = vocab_split_of(spec, group)
    embedding, head = read_embedding_and_head(spec, reader, split)
    norm = reader.norm(spec.norm)
    decision_head = None
    if spec.decision_head and head is not None:
        weights = open_checkpoint([spec.decision_head.file], spec, config, group.device)
        decision_head = DecisionHead(spec.decision_head, weights, dtype, final_norm=norm, vocabulary=head)
        head = None
    head_scale = spec.logit_scale / (spec.logit_cap or 1)
    packed_head = None if head is None or spec.pooling else near_logits.pack(Linear(head, scale=head_scale))
    draft_head = None
    if spec.draft and with_draft_head:
        assert head and packed_head
        target = Target(split=split, embedding=embedding, norm=norm, head_weight=head, head=packed_head)
        draft_head = _load_draft_head(spec.draft, reader, target, config)
    if spec.embedding_eps is not None:
        embedding = normed_embedding(embedding, spec.embedding_eps)
    decoder = Decoder(
        ops=ops,
        split=split,
        embedding=embedding,
        embedding_scale=torch.tensor(spec.embedding_scale, dtype=dtype).item(),  # Gemma was trained with it rounded.
        layer_inputs=load_layer_inputs(spec.layer_inputs, near_logits, spec.vocab_size) if spec.layer_inputs else None,
        position_embedding=read_position_embedding(spec, reader),
        segment_embedding=read_segment_embedding(spec, reader),
        parts=[load_part(part, index) for index, part in enumerate(spec.parts)],
        last_parts=0 if spec.taps_last_parts else len(spec.parts) - last_mixer,
        norm=norm,
        head=packed_head,
        logit_cap=spec.logit_cap,
        decision_head=decision_head,
        pooling_head=_pooling_head(setup, reader, head) if group.leads else [],
        tower=tower,
        draft_head=draft_head,
        taps=spec.taps,
    )
    if group.leads:  # The others skip the tower and some biases.
        ignored = (*spec.ignored, FOR_ACTIVATIONS) if spec.quantization else spec.ignored
        checkpoint.check_all_read(ignored, mtp=spec.mtp)
    return fitted_to_tower(decoder, spec, config)


def has_mtp_tensors(folder: Path, spec: ModelSpec) -> bool:
    prefix = "|".join(map(re.escape, spec.prefixes))
    of_head = re.compile(f"({prefix})?{spec.mtp}")
    return any(of_head.match(tensor.key) for path in shard_paths(folder) for tensor in stored_tensors(path))


def _load_draft_head(
    draft: DraftSpec, reader: Reader[Packed], target: Target[Packed], config: Settled
) -> ChainHead[Packed] | BlockHead[Packed]:
    """Reads a head without adapters. A faulty one is refused if it was asked for, and left out if it is built in."""
    reader = replace(reader, adapters=NO_ROOM)
    device = reader.group.device
    try:
        if draft.folder is None:
            return load_draft_head(draft, reader, target, config)
        checkpoint: Checkpoint = RandomWeights(device, {})
        if config.load_format == "auto":
            checkpoint = Safetensors(shard_paths(draft.folder), draft.prefixes, device)
        matrices = replace(reader.matrices, checkpoint=checkpoint, quantization=draft.quantization, prefixes=())
        head = load_draft_head(draft, replace(reader, matrices=matrices), target, config)
        if reader.group.leads:
            checkpoint.check_all_read((*draft.ignored, FOR_ACTIVATIONS))
        return head
    except SetupError as error:
        if draft.folder is None:
            raise DraftUnavailable(str(error)) from error
        raise SetupError(f"the draft head in {draft.folder} cannot be used: {error}") from error


def open_checkpoint(files: list[Path], spec: ModelSpec, config: Settled, device: torch.device) -> Checkpoint:
    if config.load_format == "auto":
        return Safetensors(files, spec.prefixes, device)
    return RandomWeights(device, _spreads_for_even_routing(spec))


def _spreads_for_even_routing(spec: ModelSpec) -> dict[str, float]:
    """A trained bias evens out a sigmoid router's choices. A random one would skew them, so it is 0."""
    if not spec.has_experts:
        return {}
    biases = [name for mixture in spec.mixtures if mixture.sigmoid for name in mixture.sigmoid.bias_names]
    return {spec.embedding: ROUTED_EMBEDDING_SPREAD} | dict.fromkeys(biases, 0.0)


def _pooling_head(setup: Setup, reader: Reader[Packed], head: Weight | None) -> list[Dense | None]:
    spec = setup.spec
    config = setup.config
    if not spec.pooling:
        return []
    if spec.pooling.answers and head is not None:
        return [answer_logit(head, spec.pooling.answers, spec.logit_scale)]
    steps: list[Dense | None] = []
    for step in spec.pooling.steps:
        is_lacking = config.load_format == "auto" and not (step.file or reader.checkpoint.has(f"{step.name}.weight"))
        if is_lacking and setup.adapter_places:  # PEFT trains a reranker's head on a model that has none.
            steps.append(None)
            continue
        checkpoint = open_checkpoint([step.file], spec, config, reader.group.device) if step.file else reader.checkpoint
        steps.append(load_dense(step, replace(reader, matrices=replace(reader.matrices, checkpoint=checkpoint))))
        if step.file:
            checkpoint.check_tails()
    return steps
