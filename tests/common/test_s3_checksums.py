"""Where an ETag is no MD5, a download is compared with the checksum that its object was uploaded with.

SeaweedFS keeps no such checksums, so a mock gives them in the form that AWS documents.
"""

import base64
import hashlib
import zlib

import boto3
import pytest

from paged_common.sources.s3 import download
from paged_common.sources.s3_checksums import matches_object
from paged_inference_engine import SetupError
from tests.common.stores import mock_s3, use_s3

WHOLE = "123456789"
WITH_HOLE = "123\0\0\x00789"
UNDER_KMS = {"x-amz-server-side-encryption": "aws:kms"}
CHECKSUMS = {  # The CRCs are the check values that their standards publish.
    "crc32": "cbf43926",
    "crc32c": "e3069283",
    "crc64nvme": "ae8b14860a799888",
    "sha1": hashlib.sha1(WHOLE.encode()).hexdigest(),
    "sha256": hashlib.sha256(WHOLE.encode()).hexdigest(),
}


def crc32(data):
    return zlib.crc32(data).to_bytes(4)


def uploaded_in(parts):
    checksum = base64.b64encode(crc32(b"".join(crc32(part.encode()) for part in parts))).decode()
    return UNDER_KMS | {"x-amz-checksum-crc32": f"{checksum}-{len(parts)}", "x-amz-checksum-type": "COMPOSITE"}


def test_each_kind_of_checksum_of_a_whole_object_finds_a_hole(tmp_path, monkeypatch):
    headers = {}
    path = tmp_path / "weights"
    with mock_s3({"weights": WHOLE}, headers) as url:
        use_s3(url, monkeypatch)
        client = boto3.Session().client("s3")
        for algorithm, checksum in CHECKSUMS.items():
            headers.clear()
            headers |= UNDER_KMS | {f"x-amz-checksum-{algorithm}": base64.b64encode(bytes.fromhex(checksum)).decode()}
            for text in WHOLE, WITH_HOLE:
                path.write_text(text)
                assert matches_object(path, client, bucket="models", key="weights") is (text == WHOLE), algorithm


@pytest.mark.parametrize("parts", [["1234", "5678", "9"], ["12", "34567", "89"]])
def test_an_object_that_was_uploaded_in_parts_lands_only_whole(tmp_path, monkeypatch, caplog, parts):
    objects = {"model/weights": WITH_HOLE}
    targets = {"s3://models/model/weights": tmp_path / "weights"}
    with mock_s3(objects, uploaded_in(parts), part_sizes=list(map(len, parts))) as url:
        use_s3(url, monkeypatch)
        with pytest.raises(SetupError, match="does not match its size and checksum"):
            download(targets)
        assert not (tmp_path / "weights").exists()
        objects["model/weights"] = WHOLE
        download(targets)
    assert (tmp_path / "weights").read_text() == WHOLE and "Only the size" not in caplog.text


def test_an_object_with_no_digest_lands_with_a_warning(tmp_path, monkeypatch, caplog):
    with mock_s3({"model/weights": WHOLE}, UNDER_KMS) as url:
        use_s3(url, monkeypatch)
        download({"s3://models/model/weights": tmp_path / "weights"})
    assert (tmp_path / "weights").read_text() == WHOLE
    assert "Only the size of s3://models/model/weights could be checked" in caplog.text
