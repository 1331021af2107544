"""Builds a `Decoder` from a checkpoint: names each weight, fuses Q, K, V and gate, up, and takes this rank's shard."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..api import EngineConfig
from ..ops import Ops
from ..ops.records import Attention, Linear, Norm
from ..parallel import Group
from .balance import balance
from .checkpoint import Checkpoint, RandomCheckpoint
from .decoder import Decoder, Layer
from .spec import Spec

ALL = slice(None)
HEAD = "lm_head.weight"


@dataclass(frozen=True, slots=True)
class Loader:
    spec: Spec
    source: Checkpoint | RandomCheckpoint
    config: EngineConfig
    ops: Ops
    group: Group

    def load(self) -> Decoder:
        spec, gpt2, quantization = self.spec, self.spec.family == "gpt2", self.config.quantization
        # fp8 keeps only 4 significant bits. In SmolLM2-135M, the last of 30 layers makes a fifth of its error.
        near_logits = None if quantization == "fp8" else quantization
        embedding, head = self._embedding_and_head()
        rope = None
        if spec.rope_frequencies:
            positions = torch.arange(self.config.max_model_len or spec.max_positions, device=embedding.device)
            angles = positions[:, None] * torch.tensor(spec.rope_frequencies, device=embedding.device)
            rope = torch.cat([angles.cos(), angles.sin()], 1)
        attention = Attention(spec.heads // self.group.size, spec.kv_heads // self.group.size, spec.head_dim, rope)
        layers = []
        for index, window in enumerate(spec.windows):
            layer = (self._gpt2_layer if gpt2 else self._llama_layer)(index, replace(attention, window=window))
            layers.append(self._prepared(layer, near_logits if index == spec.layers - 1 else quantization))
        return Decoder(
            ops=self.ops,
            group=self.group,
            embedding=embedding,
            position_embedding=self._read("wpe.weight", (spec.max_positions, spec.hidden)) if gpt2 else None,
            layers=layers,
            activation="gelu" if gpt2 else "swiglu",
            norm=self._norm("ln_f" if gpt2 else "norm", spec.hidden),
            head=None if head is None else self.ops.prepare(Linear(head, None), near_logits),
        )

    def _embedding_and_head(self) -> tuple[Tensor, Tensor | None]:
        """Of a tied pair, the file may hold either or both. Where it holds two that differ, both are used."""
        spec, has_head = self.spec, self.source.has(HEAD)
        name, shape = "wte.weight" if spec.family == "gpt2" else "embed_tokens.weight", (spec.vocab_size, spec.hidden)
        embedding = self._read(HEAD if spec.tied_head and has_head and not self.source.has(name) else name, shape)
        if not self.group.leads:
            return embedding, None
        head = self._read(HEAD, shape) if has_head or not spec.tied_head else embedding
        return embedding, embedding if spec.tied_head and torch.equal(head, embedding) else head

    def _prepared(self, layer: Layer, quantization: str | None) -> Layer:
        """One layer at a time, so that the whole model is never held at full size."""
        attention = layer.attention
        if self.config.kv_cache_dtype == "int8":
            attention = balance(layer.qkv, layer.attention_norm, attention)
        qkv, out, up, down = (
            self.ops.prepare(each, quantization) for each in (layer.qkv, layer.out, layer.up, layer.down)
        )
        return replace(layer, attention=attention, qkv=qkv, out=out, up=up, down=down)

    def _llama_layer(self, index: int, attention: Attention) -> Layer:
        spec, at = self.spec, f"layers.{index}"
        q, kv, wide = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim, spec.intermediate
        if spec.family == "qwen3":
            q_norm, k_norm = (self._norm(f"{at}.self_attn.{name}_norm", spec.head_dim) for name in "qk")
            attention = replace(attention, q_norm=q_norm, k_norm=k_norm)
        qkv = [(f"{at}.self_attn.{name}_proj", size, 0, size) for name, size in (("q", q), ("k", kv), ("v", kv))]
        return Layer(
            attention_norm=self._norm(f"{at}.input_layernorm", spec.hidden),
            qkv=self._split_outputs("qkv", qkv),
            attention=attention,
            out=self._split_inputs("out", f"{at}.self_attn.o_proj", q),
            mlp_norm=self._norm(f"{at}.post_attention_layernorm", spec.hidden),
            up=self._split_outputs("up", [(f"{at}.mlp.{name}_proj", wide, 0, wide) for name in ("gate", "up")]),
            down=self._split_inputs("down", f"{at}.mlp.down_proj", wide),
        )

    def _gpt2_layer(self, index: int, attention: Attention) -> Layer:
        at, hidden, wide = f"h.{index}", self.spec.hidden, self.spec.intermediate
        return Layer(
            attention_norm=self._norm(f"{at}.ln_1", hidden),
            qkv=self._split_outputs("qkv", [(f"{at}.attn.c_attn", 3 * hidden, n * hidden, hidden) for n in range(3)]),
            attention=attention,
            out=self._split_inputs("out", f"{at}.attn.c_proj", hidden),
            mlp_norm=self._norm(f"{at}.ln_2", hidden),
            up=self._split_outputs("up", [(f"{at}.mlp.c_fc", wide, 0, wide)]),
            down=self._split_inputs("down", f"{at}.mlp.c_proj", wide),
        )

    def _split_outputs(self, role: str, pieces: list[tuple[str, int, int, int]]) -> Linear:
        """Stack this rank's share of each piece: (name, outputs in that weight, the piece's first, its count)."""
        weights, biases = [], []
        for name, outputs, first, count in pieces:
            share = self.group.share(count, first)
            weights.append(self._matrix(name, (outputs, self.spec.hidden), (share, ALL)))
            if role in self.spec.biased:
                biases.append(self._read(f"{name}.bias", (outputs,), (share,)))
        return Linear(torch.cat(weights), torch.cat(biases) if biases else None)

    def _split_inputs(self, role: str, name: str, inputs: int) -> Linear:
        """The ranks' results are summed, so only one of them adds the bias."""
        hidden = self.spec.hidden
        weight = self._matrix(name, (hidden, inputs), (ALL, self.group.share(inputs)))
        bias = self._read(f"{name}.bias", (hidden,)) if role in self.spec.biased and self.group.leads else None
        return Linear(weight.contiguous(), bias)

    def _norm(self, name: str, width: int) -> Norm:
        def read(part: str) -> Tensor:
            values = self._read(f"{name}.{part}", (width,))
            return values.float() if values.is_cpu else values  # or it would be widened again in every step

        return Norm(read("weight"), read("bias") if self.spec.family == "gpt2" else None, self.spec.norm_eps)

    def _matrix(self, name: str, shape: tuple[int, int], part: tuple[slice, slice]) -> Tensor:
        """As [outputs, inputs]. GPT-2 stores its matrices the other way round."""
        if self.spec.family == "gpt2":
            return self._read(f"{name}.weight", shape[::-1], part[::-1]).T.contiguous()
        return self._read(f"{name}.weight", shape, part)

    def _read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] = (ALL,)) -> Tensor:
        return self.source.read(name, shape, part).to(getattr(torch, self.config.dtype))
