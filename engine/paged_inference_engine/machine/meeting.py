"""Says where the ranks of one model find each other, and on which network their collectives then run."""

import os
import socket
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from ..api import SetupError

# One rank may read its weights long after another has. None waits for a dead one, since any rank's death ends them all.
PATIENCE = timedelta(hours=24)
INTERFACE_VARIABLES = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


@dataclass(frozen=True, slots=True)
class FileMeeting:
    """The ranks of one machine meet in a file in a private folder, and listen only on loopback."""

    path: Path

    def enter(self) -> dist.Store:
        for name in INTERFACE_VARIABLES:
            os.environ[name] = "lo" if sys.platform == "linux" else "lo0"
        store = dist.FileStore(str(self.path))
        store.set_timeout(PATIENCE)
        return store


@dataclass(frozen=True, slots=True)
class NetworkMeeting:
    """The ranks of several machines meet at a store on node 0. Neither it nor the collectives check who calls."""

    address: str
    port: int

    def enter(self) -> dist.Store:
        if not os.environ.get("GLOO_SOCKET_IFNAME"):  # Gloo would go by the host's name, which often means loopback.
            os.environ["GLOO_SOCKET_IFNAME"] = _interface_towards(self.address)
        if not os.environ.get("NCCL_SOCKET_IFNAME"):  # Without the "=", NCCL takes a name as a prefix.
            os.environ["NCCL_SOCKET_IFNAME"] = f"={_interface_towards(self.address)}"
        return dist.TCPStore(self.address, self.port, timeout=PATIENCE)


Meeting = FileMeeting | NetworkMeeting


def host_store(address: str) -> dist.TCPStore:
    """Starts the store of a `NetworkMeeting` on a free port. Without our socket, it would listen on every address."""
    listener = socket.create_server((address, 0), family=_family_of(address))
    port = listener.getsockname()[1]
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _interface_towards(address: str) -> str:
    with socket.socket(_family_of(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # This only chooses a route, and sends nothing.
        own_address = probe.getsockname()[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own_address for entry in entries):
            return name
    remedy = f"name it in {' and '.join(INTERFACE_VARIABLES)}"
    raise SetupError(f"cannot tell which network interface leads to {address}: {remedy}")


def _family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
