"""Parses the LoRA adapters that a launch line names, and checks that each was made for the model that is served."""

import json
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from paged_inference_engine.api import SetupError
from paged_inference_engine.files.adapter import ADAPTER_CONFIG
from paged_inference_engine.files.json_files import read_json

from .model_files import fetch_adapter

log = logging.getLogger("paged.files")

MAX_NAME = 256  # characters
FORMS = 'write each as NAME=SOURCE, or as {"name": "NAME", "path": "SOURCE"}'


@dataclass(frozen=True, slots=True)
class Adapter:
    name: str
    source: str  # a Hugging Face id, a folder or an S3 URL
    base: str = ""  # the model that the operator says it is for, whatever its own files say


def parse_adapters(entries: Iterable[object]) -> list[Adapter]:
    """Raises `ValueError` with the reason if an entry is not valid."""
    adapters = list(map(_parse, entries))
    names = [adapter.name for adapter in adapters]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two adapters are named {repeated[0]!r}")
    return adapters


def fetch_adapters(adapters: Iterable[Adapter], *, weights: bool) -> dict[str, Path]:
    """Returns the folder of each adapter, by name."""
    return {adapter.name: fetch_adapter(adapter.source, weights=weights) for adapter in adapters}


def check_bases(adapters: Iterable[Adapter], folders: dict[str, Path], model: str, *, remedy: str = "") -> None:
    """Another model of the same shape would take an adapter's tensors, and answer badly.

    Only the names tell. Mirrors and copies add to a name, and a folder may have any, so those are only warned of.
    `remedy` says how to overrule the check, where that is not done on a launch line.
    """
    for adapter in adapters:
        base = read_json(folders[adapter.name] / ADAPTER_CONFIG).get("base_model_name_or_path")
        if adapter.base == model or not (base and isinstance(base, str)):
            continue
        ours = _last_part(model)
        theirs = _last_part(base)
        problem = f"adapter {adapter.name} was made for {base!r}, and the model is {model}"
        if ours not in theirs and theirs not in ours and _is_hub_id(model) and _is_hub_id(base):
            meant = json.dumps({"name": adapter.name, "path": adapter.source, "base_model_name": model})
            overruling = remedy or f"give the adapter as '{meant}'"
            raise SetupError(f"the {problem}: serve that one or, if this is meant, {overruling}")
        if ours != theirs:
            log.warning("The %s: unless those are the same weights, its answers will be poor", problem)


def _parse(entry: object) -> Adapter:
    if isinstance(entry, str) and entry.lstrip().startswith("{"):
        entry = json.loads(entry)
    match entry:
        case str():
            name, _, source = entry.partition("=")
            adapter = Adapter(name, source)
        case {"name": str(name), "path": str(source), **rest}:
            adapter = Adapter(name, source, str(rest.get("base_model_name") or ""))
        case _:
            raise ValueError(FORMS)
    if not (adapter.name and adapter.source):
        raise ValueError(FORMS)
    if len(adapter.name) > MAX_NAME or not adapter.name.isprintable():
        raise ValueError(f"an adapter's name must be up to {MAX_NAME} printable characters")
    return adapter


def _last_part(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].lower()


def _is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).exists()
