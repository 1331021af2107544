"""The settings for images, which a server and `LLM` both take."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from paged_inference_engine.api import SetupError

from .values import JsonObject, Words, parse_json

MOST_IMAGES = 999  # in one request, as in vLLM


def _counts_by_kind(value: object) -> Any:
    """Reads JSON, or the form of vLLM's older releases, which is image=4,video=0."""
    if isinstance(value, str) and "=" in value and "{" not in value:
        pairs = (pair.partition("=") for pair in value.split(","))
        return {kind.strip(): parse_json(count) for kind, _, count in pairs}
    return parse_json(value)


def _path_as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


class ImageSettings(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    allowed_media_domains: Words = Field([], description="Hosts from which an image's URL may be fetched.")
    allowed_local_media_path: Annotated[str | None, BeforeValidator(_path_as_text)] = Field(
        None, description="A folder from which a file: URL may be read."
    )
    limit_mm_per_prompt: Annotated[dict[str, Any] | None, BeforeValidator(_counts_by_kind)] = None
    mm_processor_kwargs: JsonObject = None

    def most_images(self) -> int:
        """Returns the number of images that a request may have. vLLM also takes an object with that as its `count`."""
        limit = (self.limit_mm_per_prompt or {}).get("image", MOST_IMAGES)
        count = limit.get("count", MOST_IMAGES) if isinstance(limit, dict) else limit
        if not isinstance(count, int) or count < 0:
            raise SetupError(f'--limit-mm-per-prompt cannot allow {count!r} images: write it as {{"image": 4}}')
        return count
