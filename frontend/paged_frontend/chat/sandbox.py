"""Runs Jinja with Transformers' additions. A template is untrusted, so its reach, time and output are limited."""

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

from ..threads.cancellation import check_cancelled

# This many look-ups take some seconds. Gemma 4's template reads all later messages for each one, and could take hours.
MAX_LOOKUPS = 5_000_000
# Copying this many characters takes about as long as a look-up. Some templates copy all their text for each message.
CHARACTERS_PER_LOOKUP = 1024
# Some templates repeat the tools, or a call's name, for each message. So a small chat could write gigabytes.
MAX_RENDERED = 2**25  # characters


class TooMuchWork(RequestError):
    """A rendering passed its limits. No other spelling of the same conversation is worth trying."""


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Budget(threading.local):
    lookups = MAX_LOOKUPS

    def spend_on(self, value: Any) -> None:
        """Counts the look-up that found this value. A long text costs more, since the template may go on to copy it."""
        copying = len(value) // CHARACTERS_PER_LOOKUP if type(value) is str else 0
        self.lookups -= 1 + copying
        if self.lookups < 0:
            raise TooMuchWork("the chat template takes too long over these messages: send fewer", "messages")


class Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
        self.filters["tojson"] = _tojson
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        self._budget = _Budget()

    def render(self, template: jinja2.Template, variables: dict[str, Any]) -> str:
        check_cancelled()
        self._budget.lookups = MAX_LOOKUPS
        pieces = []
        size = 0
        for piece in template.generate(variables):
            check_cancelled()
            pieces.append(piece)
            size += len(piece)
            if size > MAX_RENDERED:
                problem = f"the chat template writes more than {MAX_RENDERED} characters for these messages"
                raise TooMuchWork(f"{problem}: send fewer", "messages")
        return "".join(pieces)

    def getattr(self, obj: Any, attribute: str) -> Any:
        value = super().getattr(obj, attribute)
        self._budget.spend_on(value)
        return value

    def getitem(self, obj: Any, argument: Any) -> Any:
        value = super().getitem(obj, argument)
        self._budget.spend_on(value)
        return value

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Takes a short cut for a template's own namespace. Jinja's checks agree, but take most of some renderings."""
        if type(obj) is Namespace:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
