"""Learns which reasoning efforts a template knows, and maps each of the APIs' efforts to the nearest of those."""

import re
from collections.abc import Callable

from ..form import EFFORTS, Effort

_INVENTED = "heroic"
_NO_THINK = "no_think"  # This is Hy3's word for "none".
_USUAL: tuple[Effort, ...] = "low", "medium", "high"


def effort_variables(effort: str) -> dict[str, str]:
    """Returns the template variables that hold an effort. The second is Muse Glimmer's name."""
    return {"reasoning_effort": effort, "reasoning_strength": effort}


def learn_efforts(prompt_with: Callable[[str], str], source: str) -> dict[Effort, str]:
    """`prompt_with` renders a small chat with an effort, and returns "" if the template refuses that."""
    known = _known_efforts(prompt_with, source)
    names_no_think = re.search(f"['\"]{_NO_THINK}['\"]", source)
    without_thought = prompt_with(_NO_THINK) if names_no_think and "none" not in known else ""
    if without_thought:  # A template may treat every word that it does not know as that one.
        known = [effort for effort in known if prompt_with(effort) != without_thought]
    efforts: dict[Effort, str] = {effort: _nearest(effort, known) for effort in EFFORTS}
    if without_thought:
        efforts["none"] = _NO_THINK
    return efforts


def _known_efforts(prompt_with: Callable[[str], str], source: str) -> list[Effort]:
    """A template knows an effort if it treats it otherwise than an invented word."""
    invented = prompt_with(_INVENTED)
    prompts = {effort: prompt for effort in EFFORTS if (prompt := prompt_with(effort))}
    distinct = [effort for effort, prompt in prompts.items() if prompt != invented.replace(_INVENTED, effort)]
    if not invented:
        return distinct  # it refuses all others
    if _INVENTED in invented:
        return [*distinct, *_USUAL]  # it prints any word, as gpt-oss's does, whose model was trained on these three
    if not distinct:
        return []  # it reads no effort
    # All other words give its default effort. That is the one that it names, or else an ordinary one.
    others = [effort for effort in prompts if effort not in distinct]
    named = [effort for effort in others if f"'{effort}'" in source or f'"{effort}"' in source]
    return [*distinct, *(named or ["medium"])]


def _nearest(effort: Effort, known: list[Effort]) -> Effort:
    """Of two that are equally near, the higher wins. A request for any thinking at all never becomes "none"."""
    candidates = [each for each in reversed(EFFORTS) if each in known and (each != "none" or effort == "none")]
    return min(candidates, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)), default=effort)
