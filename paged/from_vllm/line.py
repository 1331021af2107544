"""A command line that may have been written for vLLM, turned into one of our own by the table."""

import argparse
import difflib
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from paged_inference_engine.api import SetupError

from .spelling import from_file, plain
from .table import TABLE, Accepted, Honoured, Refused, Row, spellings

ROWS: dict[str, Row] = {names[0]: row for row in TABLE for names in spellings(f"{row.flags} {row.switches}")}
SURE_HINT = 0.8  # how alike a flag must be to one that exists, to be taken for a misspelling of it

Given = dict[str, str | list[str] | bool]  # by the name of a flag in the table


@dataclass
class Line:
    arguments: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


class _Parser(argparse.ArgumentParser):
    """vLLM's flags are argparse's, so this reads them by the same rules, such as that a prefix will do."""

    def __init__(self, takes_several: bool) -> None:
        super().__init__(add_help=False, argument_default=argparse.SUPPRESS)
        self.add_argument("--config", dest="--config")
        for row in TABLE:
            several = takes_several and (row.several if isinstance(row, Honoured) else True)
            for names in spellings(row.flags):
                if names == ["--hf-token"]:  # alone, it means the token that `hf auth login` saved
                    self.add_argument(*names, dest=names[0], nargs="?", const="")
                else:
                    self.add_argument(*names, dest=names[0], nargs="+" if several else None)
            for names in () if isinstance(row, Honoured) else spellings(row.switches):  # ours are spelt the same
                self.add_argument(*names, dest=names[0], action=argparse.BooleanOptionalAction)

    def read(self, arguments: list[str]) -> tuple[Given, list[str]]:
        """Also returns the arguments that are not in the table."""
        given, others = self.parse_known_args(arguments)
        return vars(given), others

    def error(self, message: str) -> NoReturn:
        raise SetupError(message)


def translate(arguments: list[str], settings: Collection[str], all_settings: Collection[str]) -> Line:
    """`settings` are those of this command. Raises `SetupError`, with all of the flags that are refused."""
    given, others = _read(plain(arguments))
    line = Line()
    _refuse(given)
    _check_names(others, all_settings)
    for flag, value in given.items():
        if isinstance(row := ROWS[flag], Honoured):
            _honour(flag, json.dumps(value) if isinstance(value, list) and value[1:] else _text(value), row, line)
    ignored = {flag: row.notice for flag in given if isinstance(row := ROWS[flag], Accepted)}
    line.notices += [f"Ignoring {names}: {notice}" for notice, names in _by_text(ignored, given).items()]
    line.arguments += others
    for name in filter(None, map(_setting_in, line.arguments)):
        if name in all_settings and name not in settings:
            remedy = "see `paged serve`, `paged frontend` and `paged worker` in docs/configuration.md"
            raise SetupError(f"this command does not take --{name.replace('_', '-')}: {remedy}")
    return line


def _read(arguments: list[str]) -> tuple[Given, list[str]]:
    """A flag takes several values only once the model is known. Otherwise `--api-key KEY MODEL` would give two keys."""
    parser, model_is_first = _Parser(takes_several=False), not "".join(arguments[:1]).startswith("-")
    given, others = parser.read(arguments)
    filed, filed_others = parser.read(from_file(str(given["--config"]))) if "--config" in given else ({}, [])
    if "--config" in filed:
        raise SetupError("a --config file cannot name another")
    if arguments and model_is_first:
        filed.pop("--model", None)
    if model_is_first or "--model" in filed | given:
        given, others = _Parser(takes_several=True).read(arguments)
    given.pop("--config", None)
    return filed | given, filed_others + others


def _refuse(given: Given) -> None:
    refused = {
        flag: row.reason
        for flag, value in given.items()
        if isinstance(row := ROWS[flag], Refused) and value is not False and _text(value) not in row.unless
    }
    if refused:
        reasons = _by_text(refused, given).items()
        raise SetupError(". ".join(f"{names} cannot be used: {reason}" for reason, names in reasons))


def _honour(flag: str, text: str, row: Honoured, line: Line) -> None:
    try:
        value, notice = row.read(text)
    except ValueError as error:
        raise SetupError(f"{flag} {text} cannot be used: {error}") from None
    if notice:
        line.notices.append(f"{flag} {text}: {notice}")
    if row.variable:
        line.variables |= {row.variable: value} if value else {}
    elif value is not None:
        name = f"--{row.setting.replace('_', '-')}" if row.setting else flag
        line.arguments.append(f"{name}={value}")


def _check_names(arguments: list[str], settings: Collection[str]) -> None:
    """The command itself would hint at the nearest of its few flags, however far off that is."""
    for argument in arguments:
        if (name := _setting_in(argument)) and name not in (*settings, "help", "version"):
            flag, known = argument.partition("=")[0], [*ROWS, *(f"--{each.replace('_', '-')}" for each in settings)]
            near = difflib.get_close_matches(flag, known, n=1, cutoff=SURE_HINT)
            hint = f"did you mean {near[0]}?" if near else "see --help, and docs/from-vllm.md for vLLM's"
            raise SetupError(f"{flag} is not a flag: {hint}")


def _setting_in(argument: str) -> str:
    flag = argument.partition("=")[0]
    return flag.removeprefix("--").removeprefix("no-").replace("-", "_") if flag.startswith("--") else ""


def _text(value: str | list[str] | bool) -> str:
    return " ".join(value) if isinstance(value, list) else str(value)


def _by_text(texts: dict[str, str], given: Given) -> dict[str, str]:
    """The flags that share each text, as they were given, with commas between."""

    def flags(text: str) -> Iterable[str]:
        return (f"--no-{flag[2:]}" if given[flag] is False else flag for flag in texts if texts[flag] == text)

    return {text: ", ".join(flags(text)) for text in texts.values()}
