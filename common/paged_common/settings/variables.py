"""Settings as `PAGED_*` variables: their values, and their misspellings."""

import difflib
import logging
from collections.abc import Collection

from paged_inference_engine.api import SetupError

from ..sources.environment import read_variables

log = logging.getLogger("paged.settings")

PREFIX = "PAGED_"
SECRETS = ("api_key", "admin_key", "link_secret")
GUARDS = (*SECRETS, "tenants")  # If an empty value of one of these counted as unset, the server could start open.
FALLBACKS = {"api_key": "VLLM_API_KEY"}  # A server that had a key under vLLM must never come up open.
SHORT_NAMES = {"tp": "tensor_parallel_size", "dp": "data_parallel_size"}
TYPO_LIKENESS = 0.75  # A name that is this much like a setting's is taken for a misspelling of it.


def variable_of(setting: str) -> str:
    return PREFIX + setting.upper()


def values_from_variables(settings: Collection[str], dotenv: str | None) -> dict[str, str]:
    """Returns the text of each of these settings that a variable gives.

    An empty variable counts as unset, since that is how Compose passes one on. But an empty secret usually means that
    a substitution has failed, and to ignore it would start the server open.
    """
    variables = read_variables(dotenv)
    values = {}
    for setting in settings:
        names = [name for name in (variable_of(setting), FALLBACKS.get(setting)) if name in variables]
        texts = [variables[name] for name in names if variables[name]]
        if texts:
            values[setting] = texts[0]
        elif names and setting in GUARDS:
            raise SetupError(f"{names[0]} is set but empty: give it a value, or remove it to run without one")
    return values


def check_names(known: Collection[str]) -> None:
    """A near miss of a setting is a typo. Anything else only gets a warning, since it may be another program's."""
    for variable, value in read_variables().items():
        name = variable.removeprefix(PREFIX).lower()
        if not value or not variable.startswith(PREFIX) or name in known:
            continue
        if name in SHORT_NAMES:
            near = [SHORT_NAMES[name]]
        else:
            near = difflib.get_close_matches(name, known, n=1, cutoff=TYPO_LIKENESS)
        if near:
            raise SetupError(f"{variable} is not a setting: did you mean {variable_of(near[0])}?")
        log.warning("%s is not a setting, and is ignored", variable)
