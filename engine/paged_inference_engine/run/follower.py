"""This is the main program of each tensor-parallel rank other than the first."""

import os
import pickle
import shutil
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from ..api import SetupError
from .rank import Rank, Step


def _listen(messages: SimpleQueue[Any], meeting: Path) -> None:
    """Reads the leader's messages on a thread of its own, so that its death is seen even inside a collective."""
    try:
        while True:
            messages.put(pickle.load(sys.stdin.buffer))
    finally:
        shutil.rmtree(meeting.parent, ignore_errors=True)
        os._exit(1)


@torch.inference_mode()
def _follow(messages: SimpleQueue[Any], meeting: Path) -> None:
    group, setup = messages.get()
    group.join(meeting)
    rank = Rank(setup, group)
    while True:
        step: Step = messages.get()
        outputs = rank.begin(step)
        if outputs and len(outputs.sampling.slots):
            rank.finish(outputs, torch.empty_like(outputs.sampling.slots))


if __name__ == "__main__":
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(inbox, Path(sys.argv[1])), daemon=True).start()
    try:
        _follow(inbox, Path(sys.argv[1]))
    except SetupError as error:
        time.sleep(10)  # The leader probably meets the same error, raises it and ends this process.
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
