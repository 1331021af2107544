"""A standby that nobody asked for gives way to what a start finds on the card."""

import gc
from pathlib import Path

import pytest
import torch

from paged.bench.shapes import write_shape
from paged_inference_engine import Engine, EngineConfig, SetupError
from paged_inference_engine.api.errors import TooLittleMemory
from paged_inference_engine.families import read_spec
from paged_inference_engine.machine.gpu import Card
from paged_inference_engine.machine.virtual_memory import DriverError
from paged_inference_engine.machine.virtual_memory.cpu import CpuDriver
from paged_inference_engine.run import rank
from paged_inference_engine.run.budget import most_weight_bytes
from paged_inference_engine.run.standby_room import check_room_for_standby
from paged_inference_engine.start import choose
from tests.lending_cpu.lending import lend_on_a_cpu
from tests.system.keeping import needs_linux

GIB = 2**30
H100 = Card(memory=79 * GIB, capability=(9, 0))


def regions_mapped():
    return Path("/proc/self/maps").read_text().count("paged-region")


@pytest.mark.parametrize(
    ("settings", "others_gib", "adapters_gib", "reason"),
    [
        ({}, 0, 0, None),
        ({}, 55, 0, "tokens of context, and not 32768"),
        ({}, 40, 0, "% of the KV cache"),
        ({}, 0, 2, "% of the KV cache"),
        ({"num_blocks": 500}, 40, 0, None),
        ({"num_blocks": 500}, 55, 0, "would leave 0 tokens"),
    ],
)
def test_the_loaded_card_decides(tmp_path, monkeypatch, settings, others_gib, adapters_gib, reason):
    spec = read_spec(write_shape("llama-3.1-8b", tmp_path))
    config = EngineConfig(max_model_len=32768, **settings)
    by_default = choose(spec, config, None, H100, standby=None).config
    asked_for = choose(spec, config, None, H100, standby=True).config
    assert by_default.has_standby

    weights = most_weight_bytes(spec, by_default)
    free = H100.memory - weights - (others_gib + adapters_gib) * GIB - GIB // 2
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, H100.memory))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: adapters_gib * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: adapters_gib * GIB)
    check_room_for_standby(spec, asked_for, torch.device("cuda"), weights)
    if reason:
        with pytest.raises(TooLittleMemory, match=reason):
            check_room_for_standby(spec, by_default, torch.device("cuda"), weights)
    else:
        check_room_for_standby(spec, by_default, torch.device("cuda"), weights)


@pytest.mark.slow
@needs_linux
@pytest.mark.parametrize("cause", ["room", "driver"])
def test_the_model_is_then_loaded_again_without_one(tiny, monkeypatch, caplog, cause):
    def no_room(spec, config, *_):
        if config.has_standby:
            raise TooLittleMemory("it is the room")

    def refuse(*_):
        raise DriverError("it is the driver")

    lend_on_a_cpu(monkeypatch.setattr)
    if cause == "room":
        monkeypatch.setattr(rank, "check_room_for_standby", no_room)
    else:
        monkeypatch.setattr(CpuDriver, "create", refuse)
    config = EngineConfig(device="cpu", num_blocks=16, warmup=False)
    gc.collect()
    regions_before = regions_mapped()
    assert Engine.load(tiny(), config, standby=None).lend() is None
    assert regions_mapped() == regions_before
    assert f"Starting no standby, and loading the model again: it is the {cause}" in caplog.text
    with pytest.raises(SetupError, match=f"it is the {cause}"):
        Engine.load(tiny(), config, standby=True)
