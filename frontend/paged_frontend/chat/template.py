"""Renders messages as prompt text, as Transformers does."""

from pathlib import Path
from typing import Any, Self

import jinja2

from paged_common.sources.model_files import TEMPLATE_FILES, processor_template
from paged_common.text.tokenizer import SPECIAL_NAMES, Tokenizer
from paged_inference_engine.api import RequestError, SetupError

from .sandbox import Sandbox, TooMuchWork

Message = dict[str, Any]  # role, content (a string), and tool_calls, tool_call_id, name or reasoning_content

_SANDBOX = Sandbox()
_PROBE = "Where is the harbour?"
RESERVED = {"messages", "tools", "add_generation_prompt", *SPECIAL_NAMES, *_SANDBOX.globals}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], tool_use: str | None = None) -> None:
        self.source = source
        self.for_tools: ChatTemplate = ChatTemplate(tool_use, special_tokens) if tool_use else self
        self._special_tokens = special_tokens
        try:
            self._template = _SANDBOX.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"the chat template has an error on line {error.lineno}: {error.message}") from None
        self._no_tools: list[Any] | None = None  # Transformers passes None for no tools
        self._needs_parts = False
        if self._greeting("Hello") is None:  # one that is meant only for requests with tools loops over them unasked
            self._no_tools = []
        # Some templates of models that read images loop over a content's parts, and write nothing for a string.
        writes_strings = _PROBE in (self._greeting(_PROBE) or "")
        self._needs_parts = not writes_strings and _PROBE in (self._greeting([_text_part(_PROBE)]) or "")

    @classmethod
    def load(cls, folder: Path, tokenizer: Tokenizer, override: str | Path | None = None) -> Self | None:
        """Takes `override` (a file, or a template's text), else the folder's files, else `tokenizer_config.json`."""
        if isinstance(override, str) and ("{{" in override or "{%" in override):
            return cls(override, tokenizer.special_tokens)
        if override:
            return cls(_read(Path(override)), tokenizer.special_tokens)
        named: Any = processor_template(folder) or tokenizer.config.get("chat_template")
        if isinstance(named, list):  # there are several, as in the Hermes models
            named = {entry["name"]: entry["template"] for entry in named}
        if not isinstance(named, dict):
            named = {"default": named}
        files = {name: _read(folder / file) for name, file in TEMPLATE_FILES.items() if (folder / file).exists()}
        named = files if "default" in files else named | files
        if not named.get("default"):
            return None
        return cls(named["default"], tokenizer.special_tokens, tool_use=named.get("tool_use"))

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: dict[str, Any] | None = None,
    ) -> str:
        """Returns text that has its special tokens already, so encode it with `add_special_tokens=False`."""
        variables = variables or {}
        if taken := sorted(RESERVED.intersection(variables)):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs")
        if self._needs_parts:
            messages = list(map(_with_parts, messages))
        ours = {
            "messages": [_without_blanks(message) for message in messages],
            "tools": tools or self._no_tools,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return _SANDBOX.render(self._template, {"documents": None} | variables | self._special_tokens | ours)
        except TooMuchWork:
            raise
        except Exception as error:  # templates raise whatever Python does, on messages that they did not expect
            raise RequestError(f"the chat template refused these messages: {error}", "messages") from None

    def _greeting(self, content: object) -> str | None:
        """Renders one message from a user, or returns None if the template refuses it."""
        try:
            return self.render([{"role": "user", "content": content}])
        except RequestError:
            return None


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _with_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [_text_part(content)]} if isinstance(content, str) else message


def _without_blanks(message: Message) -> Message:
    """Drops empty fields, since templates test whether a key is there. A few ask for null content, so that stays."""
    return {key: value for key, value in message.items() if key == "content" or value not in (None, [])}


def _read(path: Path) -> str:
    try:
        source = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read the chat template {path} as UTF-8 text: {error}") from None
    if not source.strip():
        raise SetupError(f"the chat template {path} is empty: fill it in, or remove it")
    return source
