"""This is the main program of each tensor-parallel rank other than the first."""

import os
import pickle
import shutil
import sys
import threading
import time
import traceback
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from ..api import SetupError
from .rank import Rank, Step
from .step_stream import read_steps


def _listen(messages: SimpleQueue[Any], meeting_file: str | None) -> None:
    """Reads the leader's messages on a thread of its own, so that its death is seen even inside a collective."""
    try:
        messages.put(pickle.load(sys.stdin.buffer))  # Our parent wrote this itself, before anything that it passes on.
        for step in read_steps(sys.stdin.buffer):
            messages.put(step)
    except EOFError:
        pass
    except Exception:
        traceback.print_exc()
    finally:
        if meeting_file:
            shutil.rmtree(Path(meeting_file).parent, ignore_errors=True)
        os._exit(1)


@torch.inference_mode()
def _follow(messages: SimpleQueue[Any]) -> None:
    group, setup, meeting = messages.get()
    group.join(meeting, setup.config.nnodes)
    rank = Rank(setup, group)
    while True:
        step: Step = messages.get()
        if step.chore:
            rank.chores.do(step.chore)
        else:
            rank.follow(step)


if __name__ == "__main__":
    inbox: SimpleQueue[Any] = SimpleQueue()
    meeting_file = sys.argv[1] if len(sys.argv) > 1 else None
    threading.Thread(target=_listen, args=(inbox, meeting_file), daemon=True).start()
    try:
        _follow(inbox)
    except SetupError as error:
        time.sleep(10)  # The leader probably meets the same error, raises it and ends this process.
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
