"""Prompts with images, as the engine takes them and as Transformers does. Its processor makes the tiles of both."""

import re
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from transformers import Idefics3ImageProcessorPil

from paged_common.images.decoding import cut_into_tiles
from paged_inference_engine import Image, Pixels, Request, Sampling
from paged_inference_engine.families import read_vision
from paged_inference_engine.spec.images import Size
from tests.checkpoints import IMAGE_PROCESSOR, IMAGE_TOKEN
from tests.engine.driving import assert_update_matches, prompt
from tests.pictures import noise
from tests.seers import processed, seeing_forward

TILE_TOKENS = 9
MARKER = 5
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 20}


def pixels_of(picture, processor):
    raw = processor([picture], do_rescale=False, do_normalize=False, return_tensors="np")["pixel_values"][0]
    return Pixels(raw.transpose(0, 2, 3, 1).astype(np.uint8))


def words(length, seed=0):
    return [min(token, IMAGE_TOKEN - 1) for token in prompt(length, seed)]


@dataclass
class Scene:
    tokens: list
    images: tuple
    pixel_values: torch.Tensor

    @classmethod
    def of(cls, *pieces):
        """Each piece is a list of tokens, or a picture. A marker comes before each tile, and after the last."""
        processor = Idefics3ImageProcessorPil(**IMAGE_PROCESSOR)
        tokens, images, pictures = [], [], []
        for piece in pieces:
            if isinstance(piece, list):
                tokens += piece
                continue
            pixels, start = pixels_of(piece, processor), len(tokens)
            tokens += [MARKER, *[IMAGE_TOKEN] * TILE_TOKENS] * len(pixels.tiles) + [MARKER]
            images.append(Image(pixels, start, len(tokens)))
            pictures.append(piece)
        values = processor([pictures], return_tensors="pt")["pixel_values"] if pictures else None
        return cls(tokens, tuple(images), values)

    def request(self, name, *, adapter=None, score_from=None, **sampling):
        sampling = Sampling(**GREEDY | sampling)
        return Request(name, self.tokens, sampling, images=self.images, adapter=adapter, score_from=score_from)

    def seen_by(self, model):
        """Returns the model with this scene's images bound. An image token outside them keeps its own embedding."""
        if not self.images:
            return model
        places = [at for image in self.images for at in range(image.start, image.end) if self.tokens[at] == IMAGE_TOKEN]
        features = model.get_image_features(self.pixel_values.to(model.device), return_dict=True).pooler_output

        def forward(model, tokens):
            if (tokens == IMAGE_TOKEN).sum() == len(places):
                return model(tokens, pixel_values=self.pixel_values.to(model.device))
            embeddings = model.get_input_embeddings()(tokens)
            embeddings[0, places] = torch.cat(list(features)).reshape(len(places), -1)
            return model(inputs_embeds=embeddings)

        bound = partial(forward, model)
        bound.device = model.device
        return bound

    def assert_matches(self, update, model, tolerance=3e-4):
        assert_update_matches(self.tokens, update, self.seen_by(model), tolerance)


def run_scenes(engine, scenes, **options):
    for index, scene in enumerate(scenes):
        engine.add(scene.request(str(index), **options))
    done = engine.run_until_done()
    assert engine.stats().free_blocks == engine.stats().total_blocks
    return [done[str(index)] for index in range(len(scenes))]


def assert_scenes_match(engine, model, scenes, **options):
    """Returns the number of tokens that each found in the prefix cache."""
    updates = run_scenes(engine, scenes, **options)
    for scene, update in zip(scenes, updates, strict=True):
        scene.assert_matches(update, model)
    return [update.cached for update in updates]


def unequal_scenes():
    """They have images of three and five tiles, side by side and at a prompt's very start, and one has none."""
    return [
        Scene.of(words(7), noise(90, 30, 1), words(3), noise(40, 41, 2), words(9)),
        Scene.of(noise(1, 1, 3), noise(10, 300, 4), words(2)),
        Scene.of(words(40, 5)),
        Scene.of(words(21, 6), noise(64, 20, 7)),
    ]


@dataclass
class WholeScene(Scene):
    """This is a scene for one of `SEERS`. Our rules and resizing make the engine's pixels, and Transformers its own."""

    @classmethod
    def of(cls, folder, *pieces):
        """Each piece is a list of tokens, or a picture. Every marker of a family's is the one token MARKER here."""
        tower, rules = read_vision(folder)
        tokens, images, pictures = [], [], []
        for piece in pieces:
            if isinstance(piece, list):
                tokens += piece
                continue
            layout = rules.layout(Size(*piece.size))
            start = len(tokens)
            spellings = re.findall(r"<.*?>|\[.*?\]", layout.text)
            tokens += [MARKER, *(tower.token_id if each == rules.image_token else MARKER for each in spellings), MARKER]
            images.append(Image(Pixels(np.stack(cut_into_tiles(piece, layout.tiling))), start, len(tokens)))
            pictures.append(piece)
        return cls(tokens, tuple(images), processed(folder, pictures) if pictures else None)

    def seen_by(self, model):
        if not self.images:
            return model
        bound = partial(seeing_forward, model, inputs=self.pixel_values)
        bound.device = model.device
        return bound


def whole_scenes(folder):
    """They have wide, tall, tiny and shrunk images, side by side and at a prompt's very start, and one has none."""
    return [
        WholeScene.of(folder, words(7), noise(33, 14, 1), words(3), noise(17, 29, 2), words(9)),
        WholeScene.of(folder, noise(1, 1, 3), noise(20, 300, 4), words(2)),
        WholeScene.of(folder, words(40, 5)),
        WholeScene.of(folder, words(21, 6), noise(90, 70, 7)),
    ]
