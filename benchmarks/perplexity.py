"""What the 8-bit modes cost in accuracy, on the language reference that ships with Python.

python benchmarks/perplexity.py MODEL [WINDOWS of 2,048 tokens]
"""

import gc
import math
import statistics
import sys
from pydoc_data.topics import topics

from paged_common.sources.model_files import fetch_model
from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine import Engine, EngineConfig, Request, Sampling

WINDOW = 2048


def main(model: str, windows: str = "16") -> None:
    folder = fetch_model(model, weights=True)
    tokens = Tokenizer(folder).encode(" ".join("".join(topics.values()).split()))

    def perplexity(config: EngineConfig) -> tuple[float, str]:
        gc.collect()
        engine = Engine.load(folder, config.model_copy(update={"warmup": False, "num_blocks": 256}))
        for index in range(int(windows)):
            window = tokens[index * WINDOW : (index + 1) * WINDOW]
            engine.add(Request(str(index), window, Sampling(max_tokens=0), score_from=1))
        scores = [logprob.value for update in engine.run_until_done().values() for logprob in update.logprobs or ()]
        return math.exp(-statistics.fmean(scores)), engine.info.device

    plain, device = perplexity(EngineConfig())
    print(f"plain: {plain:.3f}")
    for label, config in {
        "int8 KV": EngineConfig(kv_cache_dtype="int8"),
        "8-bit weights": EngineConfig(quantization="fp8" if device == "cuda" else "int8"),
    }.items():
        value, _ = perplexity(config)
        print(f"{label}: {value:.3f} ({value / plain - 1:+.2%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
