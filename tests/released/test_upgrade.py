"""Frontends and workers of the last release, run from its own commit, beside those of this tree."""

import io
import os
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.fake_engine.fake_engine import expected_text
from tests.servers import Paged, Server, byte_model, free_endpoint
from tests.system.streams import Stream, check_all, start_streams

RELEASE = "4baec2a"
FOLDERS = (".", "common", "frontend", "worker", "engine", "tests/fake_engine")


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """How to start a process of each."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        pytest.skip("the release's code comes from git")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", RELEASE], cwd=root))) as archive:
        archive.extractall(folder, filter="data")
    paths = os.pathsep.join(str(folder / name) for name in FOLDERS)
    return {"old": {"env": {"PYTHONPATH": paths}}, "new": {"fake": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return byte_model(tmp_path_factory.mktemp("model"))


def check_features(server):
    """All that crosses the link: several prompts, sampling, scores, logprobs, an abort and a refusal."""
    prompts = [f"batch {i}" for i in range(30)]
    batch = server.post("/v1/completions", prompt=prompts, max_tokens=5, seed=3, priority=1, logit_bias={"5": 1})
    assert [choice["text"] for choice in batch.json()["choices"]] == [expected_text(p, 5, seed=3) for p in prompts]
    scored = server.post("/v1/completions", prompt="x" * 40, max_tokens=2, echo=True, logprobs=1).json()
    assert scored["choices"][0]["logprobs"]["token_logprobs"] == [None, *range(-1, -42, -1)]
    text = expected_text("stop", 20)
    assert server.post("/generate", prompt="stop", temperature=0, stop=text[15:]).json()["text"] == text[:15]
    assert server.post("/generate", prompt="x", stream=True, structured_outputs={"regex": "(a"}).status_code == 400


@pytest.mark.parametrize("first", ["workers", "frontends"])
@pytest.mark.slow
def test_a_rolling_upgrade_fails_no_request(builds, model, first):
    endpoints = [free_endpoint(), free_endpoint()]
    with ExitStack() as stack, ThreadPoolExecutor() as threads:

        def worker(build, endpoint):
            flags = "--bind", endpoint, "--max-num-seqs", 4, "--link-secret", "both"
            return stack.enter_context(Paged("worker", model, *flags, **builds[build]))

        def frontend(build):
            flags = "--workers", ",".join(endpoints), "--link-secret", "both"
            server = stack.enter_context(Server("frontend", model, *flags, **builds[build])).wait_ready(2)
            assert bool(server.series("paged_yields_total")) == (build == "new")  # so it is the build that we think
            return server

        def upgrade_workers(server):
            for old, endpoint in zip(workers, endpoints, strict=True):
                streams = start_streams(server, 4, max_tokens=200)
                queued = threads.submit(check_features, server)
                old.process.terminate()
                assert old.wait() == 0
                new = worker("new", endpoint)
                server.wait_for(lambda pid=new.process.pid: pid in [each["pid"] for each in server.ready_workers()])
                check_all(streams)
                queued.result()
                check_features(server)
            assert server.metrics()["resumes"] >= 2

        def upgrade_frontend(old):
            new = frontend("new")
            streams = start_streams(old, 2) + start_streams(new, 2)
            old.process.terminate()
            check_features(new)
            check_all(streams)
            assert old.wait() == 0
            return new

        def fingerprint(server):
            return server.post("/v1/completions", prompt="who").json()["system_fingerprint"]

        workers = [worker("old", endpoint) for endpoint in endpoints]
        old = frontend("old")
        if first == "workers":
            upgrade_workers(old)
            new = upgrade_frontend(old)
        else:
            new = upgrade_frontend(old)
            assert fingerprint(new) is None  # a worker of the release cannot tell
            refused = new.post("/generate", prompt="x", bad_words=["y"])
            assert refused.status_code == 503 and "later release" in refused.text
            upgrade_workers(new)
        assert fingerprint(new)
        for server in old, new:
            assert "Traceback" not in server.log and "malformed" not in server.log


@pytest.mark.slow
def test_a_filtered_request_never_goes_to_a_worker_that_would_ignore_the_filter(builds, model):
    endpoints = {"old": free_endpoint(), "new": free_endpoint()}
    flags = "--workers", ",".join(endpoints.values()), "--resume-timeout", 1
    with (
        Paged("worker", model, "--bind", endpoints["old"], **builds["old"]),
        Paged("worker", model, "--bind", endpoints["new"], **builds["new"]) as new,
        Server("frontend", model, *flags, fake=True) as server,
    ):
        server.wait_ready(2)
        streams = [Stream(server, prompt=f"{i}", max_tokens=2000, bad_words=["?"]).started() for i in range(4)]
        server.wait_for(lambda: server.metrics()["running"] == 4)
        assert [worker["pid"] for worker in server.ready_workers() if worker["running"]] == [new.process.pid]
        new.process.terminate()
        assert all("no worker became ready" in stream.error for stream in streams)


@pytest.mark.slow
@pytest.mark.parametrize(("frontend", "worker"), [("old", "new"), ("new", "old")])
def test_a_request_that_crashes_workers_fails_alone_across_builds(builds, model, frontend, worker):
    endpoint = free_endpoint()
    with Server("frontend", model, "--workers", endpoint, **builds[frontend]) as server:
        for crash in range(5):
            with Paged("worker", model, "--bind", endpoint, **builds[worker]) as process:
                if not crash:
                    (mate,) = start_streams(server.wait_ready(), 1, max_tokens=400)
                    poison = Stream(server, prompt="crash now", max_tokens=5)
                process.wait()
        assert poison.error == "this request crashed 3 workers while running alone"
        with Paged("worker", model, "--bind", endpoint, **builds[worker]):
            mate.check()
            for build in builds.values():
                with Paged("probe", endpoint, **build) as probe:
                    assert probe.wait() == 0
