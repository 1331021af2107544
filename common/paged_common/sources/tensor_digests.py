"""Hashes every byte of the tensors in safetensors files, on several threads, while the caller does other work."""

import json
from concurrent.futures import Executor, Future
from pathlib import Path

import xxhash

from paged_inference_engine.files.safetensors_header import StoredTensor, stored_tensors, unreadable

SEGMENT_BYTES = 2**26  # Threads share a large tensor in segments of this size, so changing it changes every digest.
READ_BYTES = 2**22


class TensorDigest:
    """Starts hashing at once. The result does not depend on the files' names, or on which file holds which tensor."""

    def __init__(self, files: list[Path], threads: Executor) -> None:
        self._segments: dict[StoredTensor, list[Future[bytes]]] = {}
        for path in files:
            for tensor in stored_tensors(path):
                starts = range(tensor.start, tensor.end, SEGMENT_BYTES)
                self._segments[tensor] = [threads.submit(_hash_segment, tensor, start) for start in starts]

    def result(self) -> str:
        """Waits for the threads."""
        digests = []
        for tensor, segments in self._segments.items():
            digest = xxhash.xxh3_128(json.dumps([tensor.key, tensor.dtype, tensor.shape]).encode())
            for segment in segments:
                digest.update(segment.result())
            digests.append(digest.digest())
        return xxhash.xxh3_128_hexdigest(b"".join(sorted(digests)))


def _hash_segment(tensor: StoredTensor, start: int) -> bytes:
    """Reading and hashing both release the GIL. A mapping would count the whole model as this process's memory."""
    digest = xxhash.xxh3_128()
    left = min(tensor.end - start, SEGMENT_BYTES)
    buffer = memoryview(bytearray(min(left, READ_BYTES)))
    try:
        with tensor.path.open("rb", buffering=0) as file:
            file.seek(start)
            while left:
                count = file.readinto(buffer[:left])
                if not count:
                    raise OSError("it became shorter while it was read")
                digest.update(buffer[:count])
                left -= count
    except OSError as error:
        raise unreadable(tensor.path, error) from error
    return digest.digest()
