"""Tensors by name, from safetensors files or at random. Only the part that a rank asks for is read."""

import logging
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..api import SetupError

log = logging.getLogger("paged.engine")

Slices = tuple[slice, ...]
ALL = slice(None)
# Tools leave these in checkpoints of any family, and none changes a logit: heads for training, and scales for fp8 KV.
LEFT_BY_TOOLS = (r"v_head\.", r"multiple_choice_head\.", r".*\.(k|v|kv)_scale$")
OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}  # from TensorFlow's BERT


class Checkpoint(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], part: Slices) -> Tensor:
        """A copy on the device of that part of the tensor, which must have `shape`."""

    def unmap(self) -> None:
        """Let the pages that have been read leave this process's memory."""

    def check_all_read(self, ignored: tuple[str, ...]) -> None:
        """A tensor that nothing read means some other model. Names that start with an `ignored` pattern may stay."""


class _Place(NamedTuple):
    path: Path
    key: str


class Safetensors:
    def __init__(self, files: list[Path], prefixes: tuple[str, ...], device: torch.device) -> None:
        """A name is a key without the first of `prefixes` that it has. A bare model's keys have none."""
        self._device = device
        self._mapped: dict[Path, Any] = {}
        self._places: dict[str, _Place] = {}
        for path in files:
            keys = self._file(path).keys()
            for key in keys:
                name = key.removeprefix(next(filter(key.startswith, prefixes), ""))
                for old, new in OLD_ENDINGS.items():
                    name = name.replace(old, new)
                self._places[name] = _Place(path, key)
        self._unread = set(self._places)

    def has(self, name: str) -> bool:
        return name in self._places

    def key(self, name: str) -> str:
        return self._places[name].key

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._stored(name).get_shape())

    def dtype(self, name: str) -> str:
        """As safetensors spells it."""
        return self._stored(name).get_dtype()

    def read(self, name: str, shape: tuple[int, ...], part: Slices) -> Tensor:
        stored = self._stored(name)
        if tuple(stored.get_shape()) != shape:
            raise SetupError(f"{self.key(name)} has shape {stored.get_shape()}, but config.json implies {list(shape)}")
        self._unread.discard(name)
        return stored[part or ...].to(self._device, copy=True)

    def excuse_zeros(self, name: str) -> None:
        """A tensor that would be added may be left unread, if it is all zeros."""
        if self.has(name) and not self._stored(name)[...].float().any():
            self._unread.discard(name)

    def unmap(self) -> None:
        self._mapped.clear()

    def left_over(self, ignored: tuple[str, ...]) -> list[str]:
        """The keys that nothing has read, and that are not known to be harmless."""
        harmless = re.compile("|".join([*ignored, *LEFT_BY_TOOLS]))
        return [self.key(name) for name in sorted(self._unread) if not harmless.match(name)]

    def check_all_read(self, ignored: tuple[str, ...]) -> None:
        if left := self.left_over(ignored):
            others = f" and {len(left) - 1} more tensors" if len(left) > 1 else ""
            raise SetupError(
                f"the checkpoint holds {left[0]}{others}, which the model in config.json does not "
                "use: it is a variant that is not supported, or the files belong to different models. To serve it "
                "without them, load and save it with Transformers"
            )
        if self._unread:
            owners = ", ".join(sorted({name.partition(".")[0] for name in self._unread}))
            log.info("Skipped %d tensors that are not needed for text, under: %s", len(self._unread), owners)

    def _stored(self, name: str) -> Any:
        if name not in self._places:
            raise SetupError(f"the checkpoint lacks the weight {name}")
        path, key = self._places[name]
        return self._file(path).get_slice(key)

    def _file(self, path: Path) -> Any:
        if path not in self._mapped:
            try:
                self._mapped[path] = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read {path} ({error}); weights must be safetensors files") from error
        return self._mapped[path]


class RandomWeights:
    """The same in every process, and scaled so that activations stay near 1. `spreads` overrides that by name."""

    def __init__(self, device: torch.device, spreads: dict[str, float]) -> None:
        self.device, self._generator, self._spreads = device, torch.Generator(device), spreads

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], part: Slices) -> Tensor:
        generator = self._generator.manual_seed(zlib.crc32(name.encode()))
        if len(shape) > 1:
            mean, spread = 0.0, self._spreads.get(name, shape[-1] ** -0.5)
        else:
            mean, spread = 1.0 if name.endswith(("weight", "scale", "scalar")) else 0.0, 0.02  # a gain, or a bias
        weight = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
        return weight.normal_(mean, spread, generator=generator)[part]

    def bytes(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = self._generator.manual_seed(zlib.crc32(name.encode()))
        return torch.randint(256, shape, dtype=torch.uint8, device=self.device, generator=generator)

    def unmap(self) -> None:
        pass

    def check_all_read(self, ignored: tuple[str, ...]) -> None:
        pass
