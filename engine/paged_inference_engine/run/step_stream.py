"""Writes steps as a stream of bytes, and reads them back. Each is its length, and then msgpack.

The stream may cross a network, so it names no class and no function. The reader builds only what `Step` declares.
"""

import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, get_origin

import msgspec
import numpy as np
import torch
from torch import Tensor

from .rank import Step

LENGTH = struct.Struct("<Q")
TENSOR_DTYPES = {str(dtype): dtype for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)}


def encode_step(step: Step) -> bytes:
    if step.image_tiles:  # The followers get features by a broadcast, and have no use for pixels.
        step = replace(step, image_tiles=[])
    body = _encoder.encode(step)
    return LENGTH.pack(len(body)) + body


def read_steps(stream: IO[bytes]) -> Iterator[Step]:
    """Yields steps until the stream ends, even if that is in the middle of one."""
    while len(header := stream.read(LENGTH.size)) == LENGTH.size:
        (length,) = LENGTH.unpack(header)
        body = stream.read(length)
        if len(body) < length:
            return
        yield _decoder.decode(body)


def _to_plain(value: object) -> object:
    """Stands in for the types that msgpack lacks."""
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, Tensor):  # NumPy has no bfloat16, so a tensor travels as its bytes.
        return str(value.dtype), tuple(value.shape), value.contiguous().flatten().view(torch.uint8).numpy().data
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, range):
        return value.start, value.stop, value.step
    if isinstance(value, Path):
        return str(value)
    raise NotImplementedError(f"a step cannot hold a {type(value).__name__}")


def _from_plain(kind: type, plain: Any) -> object:
    if (get_origin(kind) or kind) is np.ndarray:
        dtype, shape, data = plain
        return np.frombuffer(bytearray(data), dtype).reshape(shape)  # NumPy refuses to make objects in this way.
    if kind is Tensor:
        dtype, shape, data = plain
        return torch.frombuffer(bytearray(data), dtype=TENSOR_DTYPES[dtype]).reshape(shape)
    if kind is range:
        return range(*plain)
    if kind is Path:
        return Path(plain)
    raise NotImplementedError(f"a step cannot hold a {kind}")


_encoder = msgspec.msgpack.Encoder(enc_hook=_to_plain)
_decoder = msgspec.msgpack.Decoder(Step, dec_hook=_from_plain)
