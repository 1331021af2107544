"""Divides the machine between the workers of `--dp` and of several models, without loading torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

import psutil
import pynvml

from paged_common.settings import ServeSettings
from paged_inference_engine.api import EngineConfig, SetupError

from .gpu_sharing import Seat, share_gpus

# NVML numbers GPUs in this order. Unless it is told to do the same, CUDA puts the fastest first.
ORDER_VARIABLE = "CUDA_DEVICE_ORDER"
BUS_ORDER = "PCI_BUS_ID"


@dataclass(frozen=True, slots=True, kw_only=True)
class Share:
    """Gives one worker its part of the machine."""

    variables: dict[str, str] = field(default_factory=dict)  # These go into its environment.
    settings: dict[str, float] = field(default_factory=dict)  # These replace its model's own.

    @property
    def shares_card(self) -> bool:
        return "gpu_memory_utilization" in self.settings


def share_devices(settings: ServeSettings) -> list[list[Share]]:
    """Returns, for each model, a share for each of its workers."""
    models = settings.each_model()
    if len(models) == 1 and models[0].data_parallel_size == 1:
        return [[Share()]]
    gpus = _visible_gpus() if any(model.device != "cpu" for model in models) else []
    on_gpus = {index: model for index, model in enumerate(models) if gpus and model.device != "cpu"}
    on_cpu = {index: model for index, model in enumerate(models) if index not in on_gpus}
    shares = _gpu_shares(settings, on_gpus, gpus) | _cpu_shares(settings, on_cpu)
    return [shares[index] for index in range(len(models))]


def runs_on_gpu(settings: EngineConfig) -> bool:
    return settings.device == "cuda" or (settings.device == "auto" and bool(_visible_gpus()))


def _cpu_shares(settings: ServeSettings, models: dict[int, ServeSettings]) -> dict[int, list[Share]]:
    """Gives each worker an equal part of the threads, and of the memory for KV unless its model has set its own."""
    all_workers = sum(model.data_parallel_size for model in models.values())
    shares = {}
    for index, model in models.items():
        threads = max(1, _threads() // all_workers)
        sharers = model.data_parallel_size if _sets_its_own(settings, index, "cpu_kv_share") else all_workers
        share = Share(
            variables={"OMP_NUM_THREADS": str(threads)}, settings={"cpu_kv_share": model.cpu_kv_share / sharers}
        )
        shares[index] = [share] * model.data_parallel_size
    return shares


def _gpu_shares(settings: ServeSettings, models: dict[int, ServeSettings], gpus: list[str]) -> dict[int, list[Share]]:
    """Gives each worker GPUs of its own. If there are too few for that, different models share them."""
    for model in models.values():
        if len(gpus) < _gpus_of(model):
            needs = (
                f"--dp {model.data_parallel_size} with --tp {model.tensor_parallel_size} needs {_gpus_of(model)} GPUs"
            )
            raise SetupError(f"{needs}, and {len(gpus)} can be seen: lower one of them, or use --device cpu")
    if sum(map(_gpus_of, models.values())) <= len(gpus):
        unused = iter(gpus)
        seats = {index: Seat(gpus=list(islice(unused, _gpus_of(model)))) for index, model in models.items()}
        variables = {}
    else:
        variables = _numbering_for(gpus)
        fixed = {index for index in models if _sets_its_own(settings, index, "gpu_memory_utilization")}
        seats = share_gpus(models, _memory_of(gpus), utilization=settings.gpu_memory_utilization, fixed=fixed)
    return {
        index: list(_shares_of(seats[index], model.tensor_parallel_size, variables)) for index, model in models.items()
    }


def _numbering_for(gpus: list[str]) -> dict[str, str]:
    """Returns the variables with which a worker gets a card of the size that its share was worked out for."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return {ORDER_VARIABLE: BUS_ORDER}
    # The user has chosen cards in CUDA's order, so another order could give the workers other cards.
    if os.environ.get(ORDER_VARIABLE) != BUS_ORDER and any(gpu.isdecimal() for gpu in gpus):
        sizes = set(_memory_of(_all_gpus()).values())
        if len(sizes) > 1:
            problem = "this machine's GPUs differ in size, and CUDA may number them otherwise than nvidia-smi does"
            remedy = f"set {ORDER_VARIABLE}={BUS_ORDER}, or name them in CUDA_VISIBLE_DEVICES by their UUIDs"
            raise SetupError(f"{problem}: {remedy}")
    return {}


def _shares_of(seat: Seat, ranks: int, variables: dict[str, str]) -> Iterator[Share]:
    for start in range(0, len(seat.gpus), ranks):
        gpus = seat.gpus[start : start + ranks]
        fractions = [seat.fractions[gpu] for gpu in gpus if gpu in seat.fractions]
        settings = {"gpu_memory_utilization": min(fractions)} if fractions else {}  # All ranks take one value.
        yield Share(variables=variables | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}, settings=settings)


def _sets_its_own(settings: ServeSettings, index: int, name: str) -> bool:
    """Says whether a setting stands in a model's entry, and so is not the whole server's to divide."""
    return bool(settings.models) and name in settings.models[index]


def _gpus_of(model: ServeSettings) -> int:
    return model.data_parallel_size * model.tensor_parallel_size


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _all_gpus() -> list[str]:
    with _nvml():
        return [str(index) for index in range(pynvml.nvmlDeviceGetCount())]


def _visible_gpus() -> list[str]:
    try:
        gpus = _all_gpus()
    except pynvml.NVMLError:  # The machine has no NVIDIA driver.
        return []
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in chosen.split(",") if gpu.strip() not in ("", "-1")]
    return gpus


def _memory_of(gpus: list[str]) -> dict[str, int]:
    """Returns the bytes of each GPU, which is named by its index or its UUID."""
    memory = {}
    with _nvml():
        for gpu in gpus:
            try:
                if gpu.isdecimal():
                    handle = pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
                else:
                    handle = pynvml.nvmlDeviceGetHandleByUUID(gpu)
                memory[gpu] = pynvml.nvmlDeviceGetMemoryInfo(handle).total
            except pynvml.NVMLError as error:
                remedy = "name it in CUDA_VISIBLE_DEVICES by its index or its whole UUID"
                raise SetupError(f"cannot read how much memory GPU {gpu} has ({error}): {remedy}") from None
    return memory


def _threads() -> int:
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return int(chosen)
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
