"""Defines everything that crosses the engine's boundary, with its bounds. Importing this never loads torch."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Protocol, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_TOP_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024  # One request's logit_bias may have so many entries, and so may its stop_token_ids.
MAX_DRAFTS = 15

Count = Annotated[int, Field(ge=0, lt=2**31)]
TokenId = Count
Finish = Literal["stop", "length", "error"]
# A request is at fault if its constraint gives up. The model is at fault if it computes NaN or an infinity.
Fault = Literal["request", "model"]
# A "pooling" model embeds or scores, and a "decision" model answers `Questions`. Neither generates tokens.
ModelTask = Literal["generate", "pooling", "decision"]
QuestionKind = Literal["noul", "choice", "score"]
QUESTION_KINDS = get_args(QuestionKind)  # This is the order in which Clef's head knows them.


class SetupError(Exception):
    """The model, a setting or the machine rules out starting. The message is one line and names the remedy."""


class RequestError(ValueError):
    """One request cannot be served. `param` names the field at fault."""

    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLong(RequestError):
    """The prompt does not fit.

    Clients recover by matching words. LangChain and Claude Code look for "prompt is too long", and inspect-ai looks for
    "maximum context length".
    """

    def __init__(self, detail: str) -> None:
        super().__init__(f"prompt is too long: {detail} (maximum context length exceeded)", "prompt")


class Sampling(BaseModel):
    """Says how one request chooses its tokens and when it stops."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: Count | None = None  # None runs to the end of the context, and 0 only scores the prompt.
    min_tokens: Count = 0
    temperature: float = Field(1.0, ge=0, le=1e6)  # 0 is greedy.
    top_k: int = Field(0, ge=-1, lt=2**63)  # 0 and -1 mean no limit.
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=1e-6, le=1e6)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_LISTED_TOKENS)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop_token_ids: tuple[TokenId, ...] = Field((), max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False  # The model's own end tokens then do not stop it, but stop_token_ids still do.
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)  # It counts the alternatives to report.
    cache_salt: str = Field("", max_length=1024)  # Only requests with the same salt share cached blocks.
    use_prefix_cache: bool = True

    @model_validator(mode="after")
    def _min_within_max(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})", "min_tokens")
        return self


class EngineConfig(BaseModel):
    """Holds the engine's settings. Each description is the help text of the flag with that name."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where to run. auto takes a GPU if there is one."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="Precision. auto follows the checkpoint, or is float32 on a CPU without native bfloat16."
    )
    max_model_len: int | None = Field(
        None,
        ge=2,
        le=2**24,
        description="Longest prompt plus reply, in tokens. "
        "Default: the model's own limit, or with LongRoPE its original context.",
    )
    max_num_seqs: int | None = Field(
        None, ge=1, le=1024, description="Most requests running at once. Default: 256 on a GPU, 64 on a CPU."
    )
    max_num_batched_tokens: int | None = Field(
        None,
        ge=1,
        le=2**15,
        description="Most tokens in one step. Default: 8192 on a GPU, or 16384 with many experts and room; "
        "256 on a CPU, or 1024 to embed or score.",
    )
    gpu_memory_utilization: float = Field(
        0.9,
        gt=0,
        le=1,
        description="Share of the GPU's memory to use in all. Unless set, experts take all that is free.",
    )
    cpu_kv_share: float = Field(
        0.25, gt=0, le=1, description="On a CPU, the KV pool's share of the free memory, counting at most 32 GiB."
    )
    block_size: int | None = Field(
        None, description="Tokens in a KV block: 16, 32, 64, 128 or 256. Default: 64 on a GPU, 16 on a CPU."
    )
    num_blocks: int | None = Field(None, ge=1, description="Size of the KV pool. Default: sized from free memory.")
    kv_cache_memory_bytes: int | None = Field(
        None,
        ge=1,
        description="Most bytes that the KV pool takes on each device, in place of --gpu-memory-utilization "
        "and --cpu-kv-share.",
    )
    kv_cache_dtype: Literal["auto", "int8"] = Field("auto", description="int8 nearly doubles the tokens that fit.")
    quantization: Literal["fp8", "int8"] | None = Field(
        None, description="8-bit weights, made at load: fp8 on a GPU (sm_89 or later), int8 on a CPU."
    )
    enable_prefix_caching: bool = Field(True, description="Reuse the KV of prompt prefixes seen before.")
    speculative_tokens: int = Field(
        0, ge=0, le=MAX_DRAFTS, description="Tokens to draft per step from n-gram matches. 0 is off."
    )
    warmup: bool = Field(True, description="Compile kernels and capture CUDA graphs before reporting ready.")
    load_format: Literal["auto", "dummy"] = Field("auto", description="dummy makes random weights, for benchmarks.")
    tensor_parallel_size: int = Field(1, ge=1, le=64, description="Processes (one GPU each) that share one model.")

    @field_validator("block_size")
    @classmethod
    def _tileable(cls, size: int | None) -> int | None:
        if size not in (None, 16, 32, 64, 128, 256):
            raise ValueError("must be 16, 32, 64, 128 or 256")
        return size


class Constraint(Protocol):
    """Limits which tokens may come next. A `RequestError` from either method ends that request alone."""

    def mask(self) -> bytes | None:
        """Returns the allowed tokens, as bit `t % 8` of byte `t // 8` for token `t`. Missing bytes allow nothing.

        None allows every token, and costs the step nothing.
        """

    def advance(self, token: int) -> bool:
        """Accepts a sampled token. True means that it was an end token and the output is complete."""


@dataclass(frozen=True, slots=True)
class Question:
    """Says where a question's words are in a prompt. Each place is its first position, and the one after its last."""

    kind: QuestionKind
    wording: tuple[Count, Count]
    options: list[tuple[Count, Count]]


