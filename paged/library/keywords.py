"""Checks the keywords of `LLM(...)` before anything is downloaded."""

from collections.abc import Iterable
from difflib import get_close_matches

from paged_common.settings.base import flag_of
from paged_common.settings.images import ImageSettings
from paged_inference_engine.api import EngineConfig

from ..from_vllm.line import ROWS
from ..from_vllm.table import Accepted, Refused

SETTINGS = {"tp", *EngineConfig.model_fields, *ImageSettings.model_fields}


def refuse_unknown(keywords: Iterable[str]) -> None:
    """Raises a `ValueError` that names every keyword that is not a setting, and says what to do about each."""
    refusals = [f"LLM does not take {name}: {_advice(name)}" for name in keywords if name not in SETTINGS]
    if refusals:
        raise ValueError(". ".join(refusals))


def _advice(name: str) -> str:
    """Most of vLLM's keywords are also its flags, so the table of those has the reason."""
    if name in ("kv_offloading_size", "standby"):
        return "only the commands have it, since it needs a supervisor"
    if name == "speculative_config":
        return "give draft and speculative_tokens instead"
    match ROWS.get(flag_of(name)):
        case Accepted(notice=notice):
            return f"leave it out, since {notice}"
        case Refused(reason=reason):
            return reason
    if similar := get_close_matches(name, SETTINGS, n=1, cutoff=0.8):
        return f"the nearest setting is {similar[0]}"
    return "docs/library.md lists those that it takes"
