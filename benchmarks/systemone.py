"""Accuracy of a running server's /v1/systemone on easy, model-labelled cases.

Usage: python benchmarks/systemone.py [URL [tuning]]
"""

import json
import sys
from collections import Counter
from pathlib import Path

import httpx


def verdict(answer):
    if answer["type"] == "noul":
        return answer["noul"] > 0.5
    likeliest = max(answer["probabilities"], key=answer["probabilities"].get)
    return likeliest if answer["type"] == "choice" else int(likeliest)


def main(url="http://127.0.0.1:8000", half="held out"):
    right, asked = Counter(), Counter()
    for group in json.loads(Path(__file__).with_name("systemone_cases.json").read_bytes())[half]:
        for state, label in group["cases"]:
            body = {"model": "jev-latest", "state": state, "questions": {"q": group["question"]}}
            answer = httpx.post(f"{url}/v1/systemone", json=body, timeout=600).json()["answers"]["q"]
            asked[answer["type"]] += 1
            right[answer["type"]] += verdict(answer) == label
    print(f"{right.total()}/{asked.total()}:", ", ".join(f"{kind} {right[kind]}/{asked[kind]}" for kind in asked))


if __name__ == "__main__":
    main(*sys.argv[1:])
