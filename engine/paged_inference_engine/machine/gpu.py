"""Decides whether the engine runs on a GPU, and says in one line what a machine lacks for that."""

import os
import shutil
import sysconfig
import warnings
from pathlib import Path
from typing import NamedTuple

import pynvml
import torch

from ..api import EngineConfig, SetupError

OLDEST_DRIVERS = {12: 525, 13: 580}  # by the major version of CUDA
OR_THE_CPU = "or run on the CPU with --device cpu"


class Card(NamedTuple):
    """Holds what the settings depend on in a GPU, which need not be in this machine."""

    memory: int  # These are all of its bytes, as CUDA reports them.
    capability: tuple[int, int]


def uses_gpu(config: EngineConfig) -> bool:
    """With `--device auto`, only a machine without a visible NVIDIA card gets the CPU, which is far slower."""
    if config.device == "cpu":
        return False
    with warnings.catch_warnings(action="ignore"):  # torch warns of an old driver, at length and with no remedy.
        if torch.cuda.is_available():
            return True
    if problem := _why_the_card_is_unusable():
        raise SetupError(f"{problem}, {OR_THE_CPU}")
    if config.device == "cuda":
        raise SetupError("--device cuda needs an NVIDIA GPU and its driver, and none is visible; try --device cpu")
    return False


def usable_card(config: EngineConfig) -> Card:
    """Describes this machine's GPU. Raises `SetupError` unless the kernels can be compiled here, and can run on it."""
    if torch.cuda.device_count() < config.ranks_per_node:
        needed = "that many GPUs" if config.nnodes == 1 else f"{config.ranks_per_node} GPUs on each machine"
        raise SetupError(f"--tp {config.tensor_parallel_size} needs {needed}; found {torch.cuda.device_count()}")
    card = Card(memory=torch.cuda.get_device_properties().total_memory, capability=torch.cuda.get_device_capability())
    check_card(config, card)
    _check_build_tools()
    return card


def check_card(config: EngineConfig, card: Card) -> None:
    """Raises `SetupError` unless the kernels that the settings ask for can run on such a card."""
    major, minor = card.capability
    if major < 8:
        raise SetupError(f"this GPU is sm_{major}{minor}, and the kernels need sm_80 or later; try --device cpu")
    if config.quantization == "fp8" and (major, minor) < (8, 9):
        raise SetupError(f"--quantization fp8 needs sm_89 or later, and this GPU is sm_{major}{minor}")


def _why_the_card_is_unusable() -> str | None:
    """Returns the problem and its remedy, or None if there is no card or the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return "the NVIDIA driver that is loaded is not the one that is installed: restart the machine"
        return None
    try:
        if not pynvml.nvmlDeviceGetCount():
            return None
        driver = pynvml.nvmlSystemGetDriverVersion()
        driver_cuda = pynvml.nvmlSystemGetCudaDriverVersion() // 1000
    finally:
        pynvml.nvmlShutdown()
    if torch.version.cuda is None:
        return "this machine has an NVIDIA GPU, but torch was built without CUDA: install a CUDA build of torch"
    torch_cuda = int(torch.version.cuda.partition(".")[0])
    if driver_cuda < torch_cuda:
        wanted = f" to {OLDEST_DRIVERS[torch_cuda]} or later" if torch_cuda in OLDEST_DRIVERS else ""
        remedy = f"update it{wanted}, install a build of torch for CUDA {driver_cuda}"
        return f"the NVIDIA driver, {driver}, is too old for this torch's CUDA {torch.version.cuda}: {remedy}"
    return f"torch cannot use this machine's NVIDIA GPU (driver {driver}): check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _check_build_tools() -> None:
    """Triton builds a small C extension before its first kernel. These are the places where it looks for the tools."""
    chosen = os.environ.get("CC")
    if chosen is not None and not shutil.which(chosen):
        raise SetupError(f"Triton needs a C compiler, and CC names {chosen!r}, which is none: correct CC, or unset it")
    if chosen is None and not (shutil.which("gcc") or shutil.which("clang")):
        raise SetupError("Triton needs a C compiler to run on a GPU: install gcc (apt install gcc), or set CC")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # The first is Debian's.
    own_headers = sysconfig.get_paths(scheme)["include"]
    searched = [os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH")]
    folders = [own_headers, *os.pathsep.join(searched).split(os.pathsep)]
    if not any(Path(folder, "Python.h").exists() for folder in folders if folder):
        remedy = f"install Python's headers (apt install python{sysconfig.get_python_version()}-dev)"
        raise SetupError(f"Triton needs Python.h to run on a GPU, and {own_headers} lacks it: {remedy}")
