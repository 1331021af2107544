"""Counts, from a model's spec alone, the bytes that its loaded weights take on one GPU.

A real start measures them instead. This count follows `model/loader.py` and the packing in `ops/cuda/matmul/weight.py`,
and tests hold it to the bytes that those two really leave.
"""

import math
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import assert_never

from ..api import QUESTION_KINDS
from ..files.quantization import Scheme
from ..machine.settled import Settled
from ..model.recurrent import ROW_MULTIPLE
from ..model.seeing import most_rows
from ..model.vocab_split import tokens_per_rank
from ..ops.weight import LARGEST_GROUP
from ..spec.activation import halves
from ..spec.memory import CONV_HISTORY
from ..spec.model import (
    AttentionSpec,
    BesideSpec,
    DecisionHeadSpec,
    DeltaSpec,
    EndingSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerInputSpec,
    MambaSpec,
    MlpSpec,
    ModelSpec,
    PartSpec,
)
from ..spec.model.drafts import DraftSpec, kv_product
from ..spec.weights import InterleavedExperts, LinearSpec, NormSpec, SharedExpert
from .tower_footprint import tower_bytes

FLOAT32 = 4
INT64 = 8
FOUR_BIT_BLOCK = 16  # A row of four-bit codes is padded to a multiple of so many bytes,
WORD = 4  # and a row of scales or of zero points to a multiple of so many.
FP8_BLOCK = 128  # FP8 in whole blocks of this side has a second table, with one scale for each block.


def weight_bytes(spec: ModelSpec, config: Settled, rank: int) -> int:
    """Returns the bytes of one rank's weights, with its tables for RoPE."""
    count = _Count(spec=spec, config=config, rank=rank, ranks=config.tensor_parallel_size)
    with_fp8 = replace(count, makes_fp8=config.quantization == "fp8")
    last_mixer = spec.last_mixer  # From this part on, --quantization fp8 leaves the weights as they are.
    total = count.embeddings() + count.rope_tables() + count.norm(spec.norm)
    total += sum(map(with_fp8.part, spec.parts[:last_mixer]))
    total += sum(map(count.part, spec.parts[last_mixer:]))
    if spec.draft:
        total += with_fp8.draft(spec.draft)
    if count.leads or spec.task == "generate":
        total += count.head()
    if count.leads and (tower := config.tower_of(spec)):
        total += tower_bytes(tower, config.itemsize, count.norm)
    return total


