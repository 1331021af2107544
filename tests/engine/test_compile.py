"""Every kernel compiles for each GPU generation, within its shared memory. This needs no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

kernels = pytest.importorskip("paged_inference_engine.ops.kernels", reason="Triton exists for Linux only")


@pytest.mark.parametrize(("arch", "kilobytes"), [(80, 163), (89, 99), (90, 227)])
def test_kernels_compile(arch, kilobytes):
    command = [sys.executable, "-m", "tests.engine.compile_kernels", str(arch)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    compiled = [line.split() for line in output.splitlines()]
    assert [entry for entry in compiled if int(entry[1]) > kilobytes * 1024] == []
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    missed = set(re.findall(r"  launch\(\s*(\w+),", source)) ^ {name for name, _ in compiled}
    assert missed == (set() if arch == 90 else {"many_rows"})
