"""How much memory a process has under cgroups, whose files are written here as Linux writes them."""

from types import SimpleNamespace

import psutil
import pytest

from paged import watching
from paged_inference_engine.machine import host_memory
from paged_inference_engine.machine.host_memory import GIB, free_memory, oom_kills, total_memory


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=512 * GIB, available=400 * GIB))
    monkeypatch.setattr(host_memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(host_memory, "MACHINE_EVENTS", tmp_path / "vmstat")

    def write(own, folders):
        (tmp_path / "own").write_text(f"{own}\n")
        for folder, files in folders.items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (tmp_path / folder / f"memory.{name}").write_text(f"{text}\n")

    return write


def v2(*, most=None, high=None, used=0, cached=0):
    return {
        "max": most * GIB if most else "max",
        "high": high * GIB if high else "max",
        "current": (used + cached) * GIB,
        "stat": f"file {(used + cached) * GIB}\nshmem {used * GIB}\n"
        f"inactive_file {cached * GIB // 2}\nactive_file {cached * GIB // 2}",
    }


def v1(*, most=None, used=0, cached=0):
    return {
        "limit_in_bytes": most * GIB if most else 9223372036854771712,
        "usage_in_bytes": (used + cached) * GIB,
        "stat": f"inactive_file 0\nactive_file 0\n"
        f"total_inactive_file {cached * GIB // 2}\ntotal_active_file {cached * GIB // 2}",
    }


CASES = {
    "no limit": ("0::/user.slice", {"user.slice": v2(used=5)}, 512, 400),
    "container": ("0::/", {".": v2(most=16, used=6, cached=9)}, 16, 10),
    "slurm": ("0::/job/step/task", {"job": v2(most=32, used=2), "job/step/task": v2(used=1)}, 32, 30),
    "full parent": ("0::/a/b", {"a": v2(most=64, used=60), "a/b": v2(most=32, used=1)}, 32, 4),
    "memory.high": ("0::/a:b.service", {"a:b.service": v2(most=32, high=24, used=4)}, 24, 20),
    "over memory.high": ("0::/a", {"a": v2(high=8, used=9)}, 8, 0),
    "slurm, v1": (
        "5:cpu,cpuacct:/other\n4:memory:/job/step\n0::/",
        {"memory/job": v1(most=32, used=2, cached=20), "memory/job/step": v1(), "memory/other": v1(most=1)},
        32,
        30,
    ),
    "container, v1": ("4:memory:/docker/abc", {"memory": v1(most=16, used=6, cached=4)}, 16, 10),
}


@pytest.mark.parametrize(("own", "folders", "total", "free"), CASES.values(), ids=CASES)
def test_the_tightest_cgroup_decides(cgroups, own, folders, total, free):
    cgroups(own, folders)
    assert (total_memory() / GIB, free_memory() / GIB) == (total, free)


def test_a_system_without_cgroups_has_all_its_memory(cgroups):
    assert (total_memory(), free_memory()) == (512 * GIB, 400 * GIB)


def test_where_a_cgroups_use_is_hidden_this_process_still_counts(cgroups):
    cgroups("0::/", {".": {"max": 64 * GIB}})
    assert free_memory() == pytest.approx(64 * GIB - psutil.Process().memory_info().rss, abs=2**24)


def test_kills_for_lack_of_memory_are_those_of_the_nearest_cgroup_that_counts_them(cgroups, tmp_path):
    assert oom_kills() == 0
    (tmp_path / "vmstat").write_text("pgfault 12\noom_kill 9\n")
    assert oom_kills() == 9
    cgroups("0::/a/b/c", {"a": {"events": "oom 4\noom_kill 4"}, "a/b": {"events": "oom 0\noom_kill 0"}})
    assert oom_kills() == 0
    cgroups("4:memory:/a\n0::/", {"memory/a": {"oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2"}})
    assert oom_kills() == 2


def test_a_kill_long_ago_explains_no_death(cgroups, monkeypatch):
    cgroups("0::/", {".": {"events": "oom_kill 1"}})
    watch = watching.OomWatch()
    assert not watch.saw_kill_lately()
    cgroups("0::/", {".": {"events": "oom_kill 2"}})
    assert watch.saw_kill_lately() and watch.saw_kill_lately()
    monkeypatch.setattr(watching, "OOM_SECONDS", 0)
    assert not watch.saw_kill_lately()
