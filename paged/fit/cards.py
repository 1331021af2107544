"""Lists the GPUs that `paged fit` knows.

The rates are those that the makers publish: the memory's bandwidth, and dense products that are summed in float32. The
memory is the total that CUDA reports, which is less than the maker's figure.
"""

import re
from typing import NamedTuple

from paged_inference_engine import SetupError
from paged_inference_engine.machine.gpu import Card
from paged_inference_engine.machine.host_memory import GIB

from ..bench.limit import Hardware


class Gpu(NamedTuple):
    card: Card
    hardware: Hardware

    @property
    def name(self) -> str:
        return self.hardware.name


def _gpu(name: str, *, gib: float, sm: int, gb_per_second: int, tflops: float, fp8_tflops: float | None = None) -> Gpu:
    fp8_flops = fp8_tflops * 1e12 if fp8_tflops else None
    hardware = Hardware(name=name, bytes_per_second=gb_per_second * 1e9, flops=tflops * 1e12, fp8_flops=fp8_flops)
    return Gpu(card=Card(memory=int(gib * GIB), capability=divmod(sm, 10)), hardware=hardware)


# They are in order of memory. The A100-80GB, the H100, the H200 and the B200 are the SXM modules, and the
# RTX-PRO-6000 is the Workstation Edition.
GPUS = [
    _gpu("L4", gib=22.03, sm=89, gb_per_second=300, tflops=121, fp8_tflops=242),
    _gpu("A10G", gib=22.06, sm=86, gb_per_second=600, tflops=70),
    _gpu("RTX-4090", gib=23.52, sm=89, gb_per_second=1008, tflops=165, fp8_tflops=330),
    _gpu("RTX-3090", gib=23.56, sm=86, gb_per_second=936, tflops=71),
    _gpu("RTX-5090", gib=31.36, sm=120, gb_per_second=1792, tflops=209.5, fp8_tflops=419),
    _gpu("A100-40GB", gib=39.49, sm=80, gb_per_second=1555, tflops=312),
    _gpu("L40S", gib=44.39, sm=89, gb_per_second=864, tflops=362, fp8_tflops=733),
    _gpu("H100", gib=79.18, sm=90, gb_per_second=3350, tflops=989, fp8_tflops=1979),
    _gpu("A100-80GB", gib=79.25, sm=80, gb_per_second=2039, tflops=312),
    _gpu("RTX-PRO-6000", gib=94.97, sm=120, gb_per_second=1792, tflops=504, fp8_tflops=1008),
    _gpu("H200", gib=139.80, sm=90, gb_per_second=4800, tflops=989, fp8_tflops=1979),
    _gpu("B200", gib=178.35, sm=100, gb_per_second=7700, tflops=2250, fp8_tflops=4500),
]


def gpus_named(name: str) -> list[Gpu]:
    """Finds a GPU by its name, or by that without its memory size. So "A100" finds two."""
    wanted = _plain(name)
    found = [gpu for gpu in GPUS if wanted in (_plain(gpu.name), _plain(re.sub(r"-\d+GB$", "", gpu.name)))]
    if not found:
        raise SetupError(f"--gpu cannot be {name!r}: choose one of {', '.join(gpu.name for gpu in GPUS)}")
    return found


def _plain(name: str) -> str:
    """Leaves out what people write in many ways: the case, the spaces and hyphens, and the brand."""
    return re.sub(r"nvidia|geforce|rtx|[\s_-]", "", name.lower())
