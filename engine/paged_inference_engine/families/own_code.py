"""Refuses a model that embeds or scores if its files say that it is not the stock model of its `model_type`.

Many such models are decoders that were trained to attend in both directions. Their tensors fit the stock model, which
would give plausible vectors that are wrong. A model that generates is never refused here.
"""

import re
from pathlib import Path

from ..api import SetupError
from ..files.json_files import Json, read_optional
from ..files.task import TRANSFORMER_SETTINGS, Classifier, Embedder, Task, TokenScorer

# Transformers loads each kind of model with one of these classes, so only that entry of `auto_map` matters.
AUTO_CLASSES = {
    Embedder: "AutoModel",
    Classifier: "AutoModelForSequenceClassification",
    TokenScorer: "AutoModelForCausalLM",
}
STOCK_CODE = re.compile(r"(.*--)?modeling_phi3\.Phi3\w+")  # Phi-3 ships the code that Transformers took over.
LOADING_ARGUMENTS = "config_args", "config_kwargs", "model_args", "model_kwargs"  # sentence-transformers passes these
BOTH_WAYS = re.compile(r"bi_?direction|non_?causal", re.IGNORECASE)
BOTH_WAYS_CLASS = re.compile(r"Bi[Dd]irection|Bi(Model|For|Encoder)")


def check_is_stock(folder: Path, config: Json, task: Task, *, causal: bool) -> None:
    """`causal` says how the stock model attends."""
    _check_auto_map(folder / "config.json", config, AUTO_CLASSES[type(task)])
    settings = read_optional(folder / TRANSFORMER_SETTINGS)
    places = [("config.json", config), ("config.json", config.get("text_config"))]
    places += [(TRANSFORMER_SETTINGS, settings.get(name)) for name in LOADING_ARGUMENTS]
    for file, keys in places:
        for key, value in keys.items() if isinstance(keys, dict) else ():
            if _says_causal(key, value) == (not causal):
                supported = "only to earlier tokens" if causal else "in both directions"
                problem = f"{folder / file} has {key} {value!r}, which is not supported"
                raise SetupError(f"{problem}: a model of this model_type attends {supported} here")


def _check_auto_map(path: Path, config: Json, auto_class: str) -> None:
    auto_map = config.get("auto_map")
    own_class = auto_map.get(auto_class) if isinstance(auto_map, dict) else None
    if own_class and not STOCK_CODE.fullmatch(str(own_class)):
        remedy = """if it computes what Transformers' own class does, add --hf-overrides '{"auto_map": null}'"""
        raise SetupError(f"{path} has an auto_map to {own_class}, and a checkpoint's own code is never run: {remedy}")


def _says_causal(key: str, value: object) -> bool | None:
    """Returns whether the key asks for causal attention, or None if it says nothing about attention's direction."""
    if key == "architectures" and isinstance(value, list):
        return False if any(BOTH_WAYS_CLASS.search(str(name)) for name in value) else None
    if isinstance(value, bool):
        if BOTH_WAYS.search(key):
            return False if value else None  # False is a default that a library has spelt out.
        return value if re.search(r"causal($|_att|_mask)", key) else None
    if isinstance(value, str) and re.search("attn|attention", key):
        return False if BOTH_WAYS.search(value) or (BOTH_WAYS.search(key) and value == "all") else None
    return None
