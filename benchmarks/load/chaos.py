"""Runs the chaos test at length, and prints what it counted.

python -m benchmarks.load.chaos [--requests 10000] [--faults 120] [--clients 1200] [--largest-batch 1024] [--seed 0]
"""

import argparse
import sys

from tests.load import chaos


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10000, help="at least this many are checked")
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument("--clients", type=int, default=1200, help="the workers have 160 slots, so the rest wait")
    parser.add_argument("--largest-batch", type=int, default=1024, help="prompts in one request")
    parser.add_argument("--seed", type=int, default=0)
    report = chaos.run(**vars(parser.parse_args()))
    for name, value in report.items():
        print(f"{name}: {value}")
    if problems := chaos.problems(report):
        sys.exit(f"FAILED: {', '.join(problems)}")


if __name__ == "__main__":
    main()
