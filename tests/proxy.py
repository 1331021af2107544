"""A TCP relay on loopback that can reset its connections or silently stop passing data, as a network can."""

import socket
import struct
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, endpoint):
        self._target = ("127.0.0.1", int(endpoint.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = set()
        self.endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.blocked = False  # drop all data, with no word to either side
        self.seen = None  # set it to a bytearray, to record the traffic
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _cut(self._listener)
        self._listener.close()
        self.reset()

    def reset(self):
        for end in list(self._sockets):
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # close with RST
            _cut(end)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()

    def _relay(self, near):
        with near, suppress(OSError), socket.create_connection(self._target) as far:
            self._sockets |= {near, far}
            back = threading.Thread(target=self._copy, args=(far, near), daemon=True)
            back.start()
            self._copy(near, far)
            back.join()
            self._sockets -= {near, far}

    def _copy(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                if self.seen is not None:
                    self.seen += data
                if not self.blocked:
                    sink.sendall(data)
        if not self.blocked:
            _cut(sink)


def _cut(end):
    """Wakes the thread that is reading from it."""
    with suppress(OSError):
        end.shutdown(socket.SHUT_RD)
