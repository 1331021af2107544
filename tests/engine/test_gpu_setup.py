"""What the engine settles on, or refuses, on a machine with a GPU. The card and its driver are pretended."""

import sysconfig
from types import SimpleNamespace

import pynvml
import pytest
import torch

from paged.bench.shapes import write_shape
from paged_inference_engine import Engine, EngineConfig, SetupError
from paged_inference_engine.families import read_spec
from paged_inference_engine.machine.settle import settle


@pytest.fixture
def tools(monkeypatch, tmp_path):
    """A folder that is the whole PATH and all of Python's headers. It holds a compiler and Python.h."""
    folder = tmp_path / "tools"
    folder.mkdir()
    (folder / "gcc").touch(mode=0o755)
    (folder / "Python.h").touch()
    paths = sysconfig.get_paths()
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_: paths | {"include": str(folder)})
    monkeypatch.setenv("PATH", str(folder))
    for name in "CC", "CPATH", "C_INCLUDE_PATH":
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def card(monkeypatch, tools):
    """One H100 that torch can use."""
    properties = SimpleNamespace(total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: properties)
    return properties


@pytest.fixture
def old_driver(monkeypatch):
    """One card, whose driver is for CUDA 12.4, under a torch for CUDA 13."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "550.54.15")
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 12040)


@pytest.fixture
def model(tmp_path):
    """A config with no weights beside it, as before the download."""
    return write_shape("qwen3-30b-a3b", tmp_path, num_hidden_layers=1, num_experts=8, vocab_size=300)


def settled(folder, **settings):
    return settle(EngineConfig(**settings), read_spec(folder))


@pytest.mark.parametrize("choice", ["auto", "cuda"])
def test_an_old_driver_is_named_with_the_version_that_is_needed(old_driver, model, choice):
    with pytest.raises(SetupError, match=r"^the NVIDIA driver, 550.54.15, is too old .* 580 or later.* --device cpu$"):
        Engine.check(model, EngineConfig(device=choice))


def test_a_card_under_a_torch_without_cuda_is_not_passed_over(old_driver, monkeypatch, model):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(SetupError, match="has an NVIDIA GPU, but torch was built without CUDA"):
        Engine.check(model)


def test_the_cpu_is_taken_if_it_is_chosen_or_no_card_is_visible(old_driver, monkeypatch, model):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    assert settled(model, device="cpu").device == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert settled(model).device == "cpu"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    assert settled(model).device == "cpu"


@pytest.mark.parametrize(("missing", "message"), [("gcc", "needs a C compiler"), ("Python.h", "needs Python.h")])
def test_what_triton_builds_with_is_needed_only_on_a_gpu(card, tools, model, missing, message):
    assert settled(model).device == "cuda"
    (tools / missing).unlink()
    with pytest.raises(SetupError, match=f"^Triton {message}.*apt install"):
        Engine.check(model)
    Engine.check(model, EngineConfig(device="cpu"))


def test_cc_may_name_the_compiler(card, tools, model, monkeypatch):
    (tools / "gcc").rename(tools / "gcc-14")
    monkeypatch.setenv("CC", "gcc-14")
    Engine.check(model)


def test_fp8_runs_only_in_bfloat16(card, edited):
    folder = edited(dtype="float16")
    assert settled(folder).dtype == "float16"
    assert settled(folder, quantization="fp8").dtype == "bfloat16"
    with pytest.raises(SetupError, match="fp8 cannot run in float16: use --dtype bfloat16"):
        settled(folder, quantization="fp8", dtype="float16")


@pytest.mark.parametrize(
    ("config", "quantization", "message"),
    [({"head_dim": 40}, None, "head size 40 is not supported"), ({"intermediate_size": 100}, "fp8", "16, not 100")],
)
def test_sizes_that_the_kernels_cannot_take_are_named(card, edited, config, quantization, message):
    with pytest.raises(SetupError, match=message):
        Engine.check(edited(**config), EngineConfig(quantization=quantization))


@pytest.mark.parametrize(
    ("shape", "gigabytes", "rows"),
    [("qwen3.5-35b-a3b-fp8", 80, 16384), ("qwen3.5-35b-a3b-fp8", 48, 8192), ("qwen3-30b-a3b", 140, 8192)],
)
def test_a_gpu_with_room_takes_longer_steps_where_experts_get_few_rows(card, tmp_path, shape, gigabytes, rows):
    card.total_memory = gigabytes * 2**30
    assert settled(write_shape(shape, tmp_path)).max_num_batched_tokens == rows
