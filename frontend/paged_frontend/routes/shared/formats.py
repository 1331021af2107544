"""These fields give a reply a format. They are OpenAI's, and vLLM's in both of its spellings."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from paged_common.text.json_text import json_object
from paged_inference_engine.api import RequestError

from ...chat.form import OutputFormat
from .body import Body, Items, JsonObject


def _parsed_if_text(schema: Any) -> Any:
    parsed = json_object(schema) if isinstance(schema, str) else None
    return schema if parsed is None else parsed


Schema = Annotated[JsonObject, BeforeValidator(_parsed_if_text)]
Source = Annotated[str, Field(min_length=1)]
Choices = Annotated[Items[str], Field(min_length=1)]

FIXED_LAYOUT = "JSON always comes on one line"
NO_TAGS = "use tools, or a grammar"


class JsonSchema(Body):
    schema_: JsonObject = Field({"type": "object"}, alias="schema")


class ResponseFormat(JsonSchema):
    """Chat and completions put the schema under `json_schema`; the other APIs put it beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def output(self, param: str) -> OutputFormat | None:
        if self.type == "json_schema" and not self.json_schema and "schema_" not in self.model_fields_set:
            raise RequestError(f"{param} has the type json_schema but no schema", param)
        if self.type == "text":
            return None
        holder = self.json_schema or self
        return OutputFormat("json", holder.schema_, param)


class StructuredOutputs(Body):
    """Give exactly one of these fields."""

    REFUSED = {
        "structural_tag": NO_TAGS,
        "whitespace_pattern": FIXED_LAYOUT,
        "disable_additional_properties": "set additionalProperties to false in the schema",
    }

    json_: Schema | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: Source | None = None
    choice: Choices | None = None
    grammar: Source | None = Field(None, description="GBNF, or Lark with a rule named start.")

    @model_validator(mode="after")
    def _just_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self

    def output(self) -> OutputFormat:
        if self.regex:
            return OutputFormat("regex", self.regex, "structured_outputs")
        if self.choice:
            return OutputFormat("choice", self.choice, "structured_outputs")
        if self.grammar:
            return OutputFormat("grammar", self.grammar, "structured_outputs")
        return OutputFormat("json", {"type": "object"} if self.json_ is None else self.json_, "structured_outputs")


class FormatFields(Body):
    """Give at most one of these fields."""

    REFUSED = {"guided_whitespace_pattern": FIXED_LAYOUT, "structural_tag": NO_TAGS}

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: Source | None = None
    guided_choice: Choices | None = None
    guided_grammar: Source | None = None

    def output(self, own: OutputFormat | None = None) -> OutputFormat | None:
        """Returns the one format that was given. `own` is from a field that only one API has."""
        if own is None and self.response_format:
            own = self.response_format.output("response_format")
        given = [
            own,
            self.structured_outputs.output() if self.structured_outputs else None,
            OutputFormat("json", self.guided_json, "guided_json"),
            OutputFormat("regex", self.guided_regex, "guided_regex"),
            OutputFormat("choice", self.guided_choice, "guided_choice"),
            OutputFormat("grammar", self.guided_grammar, "guided_grammar"),
        ]
        formats = [format for format in given if format and format.value is not None]
        if len(formats) > 1:
            raise RequestError(f"give {formats[0].param} or {formats[1].param}, not both", formats[1].param)
        return formats[0] if formats else None
