"""A worker's decoding threads are shared fairly among its requests."""

import hashlib
import threading

import pytest

from paged_common.link.messages import PlacedImage, Submit
from paged_inference_engine import Sampling
from paged_inference_engine.spec.images import Size, Tiling
from paged_worker import images
from tests.pictures import noise, saved

TILING = Tiling(resizes=(Size(8, 8),), resample=1, tile=Size(8, 8), overview=False)


class Watched:
    """Holds a decoder with one thread, which notes each image's place and stops in the first until it is let go."""

    def __init__(self, monkeypatch):
        self.places = []
        self.has_begun = threading.Event()
        self.may_go = threading.Event()
        self._decode = images.decode
        monkeypatch.setattr(images, "decode", self._noting_decode)
        monkeypatch.setattr(images, "DECODING_THREADS", 1)
        self._decoder = images.ImageDecoder()

    def prepare(self, name, seeds):
        files = {hashlib.sha256(file).digest(): file for file in (saved(noise(9, 9, seed)) for seed in seeds)}
        placed = tuple(
            PlacedImage(start=n, end=n + 1, digest=digest, tiling=TILING, place=f"{name}.{n}")
            for n, digest in enumerate(files)
        )
        submit = Submit(name, tokens=[0] * len(files), prompt_len=len(files), sampling=Sampling(), images=placed)
        return self._decoder.prepare(submit, files)

    def _noting_decode(self, data, place):
        self.places.append(place)
        self.has_begun.set()
        assert self.may_go.wait(30)
        return self._decode(data, place)


@pytest.fixture
def watched(monkeypatch):
    return Watched(monkeypatch)


def test_a_request_waits_for_only_one_of_anothers_images(watched):
    album = watched.prepare("album", range(4))
    single = watched.prepare("single", [9])
    watched.may_go.set()
    assert [image.start for image in album.result(30)] == [0, 1, 2, 3]
    assert len(single.result(30)) == 1
    assert watched.places == ["album.0", "single.0", "album.1", "album.2", "album.3"]


def test_no_further_image_is_decoded_for_a_client_that_has_left(watched):
    album = watched.prepare("album", range(4))
    assert watched.has_begun.wait(30)
    album.cancel()
    watched.may_go.set()
    watched.prepare("later", [8, 9]).result(30)
    assert watched.places == ["album.0", "later.0", "later.1"]
