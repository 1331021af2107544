"""Reads a command's arguments, and its `--config` file, into one value for each flag.

vLLM's flags are argparse's, so argparse reads ours too, and the same rules hold, such as that a unique prefix will do.
"""

import argparse
import difflib
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from paged_common.settings import flag_of
from paged_common.settings.variables import GUARDS
from paged_inference_engine.api import SetupError

from .config_file import read_config
from .spelling import plain
from .table import TABLE, Honoured, spellings

SHORT_FLAGS = {"--input-file": "-i", "--output-file": "-o"}
TYPO_LIKENESS = 0.8  # A name that is this much like a flag's is taken for a misspelling of it.

Given = dict[str, Any]  # For each flag, by its first name: a text, a list, a JSON object or a switch's boolean.


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, fields: Mapping[str, FieldInfo], shown: Mapping[str, FieldInfo]) -> None:
        """Knows the flags in vLLM's table, and one for each of `fields`. `--help` lists only those in `shown`."""
        super().__init__(
            prog=f"paged {command}",
            usage="%(prog)s [MODEL] [FLAGS]" if command == "worker" else "%(prog)s [MODEL ...] [FLAGS]",
            description="MODEL is a Hugging Face id, a folder or s3://bucket/prefix.",
            epilog="docs/configuration.md has the rarer flags, and docs/from-vllm.md has those of vLLM.",
            argument_default=argparse.SUPPRESS,
        )
        self._shown = {flag_of(name): field for name, field in shown.items() if field.description}
        self._flags: dict[str, str] = {}  # This maps every spelling to the flag's first name.
        self._switches: set[str] = set()

        table = {names[0]: names for row in TABLE for names in spellings(f"{row.flags} {row.switches}")}
        table |= {flag: [flag, short] for flag, short in SHORT_FLAGS.items()}
        takes_several = {
            names[0] for row in TABLE if not isinstance(row, Honoured) or row.several for names in spellings(row.flags)
        }
        switches = {names[0] for row in TABLE for names in spellings(row.switches)}
        switches |= {flag_of(name) for name, field in fields.items() if field.annotation in (bool, bool | None)}
        for flag in dict.fromkeys([*map(flag_of, (*shown, *fields)), *table, "--config"]):
            self._add(table.get(flag, [flag]), is_switch=flag in switches, takes_several=flag in takes_several)

    def _add(self, names: list[str], is_switch: bool, takes_several: bool) -> None:
        flag = names[0]
        self._flags |= dict.fromkeys(names, flag)
        options: dict[str, Any] = {"dest": flag, "help": argparse.SUPPRESS}
        if field := self._shown.get(flag):
            options["help"] = _help_of(field)
        if is_switch:
            self._switches.add(flag)
            self.add_argument(*names, action=argparse.BooleanOptionalAction, **options)
        elif flag == "--hf-token":  # With no value, it means the token that `hf auth login` saved.
            self.add_argument(*names, nargs="?", const="", **options)
        elif takes_several:
            self.add_argument(*names, nargs="+", action="append", metavar="VALUE", **options)
        else:
            self.add_argument(*names, metavar=_choices_of(field), **options)

    def error(self, message: str) -> NoReturn:
        raise SetupError(message)

    def read(self, arguments: list[str]) -> Given:
        """A typed flag beats one from `--config`, and of a flag that is typed twice, the last counts."""
        namespace, others = self.parse_known_args([self._without_value(each) for each in plain(arguments)])
        typed = vars(namespace)
        for argument in others:
            if argument.startswith("-") and argument != "--":
                self._refuse_unknown(argument.partition("=")[0])
        path = typed.pop("--config", None)
        filed = {} if path is None else self._from_file(path, read_config(path))

        models = [argument for argument in others if argument != "--"]
        if "--model" in typed:
            models.append(typed["--model"])
        lists = {flag: value for flag, value in typed.items() if isinstance(value, list)}
        if not (models or {"--model", "--models"} & filed.keys()):
            models = _take_extra_words([words for uses in lists.values() for words in uses])
        typed |= _model_flag(list(dict.fromkeys(models)), arguments)

        for flag, uses in lists.items():
            words = uses[-1]
            typed[flag] = words if len(words) > 1 else words[0]
        given = filed | typed
        if "--model" in given and "--models" in given:
            raise SetupError("both a MODEL and a list of models are given: put them all in the list")
        if len(models) > 1 and "--models" in filed:
            raise SetupError("the line and --config both have models: put them all in the file")
        return given

    def _without_value(self, argument: str) -> str:
        """Rewrites `--warmup=false` as `--no-warmup`, since argparse lets no switch have a value."""
        name, equals, text = argument.partition("=")
        if not equals or name not in self._switches:
            return argument
        return name if _boolean(name, text) else f"--no-{name.removeprefix('--')}"

    def _from_file(self, path: str, written: dict[str, Any]) -> Given:
        """Gives each flag of a file, or of one model in it, its first name and its value."""
        given: Given = {}
        for name, value in written.items():
            is_negated = name.startswith("--no-")
            flag = self._flag_named(name.replace("--no-", "--", 1))
            if flag == "--config":
                raise SetupError("a --config file cannot name another")
            if value is None or value == []:
                if flag in map(flag_of, GUARDS):
                    remedy = "give it one, or remove the line to run without one"
                    raise SetupError(f"--config {path} gives {flag.removeprefix('--')} no value: {remedy}")
            elif flag in self._switches:
                given[flag] = _boolean(flag, value) != is_negated
            elif is_negated:
                self._refuse_unknown(name)
            elif flag == "--models":
                if not isinstance(value, list):
                    raise SetupError(f"in --config {path}, `models` must be a list of entries such as `- model: NAME`")
                given[flag] = [self._from_file(path, entry) for entry in value]
            else:
                given[flag] = value
        return given

    def _flag_named(self, name: str) -> str:
        """Finds the flag that a file's key stands for. As on a command line, a unique prefix will do."""
        if name in self._flags:
            return self._flags[name]
        candidates = {flag for spelling, flag in self._flags.items() if spelling.startswith(name)}
        if len(candidates) != 1:
            self._refuse_unknown(name)
        return candidates.pop()

    def _refuse_unknown(self, name: str) -> NoReturn:
        near = difflib.get_close_matches(name, self._flags, n=1, cutoff=TYPO_LIKENESS)
        hint = f"did you mean {near[0]}?" if near else "see --help, and docs/from-vllm.md for vLLM's"
        raise SetupError(f"{name} is not a flag: {hint}")


