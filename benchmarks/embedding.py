"""Texts per second on a CPU, beside sentence-transformers. Both start from text, with their defaults, and take turns.

python benchmarks/embedding.py sentence-transformers/all-MiniLM-L6-v2
"""

import random
import statistics
import sys
import time
from pydoc_data.topics import topics

from sentence_transformers import SentenceTransformer

from paged import LLM

WORDS = " ".join(topics.values()).split()  # Python's language reference
TEXTS = {"queries": (512, range(4, 16)), "passages": (128, range(20, 120))}  # how many, and their words
RUNS = 7


def main(model: str) -> None:
    ours, theirs = LLM(model, device="cpu"), SentenceTransformer(model, device="cpu")
    engines = {
        "paged": lambda texts: ours.embed(texts, truncate_prompt_tokens=-1),
        "sentence-transformers": theirs.encode,
    }
    rng = random.Random(0)
    for label, (count, lengths) in TEXTS.items():
        rates: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(RUNS):
            starts = rng.sample(range(len(WORDS) - lengths.stop), count)
            texts = [" ".join(WORDS[start : start + rng.choice(lengths)]) for start in starts]
            for name, embed in engines.items():
                start = time.perf_counter()
                embed(texts)
                rates[name].append(count / (time.perf_counter() - start))
        print(f"{label}:", ", ".join(f"{name} {statistics.median(each):.0f}" for name, each in rates.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
