"""The flags of a command line that may have been written for vLLM, turned into our settings by the table."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from paged_common.settings import flag_of
from paged_inference_engine.api import SetupError

from .parser import Given
from .table import TABLE, Accepted, Honoured, Refused, Row, spellings

ROWS: dict[str, Row] = {names[0]: row for row in TABLE for names in spellings(f"{row.flags} {row.switches}")}
_OUR_OWN = Honoured()  # A flag that vLLM lacks is passed to the setting of the same name.


@dataclass
class Line:
    settings: dict[str, Any] = field(default_factory=dict)  # These are the arguments of a settings class.
    variables: dict[str, str] = field(default_factory=dict)  # These are to be set in the environment.
    notices: list[str] = field(default_factory=list)  # These are to be logged.


def translate(given: Given, settings: Collection[str]) -> Line:
    """`settings` names those that the command takes. Raises `SetupError` with all of the flags that are refused."""
    line = Line()
    honoured: dict[str, Honoured] = {}
    ignored: dict[str, list[str]] = {}  # Flags are grouped here, and in `refused`, by the words of their row.
    refused: dict[str, list[str]] = {}
    for flag, value in given.items():
        match ROWS.get(flag, _OUR_OWN):
            case Honoured() as row:
                honoured[flag] = row
            case Accepted(notice=notice):
                as_given = f"--no-{flag.removeprefix('--')}" if value is False else flag
                ignored.setdefault(notice, []).append(as_given)
            case Refused(reason=reason, unless=harmless):
                if value is not False and _text(value) not in harmless:
                    refused.setdefault(reason, []).append(flag)
    if refused:
        refusals = [f"{', '.join(flags)} cannot be used: {reason}" for reason, flags in refused.items()]
        raise SetupError(". ".join(refusals))

    if "max_logprobs" not in settings and "--max-logprobs" in honoured:
        del honoured["--max-logprobs"]
        line.notices.append("Ignoring --max-logprobs: the frontend sets that limit")
    if "logprobs_mode" not in settings and given.get("--logprobs-mode") == "raw_logprobs":
        del honoured["--logprobs-mode"]  # The default asks for nothing. Any other mode must be given to the frontend.
    for flag, row in honoured.items():
        if flag == "--models" and isinstance(given[flag], list):
            _honour_models(given[flag], settings, line)
        else:
            _honour(flag, given[flag], row, line)
    for notice, flags in ignored.items():
        line.notices.append(f"Ignoring {', '.join(flags)}: {notice}")
    for name in line.settings:
        if name not in settings:
            remedy = "see `paged serve`, `paged frontend` and `paged worker` in docs/configuration.md"
            raise SetupError(f"this command does not take {flag_of(name)}: {remedy}")
    return line


def _honour_models(entries: list[Given], settings: Collection[str], line: Line) -> None:
    if "models" not in settings:
        raise SetupError("a worker serves one model: start one for each")
    line.settings["models"] = []
    for entry in entries:
        own = translate(entry, settings)
        if own.variables:
            raise SetupError("--hf-token and --download-dir hold for the whole server: give them outside `models`")
        line.settings["models"].append(own.settings)
        line.notices += own.notices


def _honour(flag: str, value: Any, row: Honoured, line: Line) -> None:
    if row.read:
        text = _text(value)
        try:
            value, notice, draft = row.read(text)
        except ValueError as error:
            raise SetupError(f"{flag} {text} cannot be used: {error}") from None
        if draft:
            line.settings["draft"] = draft
        if notice:
            line.notices.append(f"{flag} {text}: {notice}")
    if value is None:
        return
    if not row.variable:
        line.settings[row.setting or flag.removeprefix("--").replace("-", "_")] = value
    elif value:
        line.variables[row.variable] = _text(value)


def _text(value: Any) -> str:
    """Returns a value as it would be typed after its flag."""
    return value if isinstance(value, str) else json.dumps(value)
