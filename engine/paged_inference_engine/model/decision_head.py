"""From the hidden states of a whole prompt, Clef's head scores every option of every question together.

Options first gather evidence from the prompt. Each question then sums up its options, and looks at the other questions
and at the prompt. It is small beside the backbone and its sizes change with each request, so it is plain PyTorch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..api import QUESTION_KINDS
from ..ops.records import Norm
from ..ops.weight import Weight
from ..spec.model import DecisionHeadSpec
from ..weights.checkpoint import Checkpoint

Layer = Callable[[Tensor], Tensor]
LARGEST_SCALE = 100.0
# cuDNN would compile each size anew.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, slots=True, kw_only=True)
class Spans:
    """Lists runs of a prompt's positions."""

    positions: Tensor  # They are listed one run after another.
    starts: Tensor  # Each run begins at this index among them.

    def means(self, by_position: Tensor) -> Tensor:
        return F.embedding_bag(self.positions, by_position, self.starts, mode="mean")

    def mean_words(self, tokens: Tensor, vocabulary: Weight, dtype: torch.dtype) -> Tensor:
        """Averages the vocabulary's rows for each run's tokens. Only those rows are dequantized."""
        words = vocabulary.rows(tokens[self.positions].long()).dequantize().to(dtype)
        return F.embedding_bag(torch.arange(len(words), device=words.device), words, self.starts, mode="mean")


@dataclass(frozen=True, slots=True, kw_only=True)
class Asked:
    """Holds one request's questions, on the device."""

    kinds: Tensor  # [question]
    questions: Spans
    options: Spans
    owners: Tensor  # [option]. Each option belongs to this question.


def _mlp(x: Tensor, up: Layer, down: Layer) -> Tensor:
    return down(F.gelu(up(x)))


