"""A frontend with two endpoints, at which a test starts the workers that it needs."""

from tests.servers import Paged, Server, free_endpoint


class Cluster:
    def __init__(self, stack, model, *flags):
        self._stack = stack
        self._model = model
        self._endpoints = [free_endpoint(), free_endpoint()]
        self.server = stack.enter_context(Server("frontend", model, "--workers", ",".join(self._endpoints), *flags))

    def by_worker(self, name):
        return [sum(self.server.series(name, worker=endpoint)) for endpoint in self._endpoints]

    def start_worker(self, place, *flags, model=None, env=None):
        command = "worker", model or self._model, "--bind", self._endpoints[place], *flags
        return self._stack.enter_context(Paged(*command, fake=True, env=env))

    def worker(self, place, *flags, **options):
        """Starts a worker, and waits until the frontend uses it."""
        worker = self.start_worker(place, *flags, **options)
        self.server.wait_for(lambda: worker.process.pid in [each["pid"] for each in self.server.ready_workers()])
        return worker
