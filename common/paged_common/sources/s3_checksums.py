"""Compares a downloaded file with the digest that S3 keeps of its object.

boto3's own validation cannot replace this: it skips ranged downloads and the checksums of multipart uploads, which all
large weights have. With it alone, each of the damaged downloads in the tests landed.
"""

import base64
import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from botocore import httpchecksum

READ_BYTES = 2**20
ALGORITHMS = {  # These are the fields of a reply that may hold the checksum which the object was uploaded with.
    "ChecksumCRC64NVME": httpchecksum.CrtCrc64NvmeChecksum,
    "ChecksumCRC32": httpchecksum.CrtCrc32Checksum,
    "ChecksumCRC32C": httpchecksum.CrtCrc32cChecksum,
    "ChecksumSHA1": hashlib.sha1,
    "ChecksumSHA256": hashlib.sha256,
}


@dataclass(frozen=True, slots=True)
class _Digest:
    start_hash: Callable[[], Any]  # What it returns has `update` and `digest`.
    value: bytes
    parts: int  # If this is not 0, `value` is the digest of so many parts' digests.


def matches_object(path: Path, client: Any, *, bucket: str, key: str) -> bool | None:
    """Returns None if S3 gives no digest that can be computed from the file."""

    def headers(**options: Any) -> Any:
        reply = client.get_object(Bucket=bucket, Key=key, **options)  # Some servers ignore PartNumber in a HEAD.
        reply["Body"].close()
        return reply

    def size_of_part(number: int) -> int:
        return headers(PartNumber=number)["ContentLength"]

    size = path.stat().st_size
    with path.open("rb") as file:
        for digest in _digests_in(headers(ChecksumMode="ENABLED"), bucket):
            if not digest.parts:
                return _hash(file, size, digest) == digest.value
            first_size = size_of_part(1) if digest.parts > 1 else size
            hides_part_sizes = digest.parts > 1 and first_size in (0, size)
            if not hides_part_sizes:
                even = [first_size] * digest.parts
                # The exact sizes take a request each, so they are asked for only if even ones do not fit.
                exact = map(size_of_part, range(1, digest.parts + 1))
                return any(_hash_of_parts(file, sizes, digest) == digest.value for sizes in (even, exact))
    return None


def _digests_in(reply: Any, bucket: str) -> list[_Digest]:
    """Lists the ETag, where that is made of MD5s, and then the checksum that the object was uploaded with."""
    digests = []
    etag = re.fullmatch(r'"([0-9a-f]{32})(?:-(\d+))?"', reply.get("ETag", ""))
    is_under_kms = "kms" in reply.get("ServerSideEncryption", "")
    is_in_directory_bucket = bucket.endswith("--x-s3")
    if etag and not is_under_kms and not is_in_directory_bucket:
        digests.append(_Digest(hashlib.md5, bytes.fromhex(etag[1]), parts=int(etag[2] or 0)))
    for field, start_hash in ALGORITHMS.items():
        value, _, parts = reply.get(field, "").partition("-")
        hides_part_count = reply.get("ChecksumType") == "COMPOSITE" and not parts
        if value and not hides_part_count:
            digests.append(_Digest(start_hash, base64.b64decode(value), parts=int(parts or 0)))
    return digests


def _hash_of_parts(file: BinaryIO, sizes: Iterable[int], digest: _Digest) -> bytes:
    file.seek(0)
    whole = digest.start_hash()
    for size in sizes:
        whole.update(_hash(file, size, digest))
    return whole.digest()


def _hash(file: BinaryIO, size: int, digest: _Digest) -> bytes:
    """Hashes the next `size` bytes, or those that are left."""
    running = digest.start_hash()
    for done in range(0, size, READ_BYTES):
        running.update(file.read(min(READ_BYTES, size - done)))
    return running.digest()
