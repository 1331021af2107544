"""Random schedules with images, over every mix of stores, on the fake device."""

import dataclasses
import random
from collections import Counter

import numpy as np
import pytest

from paged_inference_engine import Engine, Image, Pixels, Request, Sampling
from paged_inference_engine.families import read_spec
from paged_inference_engine.schedule import pacing
from paged_inference_engine.schedule.tiles import TowerCost
from tests.engine.fake_device import ADAPTERS, VOCAB, FakeRunner, plain_loop

IMAGE_TOKEN = VOCAB - 1
TILE_TOKENS, SIDE, LAYERS = 9, 26, 3


def feature(pixels, index):
    return 1000 * (1 + int(pixels[0, 0, 0])) + index


def as_seen(tokens, images):
    """Returns the tokens with each image's features in place of its image tokens."""
    seen = list(tokens)
    for image in images:
        features = (feature(tile, index) for tile in image.pixels.tiles for index in range(TILE_TOKENS))
        for position in range(image.start, image.end):
            if tokens[position] == IMAGE_TOKEN:
                seen[position] = next(features)
    return seen


class SeeingRunner(FakeRunner):
    """Its KV depends on the images. Like a real device it keeps tiles, and it checks each feature that is read."""

    def __init__(self, rng, tower, rows_per_layer, **settings):
        super().__init__(rng, **settings)
        self.tower_cost = TowerCost(tower, tower.layer_multiplications(tower.patches_in(SIDE, SIDE)) / rows_per_layer)
        self.rows_per_layer = self.tower_cost.rows_per_slice(SIDE, SIDE)
        self.info = dataclasses.replace(self.info, images=tower.input)
        self.kept = {}
        self.most_kept = 0

    def forward(self, plan):
        given = [seq.tokens for seq in plan.loads]
        for seq in plan.loads:
            seq.tokens = as_seen(seq.tokens, seq.request.images)
        super().forward(plan)
        for seq, tokens in zip(plan.loads, given, strict=True):
            seq.tokens = tokens

        read = {}
        if plan.image_tiles:
            going_on = {*plan.slots_with_tiles, *(work.slot for work in plan.image_tiles if work.slices.start)}
            self.kept = {slot: kept for slot, kept in self.kept.items() if slot in going_on}
        for work in plan.image_tiles:
            tile = work.slot, work.adapter, work.pixels.tobytes()
            kept = self.kept.pop(work.slot, None)
            assert work.slices.start == 0 or kept[:2] == (tile, work.slices.start)
            assert work.slices.stop == LAYERS or not len(work.positions)
            if self.tower_cost.tower.bidirectional_layers and len(work.positions):
                assert work.features.stop == TILE_TOKENS
            if work.is_kept:
                self.kept[work.slot] = tile, work.slices.stop, TILE_TOKENS - work.features.stop
            for position, index in zip(work.positions, range(TILE_TOKENS)[work.features], strict=True):
                read[work.slot, position] = feature(work.pixels, index)
        rows = [(span.slot, at) for span in plan.chunks for at in range(span.start, span.start + span.rows)]
        assert read == {(slot, at): self.tokens[slot][at] for slot, at in rows if self.tokens[slot][at] >= VOCAB}
        unread = sorted(count for _, _, count in self.kept.values())
        assert sum(slices < LAYERS for _, slices, _ in self.kept.values()) <= 1
        assert sum(unread[:-1]) < self.config.max_num_batched_tokens
        self.most_kept = max(self.most_kept, len(self.kept))

        charged = sum(len(work.slices) for work in plan.image_tiles) * self.rows_per_layer
        cost = charged + sum(span.rows for span in plan.spans)
        assert cost < self.config.max_num_batched_tokens + self.rows_per_layer


