"""Reads the settings of a model's image processor."""

from pathlib import Path

from .json_files import Json, read_optional

PROCESSOR_CONFIG = "processor_config.json"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_FILES = PROCESSOR_CONFIG, PREPROCESSOR_CONFIG


def read_image_processor(folder: Path) -> Json | None:
    """Returns None if the folder has no such settings. Transformers 5 nests them in the file of the whole processor."""
    nested = read_optional(folder / PROCESSOR_CONFIG).get("image_processor")
    if isinstance(nested, dict):
        return nested
    return read_optional(folder / PREPROCESSOR_CONFIG) or None