def _model_flag(models: list[str], arguments: list[str]) -> Given:
    """Several models must open the line. Elsewhere, a second word is more likely a flag's value, and may be a key."""
    if len(models) <= 1:
        return {"--model": models[0]} if models else {}
    opening_words = takewhile(lambda argument: not argument.startswith("-"), arguments)
    if not set(models) <= set(opening_words):
        raise SetupError("the line has more than one MODEL: put each MODEL first, before the flags")
    return {"--models": [{"--model": model} for model in models]}


def _take_extra_words(uses: Sequence[list[str]]) -> list[str]:
    """Leaves each use of a flag one word, and returns the rest, so that `--api-key KEY MODEL` gives one key."""
    extra = []
    for words in uses:
        extra += words[1:]
        del words[1:]
    return extra


def _boolean(flag: str, value: object) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise SetupError(f"{flag} cannot be {value!r}: it must be true or false") from None


def _help_of(field: FieldInfo) -> str:
    text = str(field.description)
    if not field.is_required() and field.default not in (None, []):
        text += f" Default: {str(field.default).lower()}."
    return text.replace("%", "%%")


def _choices_of(field: FieldInfo | None) -> str:
    if field and get_origin(field.annotation) is Literal:
        return "|".join(get_args(field.annotation))
    return "VALUE"
