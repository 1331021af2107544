"""Making the host memory that workers share."""

import fcntl
import os
import resource
import sys

import psutil
import pytest

from paged.segments import make_segments

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_a_segment_needs_nothing_that_condas_python_lacks(monkeypatch):
    for module in os, fcntl:
        for name in dir(module):
            if name.startswith(("memfd_", "MFD_", "F_ADD_SEALS", "F_SEAL_")):
                monkeypatch.delattr(module, name)
    (descriptor,) = make_segments([8192])
    with os.fdopen(descriptor, "r+b") as file:
        assert file.read() == bytes(8192)
        assert not os.get_inheritable(descriptor)
        for size in 4096, 16384:
            with pytest.raises(PermissionError):
                file.truncate(size)


def test_if_one_segment_cannot_be_made_no_worker_has_any(caplog):
    open_before = psutil.Process().num_fds()
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, hard))  # As `ulimit -f` does.
    try:
        assert make_segments([8192, 2**31]) == []
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert "Serving without KV in host memory" in caplog.text
    assert psutil.Process().num_fds() <= open_before
