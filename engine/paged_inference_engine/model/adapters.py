"""Reads LoRA adapters for a model that is already loaded, and checks that they fit it."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..api import MAX_LORA_RANK
from ..files.shards import shard_paths
from ..weights.adapter_file import HOST, AdapterFile, Pair
from ..weights.adapter_stacks import AdapterStacks
from ..weights.checkpoint import Checkpoint
from .decoder import Decoder
from .loader import Setup, open_checkpoint
from .pooling_head import Dense


class AdapterWeights(NamedTuple):
    """Holds one adapter in host memory."""

    pairs: dict[str, Pair]  # The key is the module's name.
    head: dict[int, Dense]  # These replace steps of the model's pooling head, by their index.
    reads_images: bool  # Otherwise it has tensors for the vision tower that are not among `pairs`.


class AdapterReader:
    """Only the leading rank has one, since only it has the whole model's modules. Any thread may use it."""

    def __init__(self, setup: Setup, model: Decoder[Any]) -> None:
        self._setup = setup
        self._targets = {name: target for stacks in stacks_in(model) for name, target in stacks.targets.items()}
        self._model_head = model.pooling_head

    def read(self, name: str, folder: Path, max_rank: int = MAX_LORA_RANK) -> AdapterWeights:
        """Raises `SetupError` with the cause if the adapter cannot be served."""
        spec = self._setup.spec
        file = AdapterFile(name, folder, spec.prefixes)
        ranks = {module: file.rank_of(module) for module in self._targets}
        largest_rank = max(ranks.values(), default=0)
        if largest_rank > max_rank:
            raise file.refusal(f"has rank {largest_rank}, but --max-lora-rank is {max_rank}: start with a higher one")
        pairs = {module: file.read_pair(module, target) for module, target in self._targets.items() if ranks[module]}
        head = self._read_head(file)
        file.check_embeddings(spec, self._open_model)
        file.check_all_read(spec.ignored)
        if not pairs:
            raise file.refusal("adapts nothing that this model reads text with")
        tower = self._setup.config.tower_of(spec)
        return AdapterWeights(pairs, head, reads_images=not (tower and file.has_unread(tower.patterns)))

    def _read_head(self, file: AdapterFile) -> dict[int, Dense]:
        """Reads the classifier that PEFT trains whole and saves beside the pairs (`modules_to_save`)."""
        pooling = self._setup.spec.pooling
        head = {}
        for index, step in enumerate(pooling.steps if pooling else ()):
            weight = file.read_replacement(f"{step.name}.weight", (step.outputs, step.inputs))
            if weight is None and self._model_head[index] is None:
                raise file.refusal(f"lacks {step.name}.weight, and so does the model")
            if weight is None:
                continue
            bias = file.read_replacement(f"{step.name}.bias", (step.outputs,)) if step.bias else None
            if step.bias and bias is None:
                raise file.refusal(f"holds {step.name}.weight without {step.name}.bias")
            head[index] = Dense(weight, bias, step.squash)
        return head

    def _open_model(self) -> Checkpoint:
        setup = self._setup
        return open_checkpoint(shard_paths(setup.folder), setup.spec, setup.config, HOST)


def stacks_in(record: object) -> Iterator[AdapterStacks]:
    """Yields the stacks of every product in a model, so that a new kind of part need not list its own."""
    if isinstance(record, AdapterStacks):
        yield record
    elif isinstance(record, list | tuple):
        for item in record:
            yield from stacks_in(item)
    elif is_dataclass(record):
        for field in fields(record):
            yield from stacks_in(getattr(record, field.name))
