"""The helpers that start servers. A fault in them fails some other test once in a long while, and says little."""

import socket

import pytest

from tests.servers import Server, free_port


def test_no_port_is_given_twice():
    assert len({free_port() for _ in range(1000)}) == 1000


def test_the_system_gives_nobody_a_port_that_waits_for_its_server():
    waiting = {free_port() for _ in range(500)}
    for _ in range(500):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in waiting


def test_a_port_in_use_is_passed_over(monkeypatch):
    taken, spare = free_port(), free_port()
    monkeypatch.setattr("tests.servers.UNUSED_PORTS", iter([taken, spare]))
    with socket.create_server(("127.0.0.1", taken)):
        assert free_port() == spare


def test_a_server_that_never_gets_ready_fails_with_its_own_complaint(tmp_path):
    with pytest.raises(AssertionError, match="no-such-flag"), Server("serve", tmp_path, "--no-such-flag") as server:
        server.wait_ready()
