"""Turns the config.json of a separate draft head into a `DraftSpec`. The file says which method the head is for.

Each method has its authors' own layout, and most have that of the speculators library too.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from ...api.errors import DraftUnavailable, SetupError
from ...files.json_files import Json, problem_in, read_json
from ...files.quantization import read_quantization
from ...spec.model import ModelSpec
from ...spec.model.drafts import DraftSpec
from ..config import Config
from .dflash import dflash, dflash2, dspark
from .eagle3 import eagle3
from .fitting import DoesNotFit
from .gemma4_assistant import gemma4_assistant

Describe = Callable[[Json, ModelSpec], DraftSpec]

SPECULATORS: dict[str, Describe] = {"eagle3": eagle3, "dflash": dflash, "dflash2": dflash2, "dspark": dspark}
# An architecture's name holds one of these words. The first that matches counts.
ARCHITECTURES: dict[str, Describe] = {"Eagle3": eagle3, "DSpark": dspark, "DFlash2": dflash2, "DFlash": dflash}
ASSISTANTS = "gemma4_assistant", "gemma4_unified_assistant"


class _Identity(Config):
    model_type: str = ""
    speculators_model_type: str = ""
    architectures: list[str] = []
    draft_vocab_size: int | None = None


def read_draft(folder: Path, target: ModelSpec) -> DraftSpec:
    """Raises `DraftUnavailable` for a method that the engine lacks, and `SetupError` for a head that does not fit."""
    path = folder / "config.json"
    config = read_json(path)
    try:
        draft = _method(_Identity.model_validate(config), folder)(config, target)
    except ValidationError as errors:
        raise SetupError(f"{path} {problem_in(errors)}") from None
    except DoesNotFit as problem:
        raise SetupError(f"the draft head in {folder} was made for another model: {problem}") from None
    return replace(draft, folder=folder, quantization=read_quantization(folder, config))


def _method(head: _Identity, folder: Path) -> Describe:
    architectures = " ".join(head.architectures)
    if head.speculators_model_type:
        describe = SPECULATORS.get(head.speculators_model_type)
    elif head.model_type in ASSISTANTS:
        describe = gemma4_assistant
    elif architectures == "LlamaForCausalLM" and head.draft_vocab_size:  # EAGLE-3's authors give theirs no other name.
        describe = eagle3
    else:
        describe = next((describe for word, describe in ARCHITECTURES.items() if word in architectures), None)
    if describe is None:
        kind = head.speculators_model_type or architectures or head.model_type or "of no known kind"
        supported = "EAGLE-3, DFlash, DFlash2, DSpark and Gemma 4's assistant"
        raise DraftUnavailable(f"the head in {folder} is {kind}, and only {supported} are supported")
    return describe
