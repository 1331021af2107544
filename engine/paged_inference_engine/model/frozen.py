"""Moves a loaded model's tensors into regions of virtual memory, and builds the same model around them elsewhere.

`freeze` pickles the model with its tensors left out, so a new kind of part needs nothing for it. That *skeleton* only
ever passes between the processes of one keeper. A model for a CPU cannot be frozen, since its products are closures.
"""

import io
import pickle
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..machine.group import Group
from ..machine.virtual_memory import Region, round_up
from ..ops.interface import Ops
from ..spec.model import TowerSpec
from .adapters import stacks_in
from .attention import AttentionPart
from .decoder import Decoder

REGION_BYTES = 2**29  # The tensors move a region at a time, so the device needs about this much to spare.
ALIGNMENT = 512  # Torch's allocator aligns to this, and kernels are chosen by their pointers' alignment.


class Frozen(NamedTuple):
    skeleton: bytes
    regions: list[Region]  # These hold every tensor that steps only read.


class _InRegion(NamedTuple):
    region: int
    start: int
    size: int


class _Private(NamedTuple):
    """Stands for a storage that steps write to, so that each process needs its own."""

    number: int
    size: int
    contents: bytes | None  # It is None if all are zero.


class _TensorRecord(NamedTuple):
    identity: int  # A tensor that the model names twice is one tensor again afterwards.
    storage: _InRegion | _Private
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def tensors_in(model: object) -> list[Tensor]:
    """Lists each tensor of a model, or of a part of one, once. Models of one spec and settings give the same order."""
    found: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> int:
        found[id(tensor)] = tensor
        return 0

    _pickle(model, note)
    return list(found.values())


def written_by_steps(model: Decoder[Any], tower: TowerSpec | None) -> Iterator[Tensor]:
    """Yields the adapters' places, and RoPE's table if it has spare rows for images."""
    for stacks in stacks_in(model):
        yield stacks.down
        yield stacks.up
    for part in model.parts:
        if tower and tower.mrope_axes and isinstance(part, AttentionPart) and part.attention.rotation:
            yield part.attention.rotation.table


def freeze(model: Decoder[Any], tower: TowerSpec | None, device: torch.device) -> Frozen:
    """Moves the model's tensors in place, and leaves them writable. Call it before the model is given its pages."""
    private: dict[int, _Private] = {}
    for tensor in written_by_steps(model, tower):
        if _address(tensor) not in private:
            private[_address(tensor)] = _private(len(private), _bytes_of(tensor))

    by_storage: dict[int, list[Tensor]] = {}
    for tensor in tensors_in(model):
        if _is_on(tensor, device) and _address(tensor) not in private:
            by_storage.setdefault(_address(tensor), []).append(tensor)

    regions: list[Region] = []
    moved: dict[int, _InRegion] = {}
    for storages in _by_region(by_storage):
        region, starts = _move(storages, device)
        for (tensor, *_), start in zip(storages, starts, strict=True):
            moved[_address(tensor)] = _InRegion(len(regions), start, tensor.untyped_storage().nbytes())
        regions.append(region)

    def record(tensor: Tensor) -> _TensorRecord | None:
        if not _is_on(tensor, device):
            return None
        storage = moved.get(_address(tensor)) or private[_address(tensor)]
        return _TensorRecord(
            identity=id(tensor),
            storage=storage,
            dtype=tensor.dtype,
            offset=int(tensor.storage_offset()),
            shape=tuple(tensor.shape),
            strides=tensor.stride(),
        )

    return Frozen(_pickle(model, record), regions)


def thaw(frozen: Frozen, ops: Ops[Any], group: Group) -> Decoder[Any]:
    """Returns the model as it was when it was frozen. The regions must be mapped."""
    wholes = [region.as_tensor() for region in frozen.regions]
    storages: dict[_InRegion | _Private, Tensor] = {}
    tensors: dict[_TensorRecord, Tensor] = {}

    def storage_for(place: _InRegion | _Private) -> Tensor:
        if isinstance(place, _InRegion):
            return _own_storage(wholes[place.region][place.start : place.start + place.size])
        if place.contents is None:
            return torch.zeros(place.size, dtype=torch.uint8, device=group.device)
        return torch.frombuffer(bytearray(place.contents), dtype=torch.uint8).to(group.device)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, record: Any) -> object:
            if not isinstance(record, _TensorRecord):
                return {"ops": ops, "group": group}[record]
            if record.storage not in storages:
                storages[record.storage] = storage_for(record.storage)
            if record not in tensors:
                tensor = torch.empty(0, dtype=record.dtype, device=group.device)
                storage = storages[record.storage].untyped_storage()
                tensors[record] = tensor.set_(storage, record.offset, record.shape, record.strides)
            return tensors[record]

    model: Decoder[Any] = Unpickler(io.BytesIO(frozen.skeleton)).load()
    return model


def _pickle(model: object, stand_in: Callable[[Tensor], object]) -> bytes:
    """Pickles a model with a stand-in for each tensor, or with the tensor itself where that is None."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            if isinstance(value, Tensor):
                return stand_in(value)
            if isinstance(value, ModuleType):
                return "ops"
            return "group" if isinstance(value, Group) else None

    file = io.BytesIO()
    Pickler(file, pickle.HIGHEST_PROTOCOL).dump(model)
    return file.getvalue()


def _by_region(by_storage: dict[int, list[Tensor]]) -> Iterator[list[list[Tensor]]]:
    """Groups storages in the order of their addresses, since torch gives memory back only in whole segments."""
    storages: list[list[Tensor]] = []
    size = 0
    for _, tensors in sorted(by_storage.items()):
        storages.append(tensors)
        size += tensors[0].untyped_storage().nbytes()
        if size >= REGION_BYTES:
            yield storages
            storages = []
            size = 0
    if storages:
        yield storages


def _move(storages: list[list[Tensor]], device: torch.device) -> tuple[Region, list[int]]:
    """Copies storages into a new region, and points their tensors at it. Returns where each storage starts."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    sizes = [tensors[0].untyped_storage().nbytes() for tensors in storages]
    region = Region(sum(round_up(size, ALIGNMENT) for size in sizes), device)
    region.allocate()
    whole = region.as_tensor()
    starts = []
    start = 0
    for tensors, size in zip(storages, sizes, strict=True):
        target = _own_storage(whole[start : start + size])
        target.copy_(_bytes_of(tensors[0]))
        for tensor in tensors:
            tensor.set_(target.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        starts.append(start)
        start += round_up(size, ALIGNMENT)
    return region, starts


def _private(number: int, contents: Tensor) -> _Private:
    return _Private(number, len(contents), contents.cpu().numpy().tobytes() if contents.any() else None)


def _own_storage(piece: Tensor) -> Tensor:
    """Returns the same bytes in a storage that holds nothing else."""
    return torch.from_dlpack(piece)


def _bytes_of(tensor: Tensor) -> Tensor:
    """Returns the whole storage that a tensor lies in."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device.type == device.type and tensor.numel() > 0
