"""The examples that cannot run in a test, and why. Every other example is run."""

import re

# An example is excused if one of these patterns is found in its text. A pattern that matches nothing fails a test.
EXCUSES = {
    r"^make ": "sets up a virtual environment, as the run of these very tests did",
    r"^\. \.venv/": "needs that virtual environment",
    r"^pip install ": "would change the environment that the tests run in",
    r"^docker ": "needs a Docker engine",
    r"^kubectl ": "needs a Kubernetes cluster",
    r"^aws |s3://my-bucket/smollm2": "needs an AWS account",
    r"^claude$": "is interactive. tests/frontend/test_agents.py runs it",
    r"^paged bench |^python (-m )?(benchmarks|tests)[./]": "measures for minutes, and most of them need a GPU",
    r"--ssl-certfile cert\.pem": "needs the reader's own certificate",
    r"\./clef-flash": "needs Clef's weights, and two GPUs",
    r"--nnodes": "needs two machines. tests/system/test_nodes.py runs such lines",
    r"Qwen/Qwen3-Reranker": "downloads over a gigabyte",
    r"^plan = scheduler\.plan\(\)|^\"\"\"Describes Mixtral": "is an excerpt of the source, not a program",
}


def is_excused(example):
    return any(re.search(pattern, example.text) for pattern in EXCUSES)
