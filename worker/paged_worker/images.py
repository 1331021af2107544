"""Decodes requests' images on other threads, and remembers the latest, since a chat sends them again in each turn."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import PIL.Image

from paged_common.images.decoding import cut_into_tiles, decode
from paged_common.link.messages import PlacedImage, Submit
from paged_inference_engine.api import Image, Pixels, RequestError
from paged_inference_engine.spec.images import Tiling

DECODING_THREADS = 2  # This also bounds the memory that decoding takes.
REMEMBERED_BYTES = 2**29

Images = tuple[Image, ...]
# The salt is part of it, or a quick reply could tell one client which images another has sent.
_Key = tuple[str, bytes, Tiling]


class ImageDecoder:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(DECODING_THREADS, "images")
        self._lock = threading.Lock()  # It guards the two that follow.
        self._remembered: OrderedDict[_Key, Pixels] = OrderedDict()  # The least recently used is first.
        self._remembered_bytes = 0

    def prepare(self, submit: Submit, files: Mapping[bytes, bytes]) -> Future[Images]:
        """Returns at once. `files` has the contents of the request's images, by their digests."""
        result: Future[Images] = Future()
        self._threads.submit(self._take_turn, submit, dict(files), [], result)
        return result

    def _take_turn(
        self, submit: Submit, files: Mapping[bytes, bytes], images: list[Image], result: Future[Images]
    ) -> None:
        """Decodes at most one more of a request's images, and then queues the request again behind the others.

        So a request with many large images holds up nobody for long, and cancelling `result` ends its work.
        """
        if result.cancelled():
            return
        with suppress(InvalidStateError):  # It may be cancelled meanwhile.
            try:
                self._add_next(submit, files, images)
                if len(images) == len(submit.images):
                    result.set_result(tuple(images))
                else:
                    self._threads.submit(self._take_turn, submit, files, images, result)
            except Exception as error:
                result.set_exception(error)

    def _add_next(self, submit: Submit, files: Mapping[bytes, bytes], images: list[Image]) -> None:
        """Extends `images` up to and including the next one that is not remembered."""
        for placed in submit.images[len(images) :]:
            key = submit.sampling.cache_salt, placed.digest, placed.tiling
            remembered = self._recall(key)
            pixels = remembered or self._remember(key, _pixels_of(placed, files))
            images.append(Image(pixels, placed.start, placed.end))
            if not remembered:
                return

    def _recall(self, key: _Key) -> Pixels | None:
        with self._lock:
            if key in self._remembered:
                self._remembered.move_to_end(key)
            return self._remembered.get(key)

    def _remember(self, key: _Key, pixels: Pixels) -> Pixels:
        """Returns the pixels to use, which are another thread's if that has decoded the same image meanwhile."""
        with self._lock:
            if key in self._remembered:
                return self._remembered[key]
            self._remembered[key] = pixels
            self._remembered_bytes += pixels.tiles.nbytes
            while self._remembered_bytes > REMEMBERED_BYTES:
                _, oldest = self._remembered.popitem(last=False)
                self._remembered_bytes -= oldest.tiles.nbytes
            return pixels


def _pixels_of(placed: PlacedImage, files: Mapping[bytes, bytes]) -> Pixels:
    if placed.digest not in files:
        raise RequestError(f"the worker was not sent the image at {placed.place}", placed.place)
    return resized_pixels(decode(files[placed.digest], placed.place), placed.tiling)


def resized_pixels(image: PIL.Image.Image, tiling: Tiling) -> Pixels:
    return Pixels(np.stack([np.asarray(tile) for tile in cut_into_tiles(image, tiling)]))
