"""`--hf-overrides`: a model's config.json with some keys changed, as Transformers would see it."""

from paged_inference_engine.api import SetupError
from paged_inference_engine.files.json_files import Json

ROPE_NAMES = ("rope_parameters", "rope_scaling")  # two names for one object. The second wins if a file has both
BESIDE_ROPE = ("rope_theta", "partial_rotary_factor")  # may stand in that object, or beside it


def overridden(config: Json, overrides: Json) -> Json:
    """A value replaces the one in the file, except that a model inside this one (`text_config`) is merged."""
    changed, overrides = _one_spelling(config), _one_spelling(overrides)
    if "text_config" in overrides:
        inner, changes = changed.get("text_config"), overrides["text_config"]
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
    """Otherwise a key in the file would hide an override that is spelt the other way."""
    rest = {key: value for key, value in config.items() if key not in ROPE_NAMES}
    if len(rest) == len(config):
        return rest
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise SetupError(f"--hf-overrides needs RoPE's parameters as a JSON object, not {rope!r}")
    beside = {key: rope[key] for key in BESIDE_ROPE if rope.get(key) is not None}
    return rest | beside | {"rope_parameters": {key: value for key, value in rope.items() if key not in BESIDE_ROPE}}
