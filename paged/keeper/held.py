"""Has the two ways in which a keeper holds a model. Either way, a worker cannot damage its successor's weights."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol, TypeVar

from paged_common.settings import WorkerSettings
from paged_inference_engine.api import SetupError
from paged_worker.lending import LentModel, borrow_model, describe_loan
from paged_worker.main import WarmModel, load_model
from paged_worker.versions import Holding, Versions

from .forks import Offer, close_all

log = logging.getLogger("paged.supervisor")

T = TypeVar("T")


class Held(Protocol):
    @property
    def can_make_standby(self) -> bool: ...

    def keep(self, offer: Offer) -> None: ...

    def let_go(self) -> None: ...

    def warm_up(self) -> WarmModel:
        """Runs in a new standby."""

    def take_over(self, model: WarmModel, is_gone: Callable[[], bool]) -> None:
        """Runs in a standby, once the worker before it has stopped. `is_gone` tells whether its process is gone too."""

    def offer(self, model: WarmModel) -> Offer | None:
        """Runs in a worker. The caller closes the offer's descriptors."""


class HeldModel:
    """On a CPU, the keeper loads the model and warms it up. Its forks share that memory until they write to it."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._model = _on_a_thread(partial(load_model, settings))
        self._versions = Versions(self._model.engine, self._model.holding, settings.variant)
        self.can_make_standby = True

    def keep(self, offer: Offer) -> None:
        """Loads the weights that the worker now has. If their files are gone, a standby gets the earlier ones."""
        theirs = offer.description
        assert isinstance(theirs, Holding)
        if theirs.present.digest != self._model.holding.present.digest and not theirs.present.files.have_changed:
            try:
                _on_a_thread(partial(self._versions.load, theirs.present, theirs.order))
            except SetupError as error:
                log.warning("Serving without a standby, since the keeper cannot load the new weights: %s", error)
            self._model = self._model._replace(holding=self._versions.holding)
        self.can_make_standby = bool(self._model.holding.present.digest)

    def let_go(self) -> None:
        self.can_make_standby = False

    def warm_up(self) -> WarmModel:
        return self._model

    def take_over(self, model: WarmModel, is_gone: Callable[[], bool]) -> None:
        pass

    def offer(self, model: WarmModel) -> Offer:
        return Offer(description=model.holding)


def _on_a_thread(work: Callable[[], T]) -> T:
    """The thread ends, and so do its OpenMP threads, for which a forked process would wait in vain."""
    with ThreadPoolExecutor(1, "loading") as thread:
        return thread.submit(work).result()


class HeldLoan:
    """On a GPU, the first worker loads the model, and lends the keeper its memory as descriptors.

    CUDA does not survive a fork, so the keeper never touches the card, and takes none of its memory.
    """

    def __init__(self) -> None:
        self._offer: Offer | None = None

    @property
    def can_make_standby(self) -> bool:
        return self._offer is not None

    def keep(self, offer: Offer) -> None:
        self.let_go()
        self._offer = offer

    def let_go(self) -> None:
        if self._offer:
            close_all(self._offer.descriptors)
            self._offer = None

    def warm_up(self) -> WarmModel:
        assert self._offer and isinstance(self._offer.description, LentModel)
        model = borrow_model(self._offer.description, self._offer.descriptors)
        self.let_go()  # These are the fork's own copies, which would keep the memory from being freed by a sleep.
        return model

    def take_over(self, model: WarmModel, is_gone: Callable[[], bool]) -> None:
        model.engine.take_over(is_gone)

    def offer(self, model: WarmModel) -> Offer | None:
        try:
            loan = model.engine.lend()
        except (OSError, RuntimeError) as error:
            log.warning("Serving without a standby, since the weights cannot be shared: %s", error)
            return None
        return Offer(description=describe_loan(model, loan), descriptors=loan.descriptors) if loan else None
