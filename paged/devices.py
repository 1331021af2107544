"""Divides the machine between the workers of `--dp`, without loading torch."""

import os

import psutil
import pynvml

from paged_common.settings import ServeSettings
from paged_inference_engine.api import SetupError


def share_devices(settings: ServeSettings) -> list[dict[str, str]]:
    """Returns each worker's environment variables, which give it its own GPUs or an equal part of the CPU threads."""
    workers = settings.data_parallel_size
    if workers == 1:
        return [{}]
    gpus = [] if settings.device == "cpu" else _visible_gpus()
    if not gpus:
        threads = max(1, _threads() // workers)
        return [{"OMP_NUM_THREADS": str(threads)} for _ in range(workers)]
    ranks = settings.tensor_parallel_size
    if len(gpus) < workers * ranks:
        needs = f"--dp {workers} with --tp {ranks} needs {workers * ranks} GPUs"
        raise SetupError(f"{needs}, and {len(gpus)} can be seen: lower one of them, or use --device cpu")
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[i * ranks : (i + 1) * ranks])} for i in range(workers)]


def _visible_gpus() -> list[str]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:  # The machine has no NVIDIA driver.
        return []
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in chosen.split(",") if gpu.strip() not in ("", "-1")]
    return [str(index) for index in range(count)]


def _threads() -> int:
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return int(chosen)
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
