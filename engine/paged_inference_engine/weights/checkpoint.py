"""Reads tensors by name, from safetensors files or at random. Only the part that a rank asks for is read."""

import logging
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..api import SetupError
from ..files.safetensors_header import unreadable
from ..files.zeroed import check_not_zeroed
from .finite import is_finite, not_finite

log = logging.getLogger("paged.engine")

Slices = tuple[slice, ...]
ALL = slice(None)
# Tools leave these tensors in checkpoints of any family, and none of them changes a logit.
TRAINING_HEADS = r"v_head\.", r"multiple_choice_head\."
KV_CACHE_SCALES = (
    r".*\.(q|k|v|kv|prob)_(scale|global_scale|zero_point)$",
    r".*\.([qkv]_proj\.|prob_)output_(scale|zero_point)$",
    r".*\.self_attn\.(q|k_cache|v_cache)\.scale$",  # as in Hy3's FP8 checkpoints
    r".*\.(k_proj\.k|v_proj\.v)_bias$",  # ModelOpt's offsets for a 4-bit cache, not the projections' biases
    r".*\.[qkv]_bmm_quantizer\.",
)
OLD_NAMES = {
    "LayerNorm.gamma": "LayerNorm.weight",  # These two are from TensorFlow's BERT.
    "LayerNorm.beta": "LayerNorm.bias",
    "vision_tower.vision_model.": "vision_tower.",  # Transformers 4 wrapped SigLIP once more.
}


class Checkpoint(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], part: Slices) -> Tensor:
        """Copies that part of the tensor to the device. The tensor must have `shape`, and the part must be finite."""

    def leave_to_other_ranks(self, modules: Iterable[str]) -> None:
        """Has the two checks below count the tensors of these modules as read."""

    def unmap(self) -> None:
        """Lets the pages that have been read leave this process's memory."""

    def check_tails(self) -> None:
        """Refuses a file in which the matrices that were read hold a broken download's zeros, at its tail or before."""

    def check_all_read(self, ignored: tuple[str, ...], *, mtp: str | None = None) -> None:
        """Refuses a tensor that nothing has read, since it means some other model, unless `ignored` matches it.

        Those that match `mtp` too get a notice of their own.
        """


class _Place(NamedTuple):
    path: Path
    key: str


class Safetensors:
    """A tensor's name is its key in the file, without the first of `prefixes` that the key starts with."""

    def __init__(self, files: list[Path], prefixes: tuple[str, ...], device: torch.device) -> None:
        self._device = device
        self._mapped: dict[Path, Any] = {}
        self._places: dict[str, _Place] = {}
        for path in files:
            keys = self._file(path).keys()
            for key in keys:
                self._places[_name_of(key, prefixes)] = _Place(path, key)
        self._unread = set(self._places)
        self._by_module: dict[str, list[str]] = {}
        for name in self._places:
            self._by_module.setdefault(name.rpartition(".")[0], []).append(name)

    def has(self, name: str) -> bool:
        return name in self._places

    def key(self, name: str) -> str:
        return self._places[name].key

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._stored(name).get_shape())

    def dtype(self, name: str) -> str:
        """Returns the stored type as safetensors spells it, such as BF16."""
        return self._stored(name).get_dtype()

    def read(self, name: str, shape: tuple[int, ...], part: Slices) -> Tensor:
        stored = self._stored(name)
        path, key = self._places[name]
        if tuple(stored.get_shape()) != shape:
            raise SetupError(f"{key} has shape {stored.get_shape()}, but config.json implies {list(shape)}")
        tensor = stored[part or ...].to(self._device, copy=True)
        if not is_finite(tensor):
            raise not_finite(f"{key} in {path}")
        self._unread.discard(name)
        return tensor

    def excuse_zeros(self, name: str) -> None:
        """Lets a tensor that would be added stay unread, if it is all zeros."""
        if self.has(name) and not self._stored(name)[...].float().any():
            self._unread.discard(name)

    def leave_to_other_ranks(self, modules: Iterable[str]) -> None:
        for module in modules:
            self._unread.difference_update(self._by_module.get(module, ()))

    def unmap(self) -> None:
        self._mapped.clear()

    def left_over(self, ignored: tuple[str, ...]) -> list[str]:
        """Returns the names that nothing has read, and that are not known to be harmless."""
        harmless = re.compile("|".join([*ignored, *TRAINING_HEADS, *KV_CACHE_SCALES]))
        return [name for name in sorted(self._unread) if not harmless.match(name)]

    def unread_among(self, patterns: tuple[str, ...], ignored: tuple[str, ...] = ()) -> list[str]:
        """Returns those of `left_over` that match one of the patterns."""
        return [name for name in self.left_over(ignored) if any(re.match(pattern, name) for pattern in patterns)]

    def check_tails(self) -> None:
        read = [place for name, place in self._places.items() if name not in self._unread]
        keys = {place.key for place in read}
        for path in sorted({place.path for place in read}):
            check_not_zeroed(path, keys)

    def check_all_read(self, ignored: tuple[str, ...], *, mtp: str | None = None) -> None:
        self.check_tails()
        if left := self.left_over(ignored):
            others = f" and {len(left) - 1} more tensors" if len(left) > 1 else ""
            raise SetupError(
                f"the checkpoint holds {self.key(left[0])}{others}, which the model in config.json does not "
                "use: it is a variant that is not supported, or the files belong to different models. To serve it "
                "without them, load and save it with Transformers"
            )
        of_mtp = {name for name in self._unread if mtp and re.match(mtp, name)}
        if of_mtp:
            log.info("Skipped %d tensors of the MTP head, which are not used for drafts here", len(of_mtp))
        if unneeded := self._unread - of_mtp:
            owners = ", ".join(sorted({name.partition(".")[0] for name in unneeded}))
            log.info("Skipped %d tensors that are not needed for text, under: %s", len(unneeded), owners)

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
                raise unreadable(path, error) from error
        return self._mapped[path]


def _name_of(key: str, prefixes: tuple[str, ...]) -> str:
    prefix = next((prefix for prefix in prefixes if key.startswith(prefix)), "")
    name = key.removeprefix(prefix)
    for old, new in OLD_NAMES.items():
        name = name.replace(old, new)
    return name


class RandomWeights:
    """Makes weights that are the same in every process, and scaled so that activations stay near 1.

    `spreads` gives some tensors another standard deviation, by name.
    """

    def __init__(self, device: torch.device, spreads: dict[str, float]) -> None:
        self.device = device
        self._generator = torch.Generator(device)
        self._spreads = spreads

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], part: Slices) -> Tensor:
        if len(shape) > 1:
            mean = 0.0
            spread = self._spreads.get(name, shape[-1] ** -0.5)
        else:
            is_gain = name.endswith(("weight", "scale", "scalar"))
            mean = 1.0 if is_gain else 0.0
            spread = self._spreads.get(name, 0.02)
        weight = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        return weight.normal_(mean, spread, generator=self._seeded_for(name))[part]

    def bytes(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(256, shape, dtype=torch.uint8, device=self.device, generator=self._seeded_for(name))

    def leave_to_other_ranks(self, modules: Iterable[str]) -> None:
        pass

    def unmap(self) -> None:
        pass

    def check_tails(self) -> None:
        pass

    def check_all_read(self, ignored: tuple[str, ...], *, mtp: str | None = None) -> None:
        pass

    def _seeded_for(self, name: str) -> torch.Generator:
        return self._generator.manual_seed(zlib.crc32(name.encode()))
