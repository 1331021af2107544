"""A model that is thawed around read-only memory answers as the one that was loaded. A write would end the test run."""

import os
import sys

import pytest
import torch

from paged_inference_engine.machine.virtual_memory import Region
from paged_inference_engine.model import frozen
from paged_inference_engine.ops import reference
from paged_inference_engine.run import rank
from tests.engine.driving import generate, prompt

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]


@pytest.fixture
def plain_products(device, monkeypatch):
    """A CPU's own products are closures, so the oracle stands in for the GPU's."""
    if device == "cpu":
        monkeypatch.setattr(rank, "ops_for", lambda _: reference)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gemma4", "nemotron_h", "deepseek_v3"])
def test_a_thawed_model_gives_the_same_tokens(plain_products, load, tiny, family, monkeypatch):
    load_decoder = rank.load_decoder

    def load_and_thaw(setup, ops, group):
        model = load_decoder(setup, ops, group)
        skeleton, regions = frozen.freeze(model, setup.config.tower_of(setup.spec), group.device)
        assert len(regions) > 1
        copies = [Region(region.size, group.device) for region in regions]
        for copy, region in zip(copies, regions, strict=True):
            descriptor = region.export()
            copy.attach(descriptor, writable=False)
            os.close(descriptor)
        thawed = frozen.thaw(frozen.Frozen(skeleton, copies), ops, group)
        for ours, theirs in zip(frozen.tensors_in(thawed), frozen.tensors_in(model), strict=True):
            assert torch.equal(ours, theirs)
        return thawed

    wanted = generate(load(tiny(family)), [prompt(20)], max_tokens=3)
    monkeypatch.setattr(frozen, "REGION_BYTES", 2**17)
    monkeypatch.setattr(rank, "load_decoder", load_and_thaw)
    assert generate(load(tiny(family)), [prompt(20)], max_tokens=3) == wanted
