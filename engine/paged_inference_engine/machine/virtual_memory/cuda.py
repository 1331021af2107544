"""Makes CUDA's virtual memory calls. Torch's allocator knows nothing of this memory, and does not count it."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver as cu
from torch import Tensor

from .driver import DriverError, Handle

AS_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Calls one of the driver's functions, and returns its result if it has one."""
    status, *results = function(*arguments)
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"{function.__name__} found too little memory on the card")
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def why_processes_cannot_share() -> str | None:
    """Returns what keeps two processes from mapping the same memory of the current card, if anything does."""
    attributes = cu.CUdevice_attribute

    def value_of(attribute: Any) -> int:
        return int(call(cu.cuDeviceGetAttribute, attribute, torch.cuda.current_device()))

    try:
        compute_mode = value_of(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)
        has_regions = value_of(attributes.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)
        has_descriptors = value_of(attributes.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)
    except DriverError as error:
        return str(error)
    if compute_mode != cu.CUcomputemode.CU_COMPUTEMODE_DEFAULT:
        return "this GPU's compute mode allows only one process"
    return None if has_regions and has_descriptors else "this GPU's driver cannot share memory between processes"


class CudaDriver:
    def __init__(self, device: torch.device) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self.synchronize()  # This makes torch create its context, which the calls here use.
        self._properties = cu.CUmemAllocationProp()
        self._properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._properties.location.id = self._index
        self._properties.requestedHandleTypes = AS_DESCRIPTOR
        recommended = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self.granularity = int(call(cu.cuMemGetAllocationGranularity, self._properties, recommended))

    def reserve(self, size: int) -> int:
        return int(call(cu.cuMemAddressReserve, size, self.granularity, 0, 0))

    def free(self, address: int, size: int) -> None:
        call(cu.cuMemAddressFree, address, size)

    def create(self, size: int) -> Handle:
        return int(call(cu.cuMemCreate, size, self._properties, 0))

    def release(self, handle: Handle) -> None:
        call(cu.cuMemRelease, handle)

    def to_descriptor(self, handle: Handle) -> int:
        return int(call(cu.cuMemExportToShareableHandle, handle, AS_DESCRIPTOR, 0))

    def from_descriptor(self, descriptor: int) -> Handle:
        return int(call(cu.cuMemImportFromShareableHandle, descriptor, AS_DESCRIPTOR))

    def map(self, address: int, size: int, handle: Handle) -> None:
        call(cu.cuMemMap, address, size, 0, handle, 0)

    def unmap(self, address: int, size: int) -> None:
        call(cu.cuMemUnmap, address, size)

    def allow(self, address: int, size: int, *, writable: bool) -> None:
        flags = cu.CUmemAccess_flags
        access = cu.CUmemAccessDesc()
        access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self._index
        access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        call(cu.cuMemSetAccess, address, size, [access], 1)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def as_tensor(self, address: int, size: int, owner: object) -> Tensor:
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        array = SimpleNamespace(__cuda_array_interface__=interface, owner=owner)
        return torch.as_tensor(array, device=torch.device("cuda", self._index))
