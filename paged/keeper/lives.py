"""Has what runs in the keeper's forks: the life of a first worker on a GPU, and that of a standby."""

import ctypes
import mmap

import zmq

from paged_common.link.endpoints import Endpoint
from paged_common.settings import WorkerSettings
from paged_worker.listener import listen
from paged_worker.main import WarmModel, load_model, prepare_host_memory, serve_model
from paged_worker.port import StandbyNews
from paged_worker.versions import Holding

from ..segments import paths_of
from .forks import Channel, Parent, Said, close_all
from .held import Held

PINNING_POLL_SECONDS = 0.05


class KeeperLink:
    """Lets a worker take its weights back from the keeper, and hand them over."""

    def __init__(self, channel: Channel, held: Held, model: WarmModel) -> None:
        self._channel = channel
        self._held = held
        self._model = model

    def let_go(self) -> None:
        self._channel.send(Said.LET_GO)
        self._channel.receive()

    def keep_again(self, holding: Holding) -> None:
        self._model = self._model._replace(holding=holding)
        self.hand_over()

    def hand_over(self) -> None:
        if offer := self._held.offer(self._model):
            self._channel.send(offer)
            close_all(offer.descriptors)


class Lives:
    def __init__(self, settings: WorkerSettings, parent: Parent, *, listener_fd: int, segments: list[int]) -> None:
        self._settings = settings
        self._parent = parent
        self._listener_fd = listener_fd
        self._segments = segments
        # The keeper writes these two for all its forks.
        self.standby_pid = ctypes.c_int.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))
        self.is_worker_dying = ctypes.c_bool.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))

    def show_loading(self, channel: Channel) -> None:
        """Shows frontends that a worker is loading. The keeper cannot, since ZeroMQ's threads do not survive a fork."""
        with self._listen():
            channel.receive()

    def load_and_serve(self, held: Held, channel: Channel) -> None:
        socket = self._listen()
        model = load_model(self._settings, standby=self._settings.standby)
        KeeperLink(channel, held, model).hand_over()
        self._serve(model, socket, held, channel, takeovers=0)

    def stand_by(self, held: Held, channel: Channel) -> None:
        """Writes neither to the port, nor to the pool, nor to host memory until the worker before it has stopped."""
        model = held.warm_up()
        prepare_host_memory(model, paths_of(self._segments))
        while model.engine.is_pinning and not channel.connection.poll(PINNING_POLL_SECONDS):
            pass  # It can take over meanwhile, but would restore the streams slowly.
        channel.send(Said.WARM)
        takeovers = channel.receive()
        assert isinstance(takeovers, int)
        held.take_over(model, lambda: not self.is_worker_dying.value)
        self._serve(model, self._listen(), held, channel, takeovers=takeovers)

    def _listen(self) -> zmq.Socket:
        return listen(Endpoint.parse(self._settings.bind), self._settings.link_secret, self._listener_fd)

    def _serve(self, model: WarmModel, socket: zmq.Socket, held: Held, channel: Channel, *, takeovers: int) -> None:
        def say_ready() -> None:
            channel.send(Said.READY)
            self._parent.say_ready()

        news = StandbyNews(pid=lambda: self.standby_pid.value, takeovers=takeovers)
        keeping = KeeperLink(channel, held, model)
        segments = paths_of(self._segments)
        serve_model(model, self._settings, socket, say_ready, segments=segments, standby=news, keeping=keeping)
