"""The environment and `.env`, apart from the settings in them: typos, and what other programs leave there."""

import difflib
import logging
import os
import re
from collections.abc import Collection

from dotenv import dotenv_values

from paged_inference_engine.api import SetupError

log = logging.getLogger("paged.settings")

PREFIX = "PAGED_"
SHORT_NAMES = {"tp": "tensor_parallel_size", "dp": "data_parallel_size"}
_SERVICE_NAME = re.compile(r"\w+_(SERVICE_HOST|SERVICE_PORT\w*|PORT_\d+_(TCP|UDP|SCTP)\w*)", re.IGNORECASE)
_SERVICE_URL = re.compile(r"\w+_PORT=(tcp|udp|sctp)://.*", re.IGNORECASE)


def is_service_link(name: str, value: str | None) -> bool:
    """Kubernetes tells a pod of every Service in its namespace. One named `paged` sets PAGED_PORT to a URL."""
    return bool(_SERVICE_NAME.fullmatch(name) or _SERVICE_URL.fullmatch(f"{name}={value}"))


def given_variables() -> dict[str, str]:
    """Those that a person set, and that are not empty. The environment wins over `.env`."""
    both = [*dotenv_values(".env", encoding="utf-8-sig").items(), *os.environ.items()]
    return {name: value for name, value in both if value and not is_service_link(name, value)}


def check_names(known: Collection[str]) -> None:
    """A near miss of a setting is a typo. Anything else only gets a warning, since it may be another program's."""
    for variable in given_variables():
        name = variable.lower().removeprefix(PREFIX.lower())
        if variable.upper().startswith(PREFIX) and name not in known:
            near = [SHORT_NAMES[name]] if name in SHORT_NAMES else difflib.get_close_matches(name, known, 1, 0.75)
            if near:
                raise SetupError(f"{variable} is not a setting: did you mean {PREFIX}{near[0].upper()}?")
            log.warning("%s is not a setting, and is ignored", variable)
