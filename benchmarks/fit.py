"""Compares `paged fit` with the pool of a real start, for shapes with random weights. Their share must be free.

python -m benchmarks.fit H100 llama-3.1-8b qwen3.5-9b llama-3.2-1b [flags of paged serve]
"""

import json
import subprocess
import sys
from contextlib import contextmanager
from itertools import takewhile

import psutil

from paged.bench.shapes import SHAPES, write_shape, write_tokenizer
from tests.servers import Server


@contextmanager
def compared(gpu, shape, flags):
    """Prints both pools, and yields the server. No process of it is left on the card afterwards."""
    folder = write_shape(shape)
    write_tokenizer(folder, SHAPES[shape]["vocab_size"])
    command = [sys.executable, "-m", "paged", "fit", folder, "--gpu", gpu, "--tp", "1", "--json", *flags]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as fit,
        Server("serve", folder, "--load-format", "dummy", *flags) as server,
    ):
        (worker,) = server.wait_for(server.ready_workers, 600)
        (forecast,) = json.load(fit.stdout)["forecasts"]
        error = forecast["pages"] / worker["total_blocks"] - 1
        print(f"{shape}: forecast {forecast['pages']} pages, got {worker['total_blocks']} ({error:+.2%})", flush=True)
        yield server
        processes = server.process.children(recursive=True)
    psutil.wait_procs(processes, timeout=5)


def main(gpu, *arguments):
    shapes = list(takewhile(SHAPES.__contains__, arguments))
    for shape in shapes:
        with compared(gpu, shape, arguments[len(shapes) :]):
            pass


if __name__ == "__main__":
    main(*sys.argv[1:])
