"""Divides the machine between the workers of `--dp`, without loading torch."""

import os
import shutil
import subprocess

import psutil

from paged_common.settings import ServeSettings
from paged_inference_engine.api import SetupError


def share_devices(settings: ServeSettings) -> list[dict[str, str]]:
    """The environment variables of each worker: its own GPUs or, with none, an equal part of the CPU threads."""
    workers, each = settings.data_parallel_size, settings.tensor_parallel_size
    if workers == 1:
        return [{}]
    if gpus := [] if settings.device == "cpu" else _visible_gpus():
        if len(gpus) < workers * each:
            needs = f"--dp {workers} with --tp {each} needs {workers * each} GPUs"
            raise SetupError(f"{needs}, and {len(gpus)} can be seen: lower one of them, or use --device cpu")
        return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[i * each : (i + 1) * each])} for i in range(workers)]
    return [{"OMP_NUM_THREADS": str(max(1, _threads() // workers))}] * workers


def _visible_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in chosen.split(",") if gpu.strip() not in ("", "-1")]
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return [str(i) for i in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def _threads() -> int:
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return int(chosen)
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
