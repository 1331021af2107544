"""Holds what the families that read images share: their processors' common keys, and checks of their towers."""

from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from ..api.errors import ImagesUnavailable
from ..files.json_files import Json
from ..spec import images
from ..spec.images import ImageRules
from ..spec.model import TowerSpec
from ..spec.model.tower import CHANNELS
from .config import Config, Count, Factor

CLIP_MEAN = 0.48145466, 0.4578275, 0.40821073
CLIP_STD = 0.26862954, 0.26130258, 0.27577711
Resample = Annotated[Count, Field(le=5)]  # This is Pillow's number for a filter.
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3


class Vision(NamedTuple):
    """A family that reads images gives both of these. The engine needs only the first, and a frontend the second."""

    tower: TowerSpec
    rules: ImageRules


class ProcessorConfig(Config):
    # An operator may override these keys. They decide how an image is resized, which the tower need not know.
    adjustable: ClassVar[tuple[str, ...]] = ("resample",)
    resample: Resample
    do_resize: Literal[True] = True
    do_rescale: bool = True
    rescale_factor: Factor = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Factor, Factor, Factor] = (0.5, 0.5, 0.5)

    @classmethod
    def overridden(cls, settings: Json, overrides: Json) -> Json:
        """Returns the keys of the processor's file, with the operator's in their place."""
        return settings | overrides

    @property
    def pixel_scales(self) -> tuple[float, ...]:
        factor = self.rescale_factor if self.do_rescale else 1.0
        if not self.do_normalize:
            return (factor,) * CHANNELS
        return tuple(factor / std for std in self.image_std)

    @property
    def pixel_shifts(self) -> tuple[float, ...]:
        if not self.do_normalize:
            return (0.0,) * CHANNELS
        return tuple(-mean / std for mean, std in zip(self.image_mean, self.image_std, strict=True))


def one_tile(size: images.Size, resample: int) -> images.Tiling:
    """Stretches an image to that size, and does not cut it."""
    return images.Tiling(resizes=(size,), resample=resample, tile=size, overview=False)


def check_heads(width: int, heads: int, *, multiple: int = 1) -> None:
    """Refuses a tower unless its heads are equal, and have such a multiple of channels."""
    if width % (heads * multiple):
        raise ImagesUnavailable(f"the vision tower's {heads} heads do not suit its width of {width}")


def check_agrees(key: str, of_processor: object, of_tower: object) -> None:
    if of_processor != of_tower:
        problem = f"the image processor has {key} {of_processor}, but the tower needs {of_tower}"
        raise ImagesUnavailable(f"{problem}: use the model's own processor files")
