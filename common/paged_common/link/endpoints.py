"""Where a worker listens: `tcp://HOST:PORT` or `ipc://PATH`."""

import os
import socket
from ipaddress import ip_address
from typing import NamedTuple, Self
from urllib.parse import urlsplit

MAX_PATH_BYTES = 103  # This is macOS's limit. Linux allows 107.


class Endpoint(NamedTuple):
    host: str  # For ipc, this is the path.
    port: int | None = None  # For ipc, this is None.

    @classmethod
    def parse(cls, text: str) -> Self:
        if text.startswith("ipc://") and (path := text.removeprefix("ipc://")):
            if len(os.fsencode(path)) > MAX_PATH_BYTES:
                raise ValueError(f"a socket's path can be at most {MAX_PATH_BYTES} bytes long")
            return cls(path)
        url = urlsplit(text if "://" in text else f"tcp://{text}")
        if url.scheme != "tcp" or not url.hostname or not url.port or url.path:
            raise ValueError("write an endpoint as tcp://HOST:PORT or ipc://PATH")
        return cls("0.0.0.0" if url.hostname == "*" else url.hostname, url.port)

    def __str__(self) -> str:
        return f"ipc://{self.host}" if self.port is None else f"tcp://{host_and_port(self.host, self.port)}"

    @property
    def is_local(self) -> bool:
        """Says whether only this machine can reach the endpoint."""
        try:
            return self.port is None or ip_address(self.host).is_loopback
        except ValueError:
            return self.host.rpartition(".")[2] == "localhost"

    def resolve(self) -> list[str]:
        """Returns an endpoint for each address. ZeroMQ would take only one, and stall every socket for the lookup.

        A host with addresses of both families is the same worker twice, so IPv6 counts only where there is no IPv4.
        """
        if self.port is None:
            return [str(self)]
        answers = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        hosts = {str(address[0]) for *_, address in answers}
        ipv4_hosts = {host for host in hosts if ":" not in host}
        return [str(Endpoint(host, self.port)) for host in sorted(ipv4_hosts or hosts)]


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
