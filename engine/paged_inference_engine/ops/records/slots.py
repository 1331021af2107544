"""These records describe the slot table, which keeps the running sequences on the device."""

from dataclasses import dataclass

from torch import Tensor

# These are the leading int32 columns of a slot's row. TEMPERATURE, TOP_P and MIN_P hold float32 bits.
LENGTH, SEED_LOW, SEED_HIGH, TOP_K, TEMPERATURE, TOP_P, MIN_P, STATE_LENGTH, SECOND_TEXT = range(9)
HEADER = 12  # It is a multiple of 16 bytes.
LONGEST_NGRAM = 8
# See `Ops.rescore`. A run is as many logits as the memory gives at once.
RESCORED_LANES = 32
RESCORED_RUN = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Table:
    """Holds views of one int32 matrix with a row for each slot, so that all have the same row stride."""

    header: Tensor
    page_tables: dict[str, Tensor]  # Each of the model's stores has one, [slot, column], under the name of its kind.
    tokens: Tensor
    state_interval: int  # See `States`.


@dataclass(frozen=True, slots=True)
class DecodeRows:
    """These rows are at the growing ends of their slots. Only the device knows those lengths, and so the positions."""

    slots: Tensor  # int32. Padding has -1.
    ahead: Tensor  # int32. It is 0 at the slot's newest token, 1 at its first draft, and so on.
