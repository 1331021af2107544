"""Several APIs share these request fields."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, StrictInt, field_validator

from paged_inference_engine.api import MAX_LISTED_TOKENS, RequestError, Sampling

from ...chat.form import Chat
from ...chat.images import ImageSource
from ...generations.generation import Terms
from ...jobs.maker import Controls
from .body import Body, Items, JsonObject
from .content import image_sources
from .formats import FormatFields
from .media import OLLAMA_IMAGES

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_BAD_WORDS = 1024

TokenIds = Items[Annotated[StrictInt, Field(ge=0, lt=2**31)]]
Stop = Annotated[str, Field(max_length=1024)]
Stops = Annotated[Items[Stop], Field(max_length=MAX_STOPS)]
ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63, description="Among requests that wait, lower is sooner.")]

TEMPLATE_FIELDS = {
    "chat_template": "start the server with --chat-template",
    "documents": "put them in a message, or in chat_template_kwargs if the template reads them",
}


def _leaves_a_prompt(count: int | None) -> int | None:
    if count == 0:
        raise ValueError("0 would leave no prompt")
    return count


TruncateTo = Annotated[
    int | None, Field(ge=-1, lt=2**63, description="-1 keeps all that fits."), AfterValidator(_leaves_a_prompt)
]


class GenerationFields(FormatFields, Sampling):
    """Every route that generates takes these fields, which include the engine's sampling fields."""

    model_config = Body.model_config
    REFUSED = {
        **OLLAMA_IMAGES,
        # The rest are vLLM's.
        "use_beam_search": "ask for n choices with logprobs, and pick",
        "best_of": "ask for n choices with logprobs, and pick",
        "include_reasoning": "the thought comes apart from the answer, so leave it unread",
        "repetition_detection": "use repetition_penalty and max_tokens",
        "watermarking": "this server has no watermark",
        "prompt_embeds": "send text or token ids",
        "prompt_logprobs": "use /v1/completions or /v1/chat/completions",
        "logprob_token_ids": "ask for logprobs with alternatives, or score each token with prompt_logprobs",
        "return_tokens_as_token_ids": "use /v1/completions or /v1/chat/completions",
        "return_prompt_text": "use return_token_ids and /detokenize",
        "return_weight_versions": "system_fingerprint identifies the weights",
        **dict.fromkeys(("logits_processors", "vllm_xargs"), "this server has no plug-ins"),
        **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), "each worker computes its own prompts"),
    }
    HARMLESS = {
        "best_of": (0, 1),
        "include_reasoning": (True,),
        "prompt_logprobs": (),
        **dict.fromkeys(("repetition_detection", "vllm_xargs", "kv_transfer_params", "ec_transfer_params"), ({},)),
    }

    model: str | None = None
    stream: bool = False
    priority: Priority = 0
    stop: Stop | Stops = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = Field(None, description="Default: true for a text, and false for a chat.")
    bad_words: Items[Stop] = Field([], max_length=MAX_BAD_WORDS)
    thinking_token_budget: int = Field(-1, ge=-1, lt=2**31, description="For chats. -1 sets no limit.")
    allowed_token_ids: TokenIds | None = Field(None, min_length=1)
    truncate_prompt_tokens: TruncateTo = None
    truncation_side: Literal["left", "right"] = "left"

    @field_validator("logit_bias", "stop_token_ids", mode="before")
    @classmethod
    def _count_first(cls, value: Any) -> Any:
        """`Sampling` would list every wrong entry before it counted them."""
        if isinstance(value, dict | list) and len(value) > MAX_LISTED_TOKENS:
            raise ValueError(f"has more than {MAX_LISTED_TOKENS} entries")
        return value

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_not_zero(cls, value: Any) -> Any:
        """Where `logprobs` is a count, 0 still asks for each token's own, so false must not become 0."""
        is_count = cls.model_fields["logprobs"].annotation is not bool
        return None if is_count and value is False else value

    def controls(
        self,
        n: int = 1,
        stop: Sequence[str] = (),
        echo_logprobs: bool = False,
        prompt_logprobs: int | None = None,
        thinking_budget: int | None = None,
        **sampling: Any,
    ) -> Controls:
        """Gathers the request's controls. The arguments are what only some APIs have, or spell their own way."""
        given = {name: getattr(self, name) for name in self.model_fields_set & Sampling.model_fields.keys()}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if self.thinking_token_budget >= 0:
            thinking_budget = self.thinking_token_budget
        return Controls(
            sampling=given | sampling,
            stop=[*stops, *stop],
            keep_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            n=n,
            terms=Terms(priority=self.priority, streamed=self.stream),
            allowed_token_ids=self.allowed_token_ids,
            bad_words=self.bad_words,
            thinking_budget=thinking_budget,
            add_special_tokens=self.add_special_tokens,
            truncate_to=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            echo_logprobs=echo_logprobs,
            prompt_logprobs=prompt_logprobs,
        )


class ChatFields(GenerationFields):
    REFUSED = TEMPLATE_FIELDS

    chat_template_kwargs: JsonObject = {}
    mm_processor_kwargs: Any = Field(None, description="Refused beside images, whose cost it would set.")

    def with_images(self, chat: Chat, sources: dict[str, ImageSource] | None = None) -> Chat:
        """Gives the chat the images that its messages refer to, which by default are those in this body."""
        sources = image_sources(self, chat) if sources is None else sources
        if sources and self.mm_processor_kwargs:
            remedy = "start the server with --mm-processor-kwargs"
            raise RequestError(f"mm_processor_kwargs is not supported in a request: {remedy}", "mm_processor_kwargs")
        return replace(chat, image_sources=sources) if sources else chat
