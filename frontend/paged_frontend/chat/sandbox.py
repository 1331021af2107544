"""Jinja with Transformers' additions. A template is untrusted, so its reach and its running time are limited."""

import json
import threading
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from paged_inference_engine.api import RequestError

# In one rendering: some seconds. Gemma 4's template reads all later messages for each one, so it could run for hours.
MAX_LOOKUPS = 5_000_000


class TooMuchWork(RequestError):
    """No other spelling of the same conversation is worth trying."""


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Budget(threading.local):
    lookups = MAX_LOOKUPS

    def spend(self) -> None:
        self.lookups -= 1
        if self.lookups < 0:
            raise TooMuchWork("the chat template takes too long over these messages: send fewer", "messages")


class Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
        self.filters["tojson"] = _tojson
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        self._budget = _Budget()

    def render(self, template: jinja2.Template, variables: dict[str, Any]) -> str:
        self._budget.lookups = MAX_LOOKUPS
        return template.render(variables)

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._budget.spend()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._budget.spend()
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja comes to the same verdict on a template's own namespace, but that is most of some templates' time."""
        return not attr.startswith("_") if type(obj) is Namespace else super().is_safe_attribute(obj, attr, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
