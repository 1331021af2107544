"""Forks the keeper's children, and carries what each of them says to it."""

import multiprocessing
import os
import signal
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from typing import Protocol

from paged_worker.signals import DRAIN_SIGNAL

from .. import process

MESSAGE_SECONDS = 5  # A fork that is frozen in the middle of a message holds up the keeper for no longer.


class Parent(Protocol):
    """Stands for the supervisor, which every process here answers to."""

    def follow(self) -> None:
        """Starts the threads that a process needs, and that a fork leaves behind."""

    def say_ready(self) -> None: ...

    def complain(self, reason: str) -> None: ...


class Said(Enum):
    WARM = auto()  # The standby could take over at once.
    READY = auto()  # The worker serves.
    LET_GO = auto()  # The worker needs the weights to itself, and waits for an answer.


@dataclass(frozen=True, slots=True, kw_only=True)
class Offer:
    """Gives the keeper what it needs to make standbys that equal the worker."""

    description: object
    descriptors: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Complaint:
    reason: str  # This says why the fork could not start.


Message = Said | Offer | Complaint


class Channel:
    """This is one end of the socket between the keeper and a fork."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def send(self, message: object) -> None:
        self.connection.send(message)
        for descriptor in message.descriptors if isinstance(message, Offer) else ():
            send_handle(self.connection, descriptor, destination_pid=0)  # Only Windows needs the pid.

    def receive(self) -> object:
        """Raises `EOFError` or `OSError` if the other end is gone. An offer's descriptors are the caller's to close."""
        message = self.connection.recv()
        if not isinstance(message, Offer):
            return message
        received: list[int] = []
        try:
            for _ in message.descriptors:
                received.append(recv_handle(self.connection))
        except BaseException:
            close_all(received)
            raise
        return replace(message, descriptors=tuple(received))


class Fork:
    """Runs a function in a forked process, and notes how far that has said it has come."""

    def __init__(self, run: Callable[[Channel], None], parent: Parent) -> None:
        ours, theirs = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", MESSAGE_SECONDS, 0))
        self.channel = Channel(Connection(ours.detach()))
        self.is_warm = False
        self.is_ready = False
        self.complaint = ""

        def main() -> None:
            process.prepare()
            signal.signal(DRAIN_SIGNAL, signal.SIG_DFL)
            parent.follow()
            channel = Channel(Connection(theirs.detach()))
            process.run_and_exit(lambda: run(channel), lambda reason: channel.send(Complaint(reason)))

        self.process = multiprocessing.get_context("fork").Process(target=main)
        with theirs:
            self.process.start()
        assert self.process.pid
        self.pid = self.process.pid

    def requests(self) -> list[Message]:
        """Reads all that it has said, and returns the messages that the keeper must act on."""
        requests: list[Message] = []
        try:
            while self.channel.connection.poll():
                match self.channel.receive():
                    case Said.WARM:
                        self.is_warm = True
                    case Said.READY:
                        self.is_ready = True
                    case Complaint(reason):
                        self.complaint = reason
                    case Said.LET_GO | Offer() as request:
                        requests.append(request)
        except (EOFError, ConnectionError):  # It is on its way out.
            pass
        except OSError:
            self.process.kill()
        return requests

    @property
    def has_stopped(self) -> bool:
        """Tells whether its last thread has ended. The system may take a while longer to free what it had."""
        return bool(wait([self.process.sentinel], 0))

    def stop(self) -> None:
        """Kills the process if it still runs, and waits only until its last thread has ended."""
        self.process.kill()
        wait([self.process.sentinel])

    def end(self) -> int:
        """Kills the process if it still runs, waits until it is gone, and returns its exit status."""
        self.process.kill()
        self.process.join()
        status = self.process.exitcode
        assert status is not None
        self.process.close()
        self.channel.connection.close()
        return status


def close_all(descriptors: list[int] | tuple[int, ...]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
