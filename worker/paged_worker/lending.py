"""Lends a warm model to a keeper, and makes a standby's model from what was lent."""

import gc
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import paged_inference_engine
from paged_common.link.messages import Welcome
from paged_inference_engine.api import Loan, SetupError

from .main import WarmModel
from .versions import Holding

RUNNING_RELEASE = version("paged-serving")  # A fork has this from its keeper.


class LentModel(NamedTuple):
    """Holds all of a `WarmModel` but the memory of its engine. Reading it needs no torch."""

    manifest: bytes
    folder: Path
    welcome: Welcome
    holding: Holding


def describe_loan(model: WarmModel, loan: Loan) -> LentModel:
    return LentModel(manifest=loan.manifest, folder=model.folder, welcome=model.welcome, holding=model.holding)


def borrow_model(lent: LentModel, descriptors: Sequence[int]) -> WarmModel:
    """Raises `SetupError` if another release has been installed meanwhile, whose kernels it would import."""
    if version("paged-serving") != RUNNING_RELEASE:
        raise SetupError("another release has been installed: restart the server")
    engine = paged_inference_engine.Engine.borrow(Loan(manifest=lent.manifest, descriptors=tuple(descriptors)))
    gc.freeze()  # A full collection over the model's objects would stall a step.
    return WarmModel(engine, lent.folder, lent.welcome, lent.holding)
