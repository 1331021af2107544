"""Latency under load: chats that arrive at random, at four rates, on the 8B shape with random weights.

python benchmarks/latency.py paged [flags of paged serve]
python benchmarks/latency.py /path/to/vllm [the same]
"""

import json
import subprocess
import sys

from serving import PAGED, served

RATES = 5, 10, 15, 20  # requests a second. The last is more than an H100 or H200 can serve
SECONDS = 24  # of arrivals at each


def time_chats(url: str, rate: int) -> dict[str, object]:
    load = ["--workload", "chats", "--requests", str(rate * SECONDS), "--rate", str(rate)]
    return json.loads(subprocess.check_output([*PAGED, "bench", "http", url, *load, "--json"]))


def main(program: str, *flags: str) -> None:
    with served([program], "llama-3.1-8b", "--max-model-len", "16384", *flags) as url:
        warm_up = ["--workload", "long", "--requests", "2"]
        subprocess.run([*PAGED, "bench", "http", url, *warm_up], check=True, stdout=subprocess.DEVNULL)
        for rate in RATES:
            print(json.dumps({"rate": rate} | time_chats(url, rate)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
