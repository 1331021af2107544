"""Turns the images that a request names into ones that its prompt can hold. It decodes none of their pixels."""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from paged_common.images.header import MAX_PIXELS, BadImage, open_image
from paged_common.settings.images import ImageSettings
from paged_inference_engine.api.errors import ImagesUnavailable
from paged_inference_engine.families import read_vision

from ..chat.form import Chat
from ..chat.images import ChatImage, ChatImages, ImageSource, images_refused
from ..threads.cancellation import check_cancelled, in_thread
from .locations import locate, refuses_shrinking

log = logging.getLogger("paged.frontend")

MAX_REQUEST_PIXELS = 2**30  # The workers decode no more for one request. That is over 80 photos of 12 megapixels.
HEADER_THREADS = 2  # Opening a file copies it, so few are opened at once.


class ImageReader:
    def __init__(self, model_dir: Path, settings: ImageSettings) -> None:
        """The settings are checked only for a model that reads images, since no other uses them."""
        self._vision = None
        self._refusal = "this model is served for text only"
        try:
            self._vision = read_vision(model_dir, settings.mm_processor_kwargs)
        except ImagesUnavailable as error:
            log.warning("Images will be refused: %s", error)
            self._refusal += ", for a reason that the server logged when it started"
        self._threads = ThreadPoolExecutor(HEADER_THREADS, "images")
        self._most_images = 0
        if self._vision:
            from .fetching import Fetcher  # aiohttp takes a tenth of a frontend's start to import.

            self._most_images = settings.most_images()
            self._fetcher = Fetcher(settings.allowed_media_domains, settings.allowed_local_media_path)

    @property
    def takes_images(self) -> bool:
        return self._most_images > 0

    async def read(self, chat: Chat, *, has_tower: bool) -> Chat:
        """Returns the chat with `images` in place of its `image_sources`. `has_tower` describes the engine."""
        return replace(chat, image_sources={}, images=await self.read_sources(chat.image_sources, has_tower=has_tower))

    async def read_sources(self, sources: dict[str, ImageSource], *, has_tower: bool) -> ChatImages:
        """Returns each image under the key of its source, in the same order."""
        if not self._vision:
            raise images_refused(sources, self._refusal)
        if not has_tower:
            raise images_refused(sources, "this model is served without its vision tower, as by --language-model-only")
        if len(sources) > self._most_images:
            extra = list(sources.values())[self._most_images]
            limit = f"--limit-mm-per-prompt allows {self._most_images}"
            raise BadImage(extra.place, f"the request has {len(sources)} images, and {limit}")

        located = await in_thread(lambda: {source.place: locate(source) for source in sources.values()})
        files = {place: found for place, found in located.items() if isinstance(found, bytes)}
        if urls := {place: found for place, found in located.items() if isinstance(found, str)}:
            files |= await self._fetcher.fetch(urls)
        return await in_thread(self._laid_out, sources, files, executor=self._threads)

    def _laid_out(self, sources: dict[str, ImageSource], files: dict[str, bytes]) -> ChatImages:
        assert self._vision
        tower, rules = self._vision
        by_mark = {}
        pixels = 0
        for mark, source in sources.items():
            check_cancelled()
            place = source.place
            file = files[place]
            size = open_image(file, place).size
            pixels += min(size.width * size.height, MAX_PIXELS)
            if pixels > MAX_REQUEST_PIXELS:
                raise BadImage(place, f"a request's images may have {MAX_REQUEST_PIXELS:,} pixels in all")
            layout = rules.layout(size)
            read_at = layout.tiling.resizes[-1]
            if refuses_shrinking(source) and (size.width > read_at.width or size.height > read_at.height):
                raise BadImage(place, f"the model would read it at only {read_at.width} x {read_at.height} pixels")
            by_mark[mark] = ChatImage(place=place, file=file, digest=hashlib.sha256(file).digest(), layout=layout)
        return ChatImages(
            by_mark=by_mark, placeholder=rules.placeholder, image_token=rules.image_token, token_id=tower.token_id
        )