@dataclass(frozen=True, slots=True, kw_only=True)
class _Count:
    """Each method returns the bytes of this rank's share of what it names."""

    spec: ModelSpec
    config: Settled
    rank: int
    ranks: int
    makes_fp8: bool = False  # Plain matrices are quantised as they are loaded.

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def unsplit(self) -> "_Count":
        """Counts weights that every rank has in full."""
        return replace(self, rank=0, ranks=1)

    @property
    def stored_itemsize(self) -> int:
        return FLOAT32 if self.spec.dtype == "float32" else 2

    def own_tokens(self, vocab_size: int) -> int:
        """Returns how many rows of an embedding or a head this rank has."""
        return tokens_per_rank(vocab_size, self.ranks if self.spec.task == "generate" else 1)

    def embeddings(self) -> int:
        spec = self.spec
        rows = self.own_tokens(spec.vocab_size)
        if spec.position_embedding:
            rows += spec.first_position + spec.max_positions
        if spec.segments:
            rows += 2
        total = rows * spec.hidden * self.config.itemsize
        if inputs := spec.layer_inputs:
            total += spec.vocab_size * inputs.projection.outputs * self.stored_itemsize
            total += self.unsplit.split_outputs(inputs.projection) + self.norm(inputs.norm)
        return total

    def rope_tables(self) -> int:
        context = self.config.max_model_len
        values = 0
        for rope in self.spec.ropes:
            scales_queries = rope.query_growth and context > rope.original_positions
            values += 2 * len(rope.frequencies) + (1 if scales_queries else 0)
        tower = self.config.tower_of(self.spec)
        spare_rows = most_rows(self.config) if tower and tower.mrope_axes else 0
        return (context + spare_rows) * values * FLOAT32

    def head(self) -> int:
        spec = self.spec
        if spec.pooling and spec.pooling.answers:
            return spec.hidden * FLOAT32
        if spec.pooling:
            return sum(step.outputs * (step.inputs + step.bias) for step in spec.pooling.steps) * FLOAT32
        scheme = spec.scheme_of(spec.head)
        is_the_embedding = spec.tied_head and not scheme and spec.embedding_eps is None
        outputs = self.own_tokens(spec.vocab_size)
        total = 0 if is_the_embedding else self.matrix(scheme, outputs=outputs, inputs=spec.hidden)
        if spec.decision_head:
            total += _decision_head_values(spec.decision_head, spec.hidden) * self.config.itemsize
        return total

    def draft(self, draft: DraftSpec) -> int:
        """Counts a draft head. It is taken to have an embedding and a vocabulary of its own only if it must."""
        files = self.spec if draft.folder is None else replace(self.spec, quantization=draft.quantization, prefixes=())
        count = replace(self, spec=files)
        total = sum(map(count.part, draft.parts)) + sum(map(count.unsplit.split_outputs, draft.whole_products))
        total += sum(count.split_outputs(kv_product(part)) for part in draft.keepers if isinstance(part, AttentionSpec))
        total += sum(map(count.norm, draft.norms))
        ropes = {
            part.rope for part in draft.parts if isinstance(part, AttentionSpec | LatentAttentionSpec) and part.rope
        }
        total += sum(2 * len(rope.frequencies) for rope in ropes) * self.config.max_model_len * FLOAT32
        if self.spec.embedding_eps is not None or (draft.embedding and draft.hidden != self.spec.hidden):
            total += self.own_tokens(self.spec.vocab_size) * draft.hidden * self.config.itemsize
        outputs = self.own_tokens(draft.vocab_size)
        is_own = (draft.vocab_size, draft.hidden) != (self.spec.vocab_size, self.spec.hidden)
        if is_own or not self.spec.scheme_of(self.spec.head):  # A quantised one is shared as it is.
            scales = _padded(math.ceil(draft.hidden / LARGEST_GROUP) * self.config.itemsize, WORD)
            total += outputs * (_padded(draft.hidden // 2, FOUR_BIT_BLOCK) + scales)
        if is_own:  # Its exact matrix is kept beside the copy in four bits.
            total += outputs * draft.hidden * self.config.itemsize
        if draft.vocab_size != self.spec.vocab_size:
            total += draft.vocab_size * INT64
        return total + draft.chooser_values(self.spec.vocab_size) * self.config.itemsize

    def part(self, part: PartSpec) -> int:
        if isinstance(part, AttentionSpec) and part.whole_q_norm:  # Unlike other norms, these two are divided.
            gains = (part.heads // self.ranks + part.kv_heads_per_rank(self.ranks)) * part.dim
            return gains * FLOAT32 + self.part(replace(part, whole_q_norm=None, whole_k_norm=None))
        return self.norms(part) + self.products(part)

    def products(self, part: PartSpec) -> int:
        match part:
            case AttentionSpec():
                return self.attention(part)
            case LatentAttentionSpec():
                return self.latent_attention(part)
            case DeltaSpec():
                return self.delta(part)
            case MambaSpec():
                return self.mamba(part)
            case MlpSpec():
                beside = self.experts(part.beside.experts) if part.beside else 0
                return self.split_outputs(part.up) + self.split_inputs(part.down) + beside
            case ExpertsSpec():
                return self.experts(part)
            case LayerInputSpec():
                return self.unsplit.split_outputs(part.gate) + self.unsplit.split_outputs(part.out)
        assert_never(part)

    def norms(self, record: PartSpec | BesideSpec | EndingSpec) -> int:
        total = 0
        for field in fields(record):
            value = getattr(record, field.name)
            if isinstance(value, NormSpec):
                total += self.norm(value)
            elif isinstance(value, ExpertsSpec | BesideSpec | EndingSpec):
                total += self.norms(value)
        return total

    def norm(self, norm: NormSpec) -> int:
        if norm.gains_from_zero:
            return norm.width * FLOAT32
        return norm.width * self.config.itemsize * (2 if norm.layer_norm else 1)

    def attention(self, attention: AttentionSpec) -> int:
        qkv = attention.qkv
        if attention.value_dim:
            q, k, v = qkv.pieces
            qkv = replace(qkv, pieces=(q, k, replace(v, count=k.count)))
        total = self.split_outputs(qkv) + self.split_inputs(attention.out)
        if attention.sinks:
            total += attention.heads // self.ranks * FLOAT32
        if attention.softplus_gate:
            total += replace(self, makes_fp8=False).split_outputs(attention.softplus_gate)
        return total

    def latent_attention(self, attention: LatentAttentionSpec) -> int:
        kv_up = attention.kv_up.size // self.ranks * self.config.itemsize  # It is never kept quantised.
        q_up = self.split_outputs(attention.q_up) if attention.q_up else 0
        return self.split_outputs(attention.projection) + q_up + kv_up + self.split_inputs(attention.out)

    def delta(self, delta: DeltaSpec) -> int:
        taps = (CONV_HISTORY + 1) * sum(piece.count for piece in delta.convolved)
        taps_and_decays = (taps + 2 * delta.heads) // self.ranks * FLOAT32
        return self.aligned_projection(delta.projection) + taps_and_decays + self.split_inputs(delta.out)

    def mamba(self, mamba: MambaSpec) -> int:
        taps_and_biases = (CONV_HISTORY + 2) * sum(piece.count for piece in mamba.convolved)
        by_head = 3 * mamba.heads  # Each has a decay rate, a step's bias and a skip gain.
        small_tensors = (taps_and_biases + by_head + mamba.width) // self.ranks * FLOAT32
        return self.aligned_projection(mamba.projection) + small_tensors + self.split_inputs(mamba.out)

    def aligned_projection(self, projection: LinearSpec) -> int:
        """Counts the first product of a recurrent part, whose last output is repeated."""
        repeated = -(projection.outputs // self.ranks) % ROW_MULTIPLE
        last_scheme = self.spec.scheme_of(projection.pieces[-1].name)
        return self.split_outputs(projection) + self.matrix(last_scheme, outputs=repeated, inputs=projection.inputs)

    def experts(self, experts: ExpertsSpec) -> int:
        hidden = experts.norm.width
        is_parallel = self.config.enable_expert_parallel and self.ranks > 1
        routed = self.unsplit if is_parallel else self
        held = experts.count // self.ranks if is_parallel else experts.count
        # Only the tensor shows whether a router needs float32, so this counts the most that it can take.
        router_row = hidden * (FLOAT32 if experts.float32_router else self.config.itemsize)

        def schemes_of(expert: ExpertsSpec | SharedExpert) -> tuple[Scheme | None, Scheme | None]:
            return self.spec.scheme_of(*expert.names_of("up")), self.spec.scheme_of(*expert.names_of("down"))

        def one_expert(count: _Count, expert: ExpertsSpec | SharedExpert, inputs: int) -> int:
            up_scheme, down_scheme = schemes_of(expert)
            up_outputs = halves(experts.activation) * expert.width // count.ranks
            up = count.matrix(up_scheme, outputs=up_outputs, inputs=inputs)
            return up + count.matrix(down_scheme, outputs=inputs, inputs=expert.width, split=True)

        total = held * one_expert(routed, experts, experts.inputs) + experts.count * router_row
        if shared := experts.shared:
            _, down_scheme = schemes_of(shared)
            group = down_scheme.group if down_scheme else 0
            cuts_a_group = experts.stacked_shared > 1 and group and experts.width // self.ranks % group
            has_their_form = schemes_of(shared) == schemes_of(experts) and not cuts_a_group
            if experts.stacked_shared and has_their_form and not is_parallel:
                total += experts.stacked_shared * (one_expert(self, experts, hidden) + router_row)
            else:
                total += one_expert(self, shared, hidden) + (router_row if shared.share else 0)
        if latent := experts.latent:
            total += self.unsplit.split_outputs(latent.narrow) + self.unsplit.split_outputs(latent.widen)
        if experts.sigmoid:
            total += experts.count * FLOAT32
        if isinstance(experts.layouts[0], InterleavedExperts):
            biases_each = 2 * experts.width // routed.ranks + (hidden if routed.leads else 0)
            total += (experts.count + held * biases_each) * self.config.itemsize
        if experts.router_gains:
            total += hidden * FLOAT32
        if experts.share_scales:
            total += experts.count * FLOAT32
        return total

    def split_outputs(self, linear: LinearSpec) -> int:
        total = 0
        for scheme, fused in groupby(linear.pieces, lambda piece: self.spec.scheme_of(piece.name)):
            outputs = sum(piece.count // piece.shares(self.ranks) for piece in fused)
            total += self.matrix(scheme, outputs=outputs, inputs=linear.inputs)
            total += outputs * self.config.itemsize if linear.bias else 0
        return total

    def split_inputs(self, linear: LinearSpec) -> int:
        total = linear.outputs * self.config.itemsize if linear.bias and self.leads else 0
        for piece in linear.pieces:
            total += self.matrix(self.spec.scheme_of(piece.name), outputs=piece.count, inputs=linear.inputs, split=True)
        return total

    def matrix(self, scheme: Scheme | None, *, outputs: int, inputs: int, split: bool = False) -> int:
        """With `split`, the ranks divide the inputs. A share that starts inside a group gets smaller groups."""
        own_inputs = inputs // self.ranks if split else inputs
        if scheme is None and not self.makes_fp8:
            return outputs * own_inputs * self.config.itemsize
        if scheme is None or (scheme.format == "fp8" and not scheme.group):
            return outputs * (own_inputs + FLOAT32)
        first_input = self.rank * own_inputs if split else 0
        group = math.gcd(scheme.group or inputs, first_input, LARGEST_GROUP)
        groups = math.ceil(own_inputs / group)
        if scheme.format != "fp8":
            return outputs * (_padded(own_inputs // 2, FOUR_BIT_BLOCK) + self.four_bit_tables(scheme, groups))
        in_blocks = scheme.rows == group == FP8_BLOCK and not (outputs % FP8_BLOCK or own_inputs % FP8_BLOCK)
        blocks = outputs // FP8_BLOCK * groups if in_blocks else 0
        return outputs * (own_inputs + groups * FLOAT32) + blocks * FLOAT32

    def four_bit_tables(self, scheme: Scheme, groups: int) -> int:
        """Counts the scales and the zero points of one row."""
        byte_for_each_group = _padded(groups, WORD)
        if scheme.format == "mxfp4":
            return byte_for_each_group
        if scheme.format == "nvfp4":
            return byte_for_each_group + FLOAT32
        assert self.spec.quantization
        layout = self.spec.quantization.zeros  # AWQ's and GPTQ's layouts have one, and their scales take 16 bits.
        scales = _padded(groups * (2 if layout else self.stored_itemsize), WORD)
        has_zeros = scheme.must_have_zeros or layout not in (None, "symmetric")
        return scales + (byte_for_each_group if has_zeros else 0)


def _decision_head_values(head: DecisionHeadSpec, hidden: int) -> int:
    width = head.width

    def linear(inputs: int, outputs: int) -> int:
        return (inputs + 1) * outputs

    norm = 2 * width
    attention = 4 * linear(width, width)
    mlp = linear(width, head.feedforward) + linear(head.feedforward, width)
    option_layers = head.option_layers * (3 * norm + attention + mlp)
    question_layers = head.question_layers * (3 * norm + 2 * attention + mlp)
    before_layers = 2 * hidden + 6 * hidden * width + len(QUESTION_KINDS) * width  # a norm, projections and a table
    scorer = 3 * norm + linear(4 * width, width) + linear(width, 1)
    return before_layers + option_layers + question_layers + scorer


def _padded(size: int, multiple: int) -> int:
    return size + -size % multiple
