"""Puts another checkpoint's weights into a model that is running, a part at a time.

CUDA graphs hold addresses, so each new tensor is copied into the one that it replaces. They also hold whatever else
the loader took from the weights, such as a scale or a matrix's format, so that must not change. A CPU has no graphs and
keeps its products as closures, so there all that cannot be copied is swapped.
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..api import SetupError
from ..machine.group import Group
from .decoder import Decoder
from .loader import Setup, has_mtp_tensors, load_decoder
from .part import KeepsMemory, Part, View

Write = Callable[[Tensor, Tensor], object]  # It is given a tensor of the running model, and its new values.
Place = tuple[int, torch.Size, tuple[int, ...]]  # This is a tensor's address, shape and strides.


def overwrite(
    model: Decoder[Any], views: list[View | None], setup: Setup, group: Group, *, may_swap: bool, write: Write | None
) -> None:
    """Loads `setup` into `model`, which runs on `views`. Without `write`, it only checks that it could.

    Raises `SetupError` if the checkpoint is faulty or does not fit, which may be after some parts have been written.
    """

    def take_part(index: int, part: Part) -> Part:
        if view := views[index]:
            assert isinstance(part, KeepsMemory)
            part = part.with_memory(view)
        changes = _Changes(may_swap=may_swap)
        changes.require(model.parts[index], part, f"parts.{index}")
        changes.apply(write)
        return model.parts[index]  # The new part is then freed.

    reloads_head = _has_draft_head(setup)
    loaded = load_decoder(setup, model.ops, group, take_part=take_part, with_draft_head=reloads_head)
    loaded = replace(loaded, parts=model.parts)
    further_views = views[len(model.parts) :]

    changes = _Changes(may_swap=may_swap)
    rest = replace(loaded, draft_head=model.draft_head, hidden_states=model.hidden_states)
    changes.require(model, rest, "model")
    if loaded.draft_head:  # What does not fit here keeps its old values, since no draft changes an answer.
        changes.match(model.draft_head, loaded.draft_head.with_memory(further_views), "draft_head")
    changes.apply(write)


def _has_draft_head(setup: Setup) -> bool:
    """Tells whether the head can be read again. Transformers drops a built-in one's tensors when it saves a model."""
    draft = setup.spec.draft
    if draft is None:
        return False
    return setup.config.load_format == "dummy" or draft.folder is not None or has_mtp_tensors(setup.folder, setup.spec)


class _Changes:
    """Walks a running model and a new one side by side, and collects what makes the first equal to the second."""

    def __init__(self, *, may_swap: bool) -> None:
        self._may_swap = may_swap
        self._copies: dict[Place, tuple[Tensor, Tensor]] = {}
        self._swaps: list[tuple[object, str, object]] = []

    def require(self, running: object, new: object, path: str) -> None:
        if misfit := self.match(running, new, path):
            raise SetupError(
                f"these weights need other kernels or constants than those that are served (at {misfit}): "
                "save them in the same type and layout, or restart the server on them"
            )

    def match(self, running: Any, new: Any, path: str) -> str | None:
        """Returns the path of the first value that can be neither copied nor swapped, if there is one."""
        if running is new:
            return None
        if type(running) is not type(new):
            return path
        if isinstance(running, Tensor):
            return None if self._match_tensor(running, new) else path
        members = _members(running)
        new_members = _members(new)
        if members is None or new_members is None:
            return None if running == new else path
        if members.keys() != new_members.keys():
            return path
        misfits = []
        for name, member in members.items():
            if misfit := self.match(member, new_members[name], f"{path}.{name}"):
                if self._may_swap and not isinstance(running, list | tuple | dict | partial):
                    self._swaps.append((running, name, new_members[name]))
                else:
                    misfits.append(misfit)
        return misfits[0] if misfits else None

    def apply(self, write: Write | None) -> None:
        if write is None:
            return
        for running, new in self._copies.values():
            write(running, new)
        for record, name, value in self._swaps:
            object.__setattr__(record, name, value)  # The record is frozen, and the runner holds it in several places.

    def _match_tensor(self, running: Tensor, new: Tensor) -> bool:
        if (running.shape, running.dtype) != (new.shape, new.dtype):
            return False
        if _place_of(running) == _place_of(new):  # Both are views of the pool's pages.
            return True
        # A tensor with two uses, such as a tied embedding, cannot take two different values.
        _, first = self._copies.setdefault(_place_of(running), (running, new))
        return _place_of(first) == _place_of(new) or torch.equal(first, new)


def _place_of(tensor: Tensor) -> Place:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _members(value: Any) -> dict[Any, Any] | None:
    """Returns what a record or a container holds, by name or index. Any other value gives None."""
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return value
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if type(value).__module__.startswith(f"{__package__}.") and hasattr(value, "__dict__"):
        return vars(value)
    return None