class _Weights:
    """Reads layers by name. None is a closure, which `freeze` could not look into."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._checkpoint = checkpoint
        self._dtype = dtype

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._checkpoint.read(name, shape, ()).to(self._dtype)

    def number(self, name: str) -> float:
        return float(self._checkpoint.read(name, (), ()))

    def linear(self, name: str, inputs: int, outputs: int, *, bias: bool = True) -> Layer:
        weight = self.tensor(f"{name}.weight", outputs, inputs)
        biases = self.tensor(f"{name}.bias", outputs) if bias else None
        return partial(F.linear, weight=weight, bias=biases)

    def norm(self, name: str, width: int) -> Layer:
        gain = self.tensor(f"{name}.weight", width)
        bias = self.tensor(f"{name}.bias", width)
        return partial(F.layer_norm, normalized_shape=(width,), weight=gain, bias=bias)

    def mlp(self, first: str, second: str, *, inputs: int, between: int, outputs: int) -> Layer:
        up = self.linear(first, inputs, between)
        down = self.linear(second, between, outputs)
        return partial(_mlp, up=up, down=down)


class _Attention:
    """Attends with no mask and no positions."""

    def __init__(self, weights: _Weights, name: str, spec: DecisionHeadSpec) -> None:
        width = spec.width
        self._heads = spec.heads
        self._q, self._kv = weights.tensor(f"{name}.in_proj_weight", 3 * width, width).tensor_split([width])
        self._q_bias, self._kv_bias = weights.tensor(f"{name}.in_proj_bias", 3 * width).tensor_split([width])
        self._out = weights.linear(f"{name}.out_proj", width, width)

    def __call__(self, x: Tensor, seen: Tensor) -> Tensor:
        projected = F.linear(x, self._q, self._q_bias), *F.linear(seen, self._kv, self._kv_bias).chunk(2, 1)
        queries, keys, values = (each.unflatten(1, (self._heads, -1)).transpose(0, 1)[None] for each in projected)
        return self._out(F.scaled_dot_product_attention(queries, keys, values)[0].transpose(0, 1).flatten(1))


class _OptionLayer:
    def __init__(self, weights: _Weights, at: str, spec: DecisionHeadSpec) -> None:
        width = spec.width
        names = (f"{at}.feedforward.0", f"{at}.feedforward.3")
        self._option_norm = weights.norm(f"{at}.query_norm", width)
        self._prompt_norm = weights.norm(f"{at}.memory_norm", width)
        self._to_prompt = _Attention(weights, f"{at}.attention", spec)
        self._mlp_norm = weights.norm(f"{at}.feedforward_norm", width)
        self._mlp = weights.mlp(*names, inputs=width, between=spec.feedforward, outputs=width)

    def __call__(self, options: Tensor, prompt: Tensor) -> Tensor:
        options = options + self._to_prompt(self._option_norm(options), self._prompt_norm(prompt))
        return options + self._mlp(self._mlp_norm(options))


class _QuestionLayer:
    def __init__(self, weights: _Weights, at: str, spec: DecisionHeadSpec) -> None:
        width = spec.width
        names = (f"{at}.linear1", f"{at}.linear2")
        self._norms = [weights.norm(f"{at}.norm{number}", width) for number in (1, 2, 3)]
        self._to_questions = _Attention(weights, f"{at}.self_attn", spec)
        self._to_prompt = _Attention(weights, f"{at}.multihead_attn", spec)
        self._mlp = weights.mlp(*names, inputs=width, between=spec.feedforward, outputs=width)

    def __call__(self, questions: Tensor, prompt: Tensor) -> Tensor:
        first, second, third = self._norms
        normed = first(questions)
        questions = questions + self._to_questions(normed, normed)
        questions = questions + self._to_prompt(second(questions), prompt)
        return questions + self._mlp(third(questions))


class DecisionHead:
    def __init__(
        self,
        spec: DecisionHeadSpec,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        *,
        final_norm: Norm,
        vocabulary: Weight,
    ) -> None:
        """`final_norm` is the backbone's, and `vocabulary` is its own head, whose rows are only looked up."""
        weights = _Weights(checkpoint, dtype)
        width = spec.width
        hidden = vocabulary.inputs

        def projection(name: str) -> Layer:
            return weights.linear(f"{name}_projection", hidden, width, bias=False)

        def scale(name: str) -> float:
            return math.exp(min(weights.number(f"{name}_logit_scale"), math.log(LARGEST_SCALE)))

        self._final_norm = final_norm
        self._vocabulary = vocabulary
        self._hidden_norm = weights.norm("hidden_norm", hidden)
        self._from_prompt = projection("memory")
        self._from_last = projection("global")
        self._from_question = projection("question")
        self._from_owner = projection("option_question")
        self._from_option = projection("option_context")
        self._from_words = projection("option_lexical")
        self._kinds = weights.tensor("type_embedding.weight", len(QUESTION_KINDS), width)
        self._option_layers = [_OptionLayer(weights, f"evidence_layers.{n}", spec) for n in range(spec.option_layers)]
        self._summary_norm = weights.norm("option_summary_norm", width)
        self._question_layers = [_QuestionLayer(weights, f"layers.{n}", spec) for n in range(spec.question_layers)]
        self._question_norm = weights.norm("field_norm", width)
        self._option_norm = weights.norm("option_norm", width)
        self._scorer = weights.mlp("residual_scorer.0", "residual_scorer.3", inputs=4 * width, between=width, outputs=1)
        self._prior_scale = scale("prior")
        self._joint_scale = scale("joint")
        self._joint_share = (1 + math.tanh(weights.number("residual_gate") / 2)) / 2  # This is a sigmoid.
        checkpoint.check_all_read(ignored=())

    def __call__(self, last_layer: Tensor, tokens: Tensor, asked: Asked) -> Tensor:
        """Returns a float32 logit for each option, from the last layer's output for every one of `tokens`."""
        norm = self._final_norm
        words = asked.options.mean_words(tokens, self._vocabulary, last_layer.dtype)
        hidden = F.rms_norm(last_layer.float(), norm.gain.shape, norm.gain.float(), norm.eps).to(last_layer.dtype)
        hidden = self._hidden_norm(hidden)
        wordings = asked.questions.means(hidden)
        with sdpa_kernel(WITHOUT_CUDNN):
            questions, options = self._confer(hidden, wordings, words, asked)
        pairs = torch.cat([questions, options, questions * options, (questions - options).abs()], 1)
        joint = self._joint_scale * _cosine(questions, options) + self._scorer(pairs)[:, 0]
        prior = self._prior_scale * _cosine(words, (wordings + hidden[-1])[asked.owners])
        return prior + self._joint_share * joint

    def _confer(self, hidden: Tensor, wordings: Tensor, words: Tensor, asked: Asked) -> tuple[Tensor, Tensor]:
        """Returns, for each option, the final vectors of its question and of itself."""
        prompt = self._from_prompt(hidden)
        options = self._from_option(asked.options.means(hidden))
        options = options + self._from_words(words) + self._from_owner(wordings)[asked.owners]
        for option_layer in self._option_layers:
            options = option_layer(options, prompt)

        questions = self._from_question(wordings)
        is_own = asked.owners == torch.arange(len(questions), device=hidden.device)[:, None]
        shares = (questions @ options.T / options.shape[1] ** 0.5).where(is_own, -torch.inf).softmax(1)
        questions = questions + self._summary_norm(shares @ options) + self._from_last(hidden[-1])
        questions = questions + self._kinds[asked.kinds]
        for question_layer in self._question_layers:
            questions = question_layer(questions, prompt)
        return self._question_norm(questions)[asked.owners], self._option_norm(options)


def _cosine(left: Tensor, right: Tensor) -> Tensor:
    return F.cosine_similarity(left.float(), right.float())