@dataclass(frozen=True, slots=True)
class Questions:
    """Asks a decision model for a logit for each option of each question, in order."""

    questions: list[Question]
    state_end: Count  # The tokens before this are worth caching for other questions.

    def check(self, prompt_len: int) -> None:
        places = [place for question in self.questions for place in (question.wording, *question.options)]
        if not (self.questions and all(question.options for question in self.questions)):
            raise RequestError("there must be a question, and each must have an option", "pooling")
        if self.state_end < 0:
            raise RequestError("the state cannot end before the prompt starts", "pooling")
        ends = [self.state_end, *(end for _, end in places)]
        if not all(before <= start < end <= prompt_len for before, (start, end) in zip(ends, places, strict=False)):
            raise RequestError("questions and options must follow the state in order, and none be empty", "pooling")


@dataclass(frozen=True, slots=True)
class PoolingParams:
    """Asks an embedding model for a prompt's vector, before it is normalised, or a scoring model for its logits."""

    skipped: Count = 0  # So many leading tokens are read but not pooled.
    second_text: Count | None = None  # A pair's second text starts at this position. BERT marks its tokens.

    def check(self, prompt_len: int) -> None:
        if not 0 <= self.skipped < prompt_len:
            raise RequestError(f"no token is left to pool: {self.skipped} of {prompt_len} are skipped", "pooling")
        if self.second_text is not None and not 0 <= self.second_text <= prompt_len:
            raise RequestError("the second text must start inside the prompt", "pooling")


Pooling = Questions | PoolingParams


@dataclass(frozen=True, slots=True)
class Request:
    """A request never changes. To continue one that was interrupted, put its output after the prompt in `tokens`."""

    id: str
    tokens: list[int]
    sampling: Sampling = Sampling()
    prompt_len: int | None = None  # None means that all of `tokens` is the prompt.
    score_from: int | None = None  # The given tokens from this position on get logprobs too. It is at least 1.
    constraint: Constraint | None = None  # It has already advanced over tokens[prompt_len:].
    pooling: Pooling | None = None  # A model that generates nothing needs this, with max_tokens=0.
    adapter: str | None = None  # This names a LoRA adapter that the engine was loaded with.


class Logprob(NamedTuple):
    """A logprob is always finite, and is the model's own: it comes before temperature, penalties and masks."""

    value: float
    top: list[tuple[int, float]]  # Each is a token and its logprob. The likeliest comes first.


class Update(NamedTuple):
    """Holds news of one request, whose updates cover consecutive positions from `score_from` or else `len(tokens)`.

    The first has no tokens and says that the request has left the queue. Any other holds either scored tokens
    that the request gave or new ones, never both. With finish "stop", the last token is the one that stopped it.
    """

    id: str
    index: int  # type: ignore[assignment]  # This is the position of tokens[0], counted from the prompt's start.
    tokens: list[int]
    logprobs: list[Logprob] | None = None
    finish: Finish | None = None
    cached: int = 0  # The first update counts the prompt tokens that came from the prefix cache.
    error: str | None = None  # With finish "error", this says what went wrong.
    pooled: list[float] | None = None  # The update that finishes a request with `pooling` has its result.
    fault: Fault | None = None  # With finish "error", this says whose fault it was.


