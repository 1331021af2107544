"""The request fields that several APIs share."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from paged_common.chat.form import OutputFormat
from paged_common.json_text import json_object
from paged_inference_engine.api import MAX_LISTED_TOKENS, RequestError, Sampling

from ..generation import Terms
from ..service import Controls

MAX_CHOICES = 128
MAX_STOPS = 64

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # or a million wrong items would make a million errors
TokenIds = Items[Annotated[StrictInt, Field(ge=0, lt=2**31)]]
Stop = Annotated[str, Field(max_length=1024)]
Stops = Annotated[Items[Stop], Field(max_length=MAX_STOPS)]
ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63, description="Among requests that wait, lower is sooner.")]
JsonObject = dict[str, Any]


class Body(BaseModel):
    """Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)
    REFUSED: ClassVar[dict[str, str]] = {}  # fields of the API that would change the answer, and what to do instead

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, advice in cls.REFUSED.items():
            if data.get(name) not in (None, False, "", []):
                raise RequestError(f"{name} is not supported: {advice}", name)
        return {name: value for name, value in data.items() if value is not None}


class JsonSchema(Body):
    schema_: JsonObject = Field({"type": "object"}, alias="schema")


class ResponseFormat(JsonSchema):
    """Chat and completions put the schema under `json_schema`; the other APIs put it beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def output(self, param: str) -> OutputFormat | None:
        if self.type == "json_schema" and not self.json_schema and "schema_" not in self.model_fields_set:
            raise RequestError(f"{param} has the type json_schema but no schema", param)
        return None if self.type == "text" else OutputFormat("json", (self.json_schema or self).schema_, param)


class StructuredOutputs(Body):
    """Exactly one of these."""

    REFUSED = dict.fromkeys(("grammar", "structural_tag"), "use json, regex or choice")

    json_: JsonObject | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = Field(None, min_length=1)
    choice: Items[str] | None = Field(None, min_length=1)

    @field_validator("json_", mode="before")
    @classmethod
    def _may_be_text(cls, schema: Any) -> Any:
        parsed = json_object(schema) if isinstance(schema, str) else None
        return schema if parsed is None else parsed

    @model_validator(mode="after")
    def _just_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of json, json_object, regex and choice")
        return self

    def output(self) -> OutputFormat:
        if self.regex:
            return OutputFormat("regex", self.regex, "structured_outputs")
        if self.choice:
            return OutputFormat("choice", self.choice, "structured_outputs")
        return OutputFormat("json", {"type": "object"} if self.json_ is None else self.json_, "structured_outputs")


class GenerationFields(Body, Sampling):
    """The engine's sampling fields, and the rest of what any route that generates takes."""

    model_config = Body.model_config

    model: str | None = None
    stream: bool = False
    priority: Priority = 0
    stop: Stop | Stops = []
    skip_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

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
        """Where it is a count, 0 still asks for each token's own."""
        return None if value is False and cls.model_fields["logprobs"].annotation is not bool else value

    def controls(self, n: int = 1, stop: Sequence[str] = (), **sampling: Any) -> Controls:
        """The arguments are what an API spells its own way."""
        given = {name: getattr(self, name) for name in self.model_fields_set & Sampling.model_fields.keys()}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        terms = Terms(priority=self.priority, streamed=self.stream)
        return Controls(given | sampling, [*stops, *stop], self.skip_special_tokens, n, terms)

    def output(self) -> OutputFormat | None:
        output = self.response_format.output("response_format") if self.response_format else None
        if output and self.structured_outputs:
            raise RequestError("give response_format or structured_outputs, not both", "structured_outputs")
        return self.structured_outputs.output() if self.structured_outputs else output


class ChatFields(GenerationFields):
    chat_template_kwargs: JsonObject = {}
