"""The one reader of the environment's variables and of `./.env`."""

import io
import os
import re
from pathlib import Path

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from paged_inference_engine.api import SetupError

DOTENV = ".env"
_OUR_LINE = re.compile(r"^\s*(?:export\s+)?((?:PAGED|VLLM)_\w+)", re.IGNORECASE)
_SERVICE_NAME = re.compile(r"\w+_(SERVICE_HOST|SERVICE_PORT\w*|PORT_\d+_(TCP|UDP|SCTP)\w*)", re.IGNORECASE)
_SERVICE_URL = re.compile(r"\w+_PORT=(tcp|udp|sctp)://.*", re.IGNORECASE)


def read_variables(dotenv: str | None = DOTENV) -> dict[str, str]:
    """Returns the variables that a person has set, with their names in upper case.

    The environment wins over the file. A value is empty only if neither of them gives it any text.
    """
    lines = _read_dotenv(Path(dotenv)) if dotenv else {}
    variables: dict[str, str] = {}
    for name, value in (*lines.items(), *os.environ.items()):
        if _is_service_link(name, value):
            continue
        if value or name.upper() not in variables:
            variables[name.upper()] = value
    return variables


def _read_dotenv(path: Path) -> dict[str, str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (FileNotFoundError, IsADirectoryError):  # Some people give this name to a virtual environment.
        return {}
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text: save it again as UTF-8") from None

    # The library skips a line that it cannot parse, and a server whose key was on that line would start open.
    for line in parse_stream(io.StringIO(text)):
        if line.error and (ours := _OUR_LINE.match(line.original.string)):
            raise SetupError(f"{path} has a bad line for {ours[1]}: write it as {ours[1]}=VALUE, and close any quotes")
    return {name: value or "" for name, value in dotenv_values(stream=io.StringIO(text)).items()}


def _is_service_link(name: str, value: str) -> bool:
    """Kubernetes tells a pod of every Service in its namespace. One that is named `paged` sets PAGED_PORT to a URL."""
    return bool(_SERVICE_NAME.fullmatch(name) or _SERVICE_URL.fullmatch(f"{name}={value}"))
