"""How much host memory workers get, and which of them may have a standby."""

import os

import pytest

from paged import defaults
from paged.bench.shapes import write_shape
from paged.commands import parse_settings
from paged.supervisor import plan_workers
from paged_inference_engine.api import SetupError

GIB = 2**30


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(defaults, "free_memory", lambda: 100 * GIB)
    monkeypatch.setattr("paged.devices._visible_gpus", lambda: ["0"])


def worker(flags=""):
    return parse_settings("worker", ["model", *flags.split()])


def gib_of(*lines):
    return [size / GIB for size in defaults.host_kv_bytes([worker(line) for line in lines])]


def test_no_worker_on_a_cpu_has_host_memory_or_a_standby_unless_it_asks():
    assert gib_of("--device cpu", "--device cpu --kv-offloading-size 1.5") == [0, 1.5]
    assert not defaults.has_standby(worker("--device cpu"))


def test_by_default_the_workers_on_gpus_take_a_quarter_of_the_free_memory_in_all():
    assert gib_of("") == [25]
    assert gib_of("", "--device cuda", "--device cpu") == [12.5, 12.5, 0]
    assert gib_of("", "--kv-offloading-size 0", "--no-enable-prefix-caching") == [25, 0, 0]
    assert gib_of("", "--kv-offloading-size 5") == [20, 5]
    assert gib_of("", "--kv-offloading-size 40") == [0, 40]


@pytest.mark.parametrize(("free", "size", "standby"), [(16, 4, True), (9, 1, True), (6, 0, False)])
def test_the_defaults_leave_room_for_the_workers_own_processes(monkeypatch, caplog, free, size, standby):
    monkeypatch.setattr(defaults, "free_memory", lambda: free * GIB)
    assert gib_of("") == [size]
    assert defaults.has_standby(worker()) == standby
    assert ("to leave room for the workers" in caplog.text) == (size < free / 4)
    assert ("Starting no standby" in caplog.text) != standby
    assert gib_of("--kv-offloading-size 2") == [2] and defaults.has_standby(worker("--standby"))


@pytest.mark.slow
def test_the_default_size_leaves_room_for_the_sleep_that_an_admin_may_order(monkeypatch, tmp_path):
    monkeypatch.setattr(defaults, "free_memory", lambda: 26 * GIB)
    folder = write_shape("llama-3.1-8b", tmp_path)  # Its weights take 15 GiB.

    def gib_with(*flags):
        (child,), _ = plan_workers(parse_settings("serve", [str(folder), *flags]))
        with child.listener, os.fdopen(child.segments[0]) as segment:
            return os.fstat(segment.fileno()).st_size / GIB

    assert gib_with() == gib_with("--admin-key", "a", "--no-enable-sleep-mode") == 26 / 4
    assert gib_with("--admin-key", "a") == pytest.approx(26 - 8 - 15, abs=0.1)


def test_a_model_that_may_sleep_and_cannot_be_read_gets_no_default_size(tmp_path):
    assert defaults.host_kv_bytes([parse_settings("worker", [str(tmp_path / "nothing"), "--enable-sleep-mode"])]) == [0]


def test_more_than_is_free_is_cut_down_with_a_warning(caplog):
    assert gib_of("--kv-offloading-size 80") == [80] and not caplog.text
    assert gib_of("--kv-offloading-size 120", "--kv-offloading-size 40") == [60, 20]
    assert "asks for 160 GiB in all, and 100 GiB are free, so it gets 80 GiB" in caplog.text


def test_by_default_a_worker_has_a_standby_if_it_has_one_gpu_to_itself():
    assert defaults.has_standby(worker())
    assert not any(defaults.has_standby(worker(line)) for line in ["--no-standby", "--device cpu", "--tp 2"])
    assert not defaults.has_standby(worker(), shares_card=True)
    assert defaults.has_standby(worker("--standby"), shares_card=True)


def test_a_standby_is_refused_with_several_ranks():
    with pytest.raises(SetupError, match="does not work with --tp"):
        defaults.has_standby(worker("--standby --tp 2"))
    assert not defaults.has_standby(worker("--tp 2"))
