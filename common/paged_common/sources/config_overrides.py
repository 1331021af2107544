"""Applies `--hf-overrides` to a model's config.json, as Transformers would."""

from paged_inference_engine.api import SetupError
from paged_inference_engine.files.json_files import Json

ROPE_NAMES = ("rope_parameters", "rope_scaling")  # These name one object. The second wins if a file has both.
BESIDE_ROPE = ("rope_theta", "partial_rotary_factor")  # These may stand in that object, or beside it.


def overridden(config: Json, overrides: Json) -> Json:
    """A value replaces the one in the file, except that a model inside this one (`text_config`) is merged."""
    changed = _one_spelling(config)
    overrides = _one_spelling(overrides)
    if "text_config" in overrides:
        inner = changed.get("text_config")
        changes = overrides["text_config"]
        if not (isinstance(inner, dict) and isinstance(changes, dict)):
            raise SetupError("--hf-overrides has a text_config that the model's does not match: give its keys outside")
        overrides["text_config"] = _merged(_one_spelling(inner), _one_spelling(changes))
    return changed | overrides


def language_config(config: Json) -> Json:
    """A multimodal model keeps its language model's keys in `text_config`."""
    return config | inner if isinstance(inner := config.get("text_config"), dict) else config


def _merged(values: Json, changes: Json) -> Json:
    both = [key for key in changes if isinstance(values.get(key), dict) and isinstance(changes[key], dict)]
    return values | changes | {key: _merged(values[key], changes[key]) for key in both}


def _one_spelling(config: Json) -> Json:
    """Spells RoPE's keys one way, so that a key in the file cannot hide an override that is spelt the other way."""
    rest = {key: value for key, value in config.items() if key not in ROPE_NAMES}
    if len(rest) == len(config):
        return rest
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise SetupError(f"--hf-overrides needs RoPE's parameters as a JSON object, not {rope!r}")
    beside = {key: rope[key] for key in BESIDE_ROPE if rope.get(key) is not None}
    return rest | beside | {"rope_parameters": {key: value for key, value in rope.items() if key not in BESIDE_ROPE}}
