"""Turns an image into what a person sees, in 8-bit RGB, and cuts that into a model's tiles."""

from PIL import Image, ImageMath

from paged_inference_engine.spec.images import Tiling

from .header import BadImage, open_image


def decode(data: bytes, place: str) -> Image.Image:
    """Returns the file's first frame, upright and in RGB."""
    image, _, turn = open_image(data, place)
    try:
        image.load()
        return as_seen(image, turn)
    except Exception:  # Pillow's decoders raise errors of many kinds.
        raise BadImage(place, f"its {image.format} data is damaged or cut short") from None


def as_seen(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    """Returns the image in RGB, laid over white if it is transparent, and turned upright."""
    if image.mode.startswith("I"):
        image = _grey_in_8_bits(image)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def cut_into_tiles(image: Image.Image, tiling: Tiling) -> list[Image.Image]:
    for size in tiling.resizes:
        image = image.resize(size, tiling.resample)
    width, height = tiling.tile
    tiles = [
        image.crop((left, top, left + width, top + height))
        for top in range(0, image.height, height)
        for left in range(0, image.width, width)
    ]
    if tiling.overview:
        tiles.append(image.resize(tiling.tile, tiling.resample))
    return tiles


def _grey_in_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey. Pillow's own conversion clips it, which turns all but the darkest shades white."""
    wide = image.convert("I")
    grey = wide.point(lambda value: value / 257 + 0.5).convert("L")
    if (clear := image.info.get("transparency")) is not None:
        grey.info.pop("transparency", None)
        alpha = ImageMath.lambda_eval(lambda given: (given["wide"] != clear) * 255, wide=wide)
        grey.putalpha(alpha.convert("L"))
    return grey
