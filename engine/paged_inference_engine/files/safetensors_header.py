"""Says where each tensor lies in a safetensors file, for code that needs its bytes and not its values.

The safetensors library does not expose offsets. A file is the length of a JSON header, that header, and the data.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from ..api import SetupError

LENGTH_BYTES = 8
LONGEST_HEADER = 10**8  # The format allows no more.


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredTensor:
    """One tensor in a file. `start` and `end` count bytes from the start of that file."""

    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


def stored_tensors(path: Path) -> list[StoredTensor]:
    """Returns the tensors of a file in the order in which they are stored."""
    try:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(LENGTH_BYTES), "little")
            header = json.loads(file.read(min(header_bytes, LONGEST_HEADER)))
        data_start = LENGTH_BYTES + header_bytes
        tensors = [
            StoredTensor(
                path=path,
                key=key,
                dtype=entry["dtype"],
                shape=tuple(entry["shape"]),
                start=data_start + entry["data_offsets"][0],
                end=data_start + entry["data_offsets"][1],
            )
            for key, entry in header.items()
            if key != "__metadata__"
        ]
        if max((tensor.end for tensor in tensors), default=0) > path.stat().st_size:
            raise ValueError("it is shorter than its header says")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise unreadable(path, error) from error
    return sorted(tensors, key=lambda tensor: tensor.start)


def unreadable(path: Path, error: Exception) -> SetupError:
    return SetupError(f"cannot read {path} ({error}); weights must be safetensors files")
