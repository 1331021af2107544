"""Refuses a request that an engine could never serve."""

from dataclasses import replace
from numbers import Integral

from ..api import Adapter, Image, ImageInput, Info, PoolingParams, Questions, Request, RequestError


def check_request(request: Request, info: Info) -> None:
    if not _are_integers(request.tokens):
        raise RequestError("tokens must be a list of integers", "tokens")
    info.limits.check(request.tokens, request.sampling)
    for name, value in (("prompt_len", request.prompt_len), ("score_from", request.score_from)):
        if value is not None and not 1 <= value <= len(request.tokens):
            raise RequestError(f"{name} must be from 1 to the number of tokens, {len(request.tokens)}", name)
    if isinstance(request.adapter, Adapter):
        if request.adapter.made_for is not info:
            raise RequestError(f"the adapter {request.adapter.name!r} was read by another engine", "adapter")
    elif request.adapter is not None and request.adapter not in info.adapters:
        raise RequestError(f"there is no adapter {request.adapter!r}; loaded: {list(info.adapters)}", "adapter")
    if request.adapter is None and info.needs_adapter:
        raise RequestError("this checkpoint has no head to classify with: name an adapter that carries one", "model")
    if request.images:
        _check_images(request, info)
    if isinstance(request.pooling, Questions) and info.task != "decision":
        raise RequestError("this model has no head that decides questions", "pooling")
    if isinstance(request.pooling, PoolingParams) and info.task != "pooling":
        raise RequestError("this is not an embedding or scoring model", "pooling")
    if info.task != "generate":
        if request.sampling.max_tokens != 0 or request.score_from or not request.pooling:
            kind = "a decision" if info.task == "decision" else "an embedding or scoring"
            raise RequestError(f"this is {kind} model, which gives neither text nor logprobs", "model")
        request.pooling.check(len(request.tokens))


def has_room_for_tile(info: Info, tile_tokens: int, length: int) -> bool:
    """Says whether the pool can hold a window and a whole bidirectional tile, for a sequence that runs alone."""
    if not (info.images and info.images.bidirectional):
        return True
    limits = info.limits
    stores = limits.geometry.stores
    widened = tuple(replace(store, window=store.window + tile_tokens) if store.window else store for store in stores)
    return replace(limits.geometry, stores=widened).pages_for(min(length + 1, limits.context)) <= limits.pages


def _check_images(request: Request, info: Info) -> None:
    takes = info.images
    if takes is None:
        raise RequestError("this model is served without a vision tower, so it takes no images", "images")
    end_before = 0
    for index, image in enumerate(request.images):
        if not end_before <= image.start < image.end <= (request.prompt_len or len(request.tokens)):
            raise RequestError(f"image {index} must lie inside the prompt, after the image before it", "images")
        end_before = image.end
        if problem := _problem_with_tiles(image, takes) or _problem_with_tokens(image, takes, request.tokens):
            raise RequestError(f"image {index} {problem}", "images")
        _, height, width, _ = image.pixels.tiles.shape
        if not has_room_for_tile(info, takes.tokens_in(height, width), len(request.tokens)):
            raise RequestError(f"the KV cache is too small to compute image {index} in this prompt", "images")


def _problem_with_tiles(image: Image, takes: ImageInput) -> str | None:
    tiles, height, width, _ = image.pixels.tiles.shape
    size = f"has tiles of {width} x {height} pixels"
    if takes.tile_side and not height == width == takes.tile_side:
        return f"{size}, but the model takes {takes.tile_side} x {takes.tile_side}"
    if not takes.tile_side and (height % takes.token_side or width % takes.token_side):
        return f"{size}, but the model takes multiples of {takes.token_side}"
    if takes.tokens_in(height, width) > takes.most_tokens:
        return f"{size}, which are more than the model's {takes.most_tokens} image tokens"
    if takes.unbroken and tiles > 1:
        return f"has {tiles} tiles, but the model takes one for each image"
    return None


def _problem_with_tokens(image: Image, takes: ImageInput, prompt: list[int]) -> str | None:
    tiles, height, width, _ = image.pixels.tiles.shape
    tokens = prompt[image.start : image.end]
    needed = tiles * takes.tokens_in(height, width)
    found = tokens.count(takes.token_id)
    if found != needed:
        return f"needs {needed} image tokens (id {takes.token_id}), but its place in the prompt has {found}"
    first = tokens.index(takes.token_id)
    if takes.unbroken and tokens[first : first + needed].count(takes.token_id) != needed:
        return "has other tokens between its image tokens, which this model does not allow"
    return None


def _are_integers(tokens: object) -> bool:
    """Judges the tokens by the type of their sum, which is far quicker than a look at each."""
    try:
        return isinstance(tokens, list | tuple | range) and isinstance(sum(tokens), Integral)
    except TypeError:
        return False
