"""How `--dp` and several models divide a machine. NVML is replaced, since the tests have no GPU."""

from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from paged import gpu_sharing
from paged.bench.shapes import SHAPES, write_shape
from paged.devices import share_devices
from paged.fit import needs
from paged.fit.cards import gpus_named
from paged.fit.forecast import forecast
from paged.supervisor import plan_workers
from paged_common.settings import ServeSettings, WorkerSettings
from paged_inference_engine import EngineConfig, SetupError
from paged_inference_engine.families import read_spec

GIB = 2**30
WEIGHTS_8B, WEIGHTS_1B = 16.06e9, 2.47e9  # These are the sizes of the published files.


@pytest.fixture
def cards(monkeypatch):
    """Gives the machine GPUs of these sizes, in GiB."""

    def install(*sizes):
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(sizes))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: int(uuid.removeprefix("GPU-")))
        memory = [SimpleNamespace(total=round(size * GIB)) for size in sizes]
        monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda index: memory[index])
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)

    return install


@pytest.fixture(autouse=True)
def counted_here(request, monkeypatch):
    """Spares the quick tests the process that counts the models' needs, which takes seconds to load torch."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(gpu_sharing, "count_needs", lambda questions: list(map(needs.answer, questions)))


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    """Gives the entries of a small model, a large one and another small one."""
    shapes = "llama-3.2-1b", "llama-3.1-8b", "llama-3.2-1b"
    return [{"model": str(write_shape(shape, tmp_path_factory.mktemp("shape")))} for shape in shapes]


def gpus(**flags):
    shares = share_devices(ServeSettings(**flags))
    return [[share.variables.get("CUDA_VISIBLE_DEVICES") for share in workers] for workers in shares]


def fractions(**flags):
    """Returns the share of its card that each worker would be started with, or None if it is left to the engine."""
    workers, _ = plan_workers(ServeSettings(**flags))
    for worker in workers:
        worker.listener.close()
    configs = [WorkerSettings(**worker.orders["settings"]).engine_config for worker in workers]
    return [config.model_dump(exclude_unset=True).get("gpu_memory_utilization") for config in configs]


def test_each_worker_gets_gpus_of_its_own(cards, monkeypatch):
    cards(80, 80, 80, 80)
    two_of_two = {"data_parallel_size": 2, "tensor_parallel_size": 2}
    assert gpus(**two_of_two) == [["0,1", "2,3"]]
    assert gpus(data_parallel_size=2, device="cpu") == [[None, None]]
    models = [{"model": "a", "tensor_parallel_size": 2}, {"model": "b", "device": "cpu"}, "c"]
    assert gpus(models=models) == [["0,1"], [None], ["2"]]
    assert fractions(models=models) == [None, None, None]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 1")
    assert gpus(data_parallel_size=2) == [["3", "1"]]
    with pytest.raises(SetupError, match="needs 4 GPUs, and 2 can be seen"):
        gpus(**two_of_two)


def test_with_no_gpu_the_workers_divide_the_threads_and_the_memory(monkeypatch):
    def shares(**flags):
        workers = [share for model in share_devices(ServeSettings(**flags)) for share in model]
        return [(share.variables["OMP_NUM_THREADS"], share.settings["cpu_kv_share"]) for share in workers]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # The real library is asked, whether or not it finds a driver.
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert shares(data_parallel_size=3) == [("2", 0.25 / 3)] * 3
    models = ["a", {"model": "b", "data_parallel_size": 2, "cpu_kv_share": 0.5}]
    assert shares(models=models) == [("2", 0.25 / 3), ("2", 0.25), ("2", 0.25)]


@pytest.mark.parametrize(("size", "flags", "in_all"), [(80, {}, 0.9), (48, {"gpu_memory_utilization": 0.85}, 0.85)])
def test_models_that_share_a_card_fill_it_and_each_has_room_for_kv(cards, trio, size, flags, in_all):
    cards(size)
    small, large, other = fractions(models=trio, **flags)
    assert small == other and small + large + other == pytest.approx(in_all)
    assert small * size * GIB > WEIGHTS_1B + 4 * GIB and large * size * GIB > WEIGHTS_8B + 5 * GIB


def test_spare_memory_goes_to_the_models_in_proportion_to_their_weights(cards, trio):
    cards(80)
    before = fractions(models=trio, gpu_memory_utilization=0.7)
    after = fractions(models=trio, gpu_memory_utilization=0.9)
    assert (after[1] - before[1]) / (after[0] - before[0]) == pytest.approx(WEIGHTS_8B / WEIGHTS_1B, rel=0.01)


def test_a_model_s_own_settings_are_heeded(cards, trio):
    cards(80)
    small, large, other = trio
    fixed = fractions(models=[small | {"gpu_memory_utilization": 0.3}, large, other])
    assert fixed[0] == pytest.approx(0.3) and sum(fixed) == pytest.approx(0.9)
    capped = [fractions(models=[small, large | {"kv_cache_memory_bytes": size * GIB}]) for size in (2, 10)]
    assert (capped[1][1] - capped[0][1]) * 80 == pytest.approx(8 * gpu_sharing.MARGIN)
    blocks_in_2_gib = 256  # Each has 64 tokens of 128 KiB.
    assert fractions(models=[small, large | {"num_blocks": blocks_in_2_gib}]) == capped[0]


@pytest.mark.slow
def test_a_worker_starts_within_its_share_whichever_matrices_are_quantised(cards, trio, tmp_path):
    [h100] = gpus_named("H100")
    cards(h100.card.memory / GIB)
    only_mlps = SHAPES["qwen3-32b-int4"]["quantization_config"] | {"ignore": ["lm_head", "re:.*self_attn.*"]}
    partly_plain = write_shape("gemma-4-31b", tmp_path, quantization_config=only_mlps)
    models = [{"model": str(partly_plain)}, trio[1]]
    shares = fractions(models=models, gpu_memory_utilization=0.83)  # Both fit, with little to spare.
    for model, share in zip(models, shares, strict=True):
        config = EngineConfig(gpu_memory_utilization=share)
        outcome = forecast(config, read_spec(Path(model["model"])), h100, ranks=1, stream_len=4096)
        assert outcome.start, outcome.refusal
        assert outcome.start.pages * outcome.start.page_bytes >= GIB
    with pytest.raises(SetupError, match=r"^small: --max-model-len 9000 is above"):
        fractions(models=[trio[0] | {"served_model_name": "small", "max_model_len": 9000}, trio[1]])


def test_on_unlike_cards_a_share_goes_to_the_card_that_it_was_sized_for(cards, trio, monkeypatch):
    def orders():
        shares = share_devices(ServeSettings(models=trio))
        return {share.variables.get("CUDA_DEVICE_ORDER") for workers in shares for share in workers}

    cards(24, 80)
    assert orders() == {"PCI_BUS_ID"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1")
    assert orders() == {None}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(SetupError, match="set CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        orders()
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert gpus(models=trio) == [["1"]] * 3


def test_the_largest_model_gets_a_card_to_itself(cards, trio, monkeypatch):
    cards(40, 40)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1,GPU-0")
    assert gpus(models=trio) == [["GPU-0"], ["GPU-1"], ["GPU-0"]]
    assert fractions(models=trio) == [pytest.approx(0.45), None, pytest.approx(0.45)]
    split = [trio[0], trio[1] | {"tensor_parallel_size": 2}]
    assert gpus(models=split) == [["GPU-1"], ["GPU-1,GPU-0"]]
    assert sum(fractions(models=split)) == pytest.approx(0.9)


def test_models_that_cannot_fit_are_refused_with_their_sizes(cards, trio):
    cards(28)
    small, large, _ = trio
    with pytest.raises(SetupError, match=r"GPU 0 has 25.2 GiB to share, and its models need more \(.* GiB, .* GiB\)"):
        fractions(models=[small, large])
    assert sum(fractions(models=[small, large | {"quantization": "fp8"}])) == pytest.approx(0.9)