@dataclass(frozen=True, slots=True, kw_only=True)
class StoreShape:
    """Says how many pages a sequence holds in one *store*, which is one kind of its memory."""

    keeps: str  # This names its kind, such as "all", "window" or "state".
    pages_per_block: int = 0
    fixed_pages: int = 0  # A sequence holds these whatever its length.
    window: int = 0  # If this is not 0, the store keeps only so many of the latest positions.

    def blocks_held(self, blocks: int, block_size: int) -> int:
        """Returns how many of a sequence's blocks the store must hold for it to decode."""
        if not self.window:
            return blocks
        ahead = 2 * (1 + MAX_DRAFTS)  # Two steps' drafts may be ahead of the known tokens.
        return min(blocks, -(-(self.window + ahead) // block_size) + 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class Geometry:
    """Describes a sequence's memory as a list of stores, which all take their pages from one pool."""

    block_size: int
    page_bytes: int  # This is one rank's share.
    stores: tuple[StoreShape, ...]  # One that keeps all positions comes first.

    @property
    def pages_per_block(self) -> int:
        return sum(store.pages_per_block for store in self.stores)

    @property
    def fixed_pages(self) -> int:
        return sum(store.fixed_pages for store in self.stores)

    def pages_for(self, length: int) -> int:
        """Returns the pages that a sequence of that length needs to go on."""
        blocks = -(-length // self.block_size)
        pages = 0
        for store in self.stores:
            pages += store.fixed_pages + store.pages_per_block * store.blocks_held(blocks, self.block_size)
        return pages


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Says what a request must fit in. A frontend makes the same check before it sends anything."""

    vocab_size: int
    max_model_len: int
    geometry: Geometry
    pages: int  # The pool has this many.
    pool_tokens: int  # The pool holds a sequence of this length, if it runs alone.

    @classmethod
    def of_pool(cls, *, vocab_size: int, max_model_len: int, geometry: Geometry, pages: int) -> Self:
        """Works out `pool_tokens`. Where no store keeps every position, a small pool may hold the whole context."""
        lengths = range(max(max_model_len, pages * geometry.block_size) + 1)
        longest = bisect_right(lengths, pages, key=geometry.pages_for) - 1
        return cls(
            vocab_size=vocab_size, max_model_len=max_model_len, geometry=geometry, pages=pages, pool_tokens=longest
        )

    @property
    def block_size(self) -> int:
        return self.geometry.block_size

    @property
    def context(self) -> int:
        """Returns the longest that prompt plus reply can get."""
        return min(self.max_model_len, self.pool_tokens)

    def held_tokens(self, length: int) -> int:
        """Returns the room that a sequence takes, as the number of tokens whose KV would take as much."""
        unfilled = -length % self.block_size
        return self.geometry.pages_for(length) * self.block_size - unfilled

    def fits(self, length: int, sampling: Sampling) -> bool:
        return length + (sampling.max_tokens != 0) <= self.context

    def check(self, tokens: list[int], sampling: Sampling) -> None:
        if not tokens:
            raise RequestError("prompt is empty", "prompt")
        if not self.fits(len(tokens), sampling):
            holder = "context" if self.context == self.max_model_len else "KV cache"
            raise PromptTooLong(f"{len(tokens)} tokens, but the {holder} holds {self.context} with the reply")
        listed = {"prompt": tokens, "logit_bias": sampling.logit_bias, "stop_token_ids": sampling.stop_token_ids}
        for param, ids in listed.items():
            if ids and (min(ids) < 0 or max(ids) >= self.vocab_size):
                raise RequestError(f"{param} has a token id outside 0 to {self.vocab_size - 1}", param)


@dataclass(frozen=True, slots=True)
class Info:
    """Says what a loaded engine settled on."""

    device: str
    dtype: str
    limits: Limits
    max_num_seqs: int
    eos_token_ids: tuple[int, ...]  # These are from generation_config.json, or else config.json, and the tokenizer.
    max_num_batched_tokens: int
    task: ModelTask = "generate"
    adapters: tuple[str, ...] = ()  # These are their names.
    computation: str = ""  # This is a digest of all that decides the answers, apart from the weights' bytes.


@dataclass(frozen=True, slots=True)
class Stats:
    free_blocks: int  # These are pages of the pool. Cached ones that no request holds count as free.
    total_blocks: int
    waiting: int
    running: int
    # The rest count up from the engine's start.
    preemptions: int = 0
    prefix_query_tokens: int = 0
    prefix_hit_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
