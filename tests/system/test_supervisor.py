"""What a restart needs from the machine."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.servers import Server, free_endpoint, serve, wait_until
from tests.system.streams import Stream, start_streams


def frontends(server):
    return [child for child in server.process.children() if "frontend" in child.cmdline()]


@pytest.mark.slow
def test_children_are_replaced_although_the_temp_folder_is_of_no_use(model, tmp_path_factory):
    """A file takes the folder's place, so all that was in it is gone, and nothing can be written there."""
    temp = tmp_path_factory.mktemp("t")
    with serve(model, fake=True, env={"TMPDIR": str(temp)}) as server:
        shutil.rmtree(temp)
        temp.touch()
        (stream,) = start_streams(server, 1, max_tokens=100)
        os.kill(server.ready_workers()[0]["pid"], signal.SIGKILL)
        stream.check()
        (frontend,) = frontends(server)
        frontend.kill()
        server.wait_for(lambda: server.log.count("Ready at") == 2)
        Stream(server, prompt="again", max_tokens=5).check()


@pytest.mark.slow
def test_the_counters_folder_is_made_again_and_does_not_outlive_the_server(model):
    with Server("frontend", model, "--api-server-count", 2, "--workers", free_endpoint()) as server:
        server.wait_for(lambda: server.log.count("Listening") == 1)
        (first,) = [child for child in frontends(server) if child.cmdline()[-1] == "0"]
        folder = Path(first.environ()["PROMETHEUS_MULTIPROC_DIR"])
        server.wait_for(lambda: all(list(folder.glob(f"counter_{each.pid}.db")) for each in frontends(server)))
        shutil.rmtree(folder)
        first.kill()
        server.wait_for(lambda: server.log.count("Listening") == 2)
        assert list(folder.iterdir())
        server.kill()
        wait_until(lambda: not folder.exists())


@pytest.mark.slow
def test_streams_finish_when_a_service_manager_signals_every_process(model):
    with serve(model, fake=True) as server:
        (stream,) = start_streams(server, 1, max_tokens=150)
        for process in *server.process.children(), server.process:
            process.terminate()
        stream.check()
        assert server.wait() == 0
        assert "requests to resume: 1" not in server.log
