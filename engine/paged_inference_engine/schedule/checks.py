"""Refuses a request that an engine could never serve."""

from numbers import Integral

from ..api import Adapter, ImageInput, Info, PoolingParams, Questions, Request, RequestError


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
        _check_images(request, info.images)
    if isinstance(request.pooling, Questions) and info.task != "decision":
        raise RequestError("this model has no head that decides questions", "pooling")
    if isinstance(request.pooling, PoolingParams) and info.task != "pooling":
        raise RequestError("this is not an embedding or scoring model", "pooling")
    if info.task != "generate":
        if request.sampling.max_tokens != 0 or request.score_from or not request.pooling:
            kind = "a decision" if info.task == "decision" else "an embedding or scoring"
            raise RequestError(f"this is {kind} model, which gives neither text nor logprobs", "model")
        request.pooling.check(len(request.tokens))


def _check_images(request: Request, takes: ImageInput | None) -> None:
    if takes is None:
        raise RequestError("this model is served without a vision tower, so it takes no images", "images")
    end_before = 0
    for index, image in enumerate(request.images):
        if not end_before <= image.start < image.end <= (request.prompt_len or len(request.tokens)):
            raise RequestError(f"image {index} must lie inside the prompt, after the image before it", "images")
        end_before = image.end
        tiles, height, width, _ = image.pixels.tiles.shape
        if not height == width == takes.tile_side:
            sizes = f"{width} x {height} pixels, but the model takes {takes.tile_side} x {takes.tile_side}"
            raise RequestError(f"image {index} has tiles of {sizes}", "images")
        needed = tiles * takes.tokens_in(height, width)
        found = request.tokens[image.start : image.end].count(takes.token_id)
        if found != needed:
            problem = f"needs {needed} image tokens (id {takes.token_id}), but its place in the prompt has {found}"
            raise RequestError(f"image {index} {problem}", "images")


def _are_integers(tokens: object) -> bool:
    """Judges the tokens by the type of their sum, which is far quicker than a look at each."""
    try:
        return isinstance(tokens, list | tuple | range) and isinstance(sum(tokens), Integral)
    except TypeError:
        return False
