"""Holds the fields that the routes of a pooling model share. `LLM` takes the same fields as keywords."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from paged_inference_engine.files.task import Embedder

from ...generations.generation import Terms
from ...pooling import work
from ...pooling.jobs import InputOptions, PoolingMaker
from ..shared.body import Body, Items, JsonObject
from ..shared.fields import Priority, TokenIds, TruncateTo

MAX_INPUTS = 4096  # twice what OpenAI takes

Texts = Annotated[Items[str], Field(min_length=1, max_length=MAX_INPUTS)]
Inputs = str | Texts | TokenIds | Annotated[Items[TokenIds], Field(min_length=1, max_length=MAX_INPUTS)]


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class PoolingFields(Body):
    REFUSED = {
        "messages": "send the texts themselves",
        "chat_template": "start the server with --chat-template",
    }

    model: str | None = None
    priority: Priority = 0
    prompt_name: str | None = Field(None, description="One of the model's prompts, such as `query`.")
    instruction: str | None = Field(None, max_length=2**14, description="A prompt of your own. Empty is none.")
    truncate_prompt_tokens: TruncateTo = None
    truncation_side: Literal["left", "right"] | None = Field(None, description="Default: the tokenizer's, or right.")
    use_activation: bool | None = Field(
        None,
        validation_alias=AliasChoices("use_activation", "normalize", "activation", "softmax"),
        description="Whether an embedding is normalised, or logits are activated. Default: as the model says.",
    )
    chat_template_kwargs: JsonObject = {}
    cache_salt: str = Field("", max_length=1024)

    @property
    def terms(self) -> Terms:
        return Terms(priority=self.priority, streamed=False)

    def input_options(self, maker: PoolingMaker, param: str, usual_prompts: Sequence[str] = ()) -> InputOptions:
        return InputOptions(
            param=param,
            prompt=maker.prompt(self.instruction, self.prompt_name, usual_prompts),
            truncate_to=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side or maker.recipe.tokenizing.truncation_side,
            variables=self.chat_template_kwargs,
            cache_salt=self.cache_salt,
        )


class TextFields(PoolingFields):
    add_special_tokens: bool = True

    def input_options(self, maker: PoolingMaker, param: str, usual_prompts: Sequence[str] = ()) -> InputOptions:
        options = super().input_options(maker, param, usual_prompts)
        return replace(options, add_special_tokens=self.add_special_tokens)


class EmbeddingFields(TextFields):
    dimensions: int | None = Field(None, ge=1, description="Keeps so many of the first values.")

    def embed(
        self, maker: PoolingMaker, texts: Sequence[str] | Sequence[list[int]], param: str
    ) -> work.Work[Iterator[list[float]]]:
        options = self.input_options(maker, param)
        return work.embed(maker, texts, options, dimensions=self.dimensions, normalize=self.use_activation)


class PairFields(PoolingFields):
    max_tokens_per_query: int = Field(0, ge=0, description="Cuts each query to so many. 0 is no limit.")
    max_tokens_per_doc: int = Field(0, ge=0, description="Cuts each document to so many, or to fewer if it must.")

    def score(
        self, maker: PoolingMaker, queries: Sequence[str], documents: Sequence[str], query_param: str = "query"
    ) -> work.Work[list[float]]:
        usual_prompts = ["query"] if isinstance(maker.recipe.task, Embedder) else []
        options = replace(
            self.input_options(maker, "documents", usual_prompts),
            query_param=query_param,
            most_in_query=self.max_tokens_per_query or None,
            most_in_text=self.max_tokens_per_doc or None,
        )
        return work.score(maker, queries, documents, options, activate=self.use_activation is not False)


def listed(inputs: Inputs) -> list[str] | list[list[int]]:
    """Makes a list of one from a text or its token ids. An empty list counts as ids, and is refused as empty."""
    if isinstance(inputs, str):
        return [inputs]
    return inputs if inputs and not isinstance(inputs[0], int) else [inputs]  # type: ignore[return-value]


def usage(tokens: int) -> PoolingUsage:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
