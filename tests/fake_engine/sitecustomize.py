"""With this folder on PYTHONPATH, any `paged` command runs its real code on the fake engine, with no torch."""

import os
import sys
from pathlib import Path

import fake_engine

from paged_inference_engine.machine import host_memory

sys.modules["paged_inference_engine.engine"] = fake_engine

if cgroup := os.environ.get("FAKE_CGROUP"):  # This folder stands for a container's, and its file `own` says so.
    host_memory.CGROUP_MOUNT = Path(cgroup)
    host_memory.OWN_CGROUPS = Path(cgroup, "own")