def random_request(rng, name, pictures):
    """Prompts often have the same tokens, and differ only in an image."""
    tokens, images = [1] * rng.choice([0, 3, 16]), []
    for pixels in rng.choices(pictures, k=rng.choice([0, 1, 1, 2])):
        start = len(tokens)
        tokens += [2, *[IMAGE_TOKEN] * TILE_TOKENS] * len(pixels.tiles)
        images.append(Image(pixels, start, len(tokens)))
    tokens += [3] * rng.choice([0 if tokens else 1, 1, 12])
    sampling = Sampling(max_tokens=rng.choice([1, 5, 30]), ignore_eos=True)
    return Request(name, tokens, sampling, images=tuple(images), adapter=rng.choice([None, None, ADAPTERS[0]]))


def simulate(seed, stores, tower):
    rng = random.Random(seed)
    state_pages = 2 if "state" in stores else 0
    window = (rng.choice([7, 17]), 1) if "window" in stores else None
    looks_ahead = bool(tower.bidirectional_layers)
    blocks = [4, 5, 30] if looks_ahead else [7, 9, 30]
    settings = {
        "blocks": (("all" in stores) + bool(window)) * rng.choice(blocks) + 3 * state_pages,
        "seqs": rng.choice([1, 3, 8]),
        "budget": rng.choice([TILE_TOKENS, 16, 37, 200] if looks_ahead else [1, 5, 16, 37, 200]),
        "speculative_tokens": rng.choice([0, 3]),
        "keeps_all": "all" in stores,
        "window": window,
        "state_pages": state_pages,
    }
    engine = Engine(SeeingRunner(rng, tower, rng.choice([1, 4, 30]), **settings))
    shades = [[1], [2], [3, 4, 5], [3, 4, 6]]
    if looks_ahead:  # An image is then one tile.
        shades = [[1], [2], [3], [4]]
    pictures = [Pixels(np.stack([np.full((SIDE, SIDE, 3), shade, np.uint8) for shade in each])) for each in shades]
    unsent = [random_request(rng, str(name), pictures) for name in range(10)]
    replies = {}
    for _ in range(20_000):
        if not (unsent or engine.busy):
            break
        while unsent and rng.random() < 0.3:
            request = unsent.pop()
            replies[request.id] = request, []
            engine.add(request)
        if replies and rng.random() < 0.02:
            engine.abort(replies.pop(rng.choice(list(replies)))[0].id)
        for update in engine.step():
            request, reply = replies[update.id]
            reply += update.tokens
            if update.finish:
                seen = as_seen(request.tokens, request.images)
                assert seen + reply == plain_loop(seen, request.sampling, engine.info.limits.context)[0]
                del replies[update.id]
    assert not (replies or unsent or engine.busy)
    return dataclasses.asdict(engine.stats()) | {"kept_several": engine._runner.most_kept > 1}


@pytest.mark.parametrize(
    ("stores", "looks_ahead"),
    [
        *((stores, False) for stores in ("all", "window", "all state", "all window state")),
        *(pytest.param(stores, True, marks=pytest.mark.slow) for stores in ("all", "window", "all window")),
    ],
)
def test_random_schedules_with_images_equal_a_plain_loop(monkeypatch, tiny, stores, looks_ahead):
    small = {"CHUNK_MULTIPLE": 3, "SHORT_PROMPT": 20, "SMOOTH_ROWS": 7, "CROWD": 3, "CROWDED_ROWS": 25}
    for name, value in small.items():
        monkeypatch.setattr(pacing, name, value)
    tower = dataclasses.replace(read_spec(tiny("idefics3")).tower, token_id=IMAGE_TOKEN)
    tower = dataclasses.replace(tower, bidirectional_layers=(0,) if looks_ahead else ())
    totals = Counter()
    for seed in range(40):
        try:
            stats = simulate(seed, stores.split(), tower)
            totals.update({name: count for name, count in stats.items() if isinstance(count, int)})
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert totals["prefix_hit_tokens"] > 100
    assert totals["kept_several"] > 0 or stores != "all state"
    assert totals["preemptions"] > 0 or stores == "window"
