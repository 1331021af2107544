"""Times requests that each bring a new image, on the Qwen3.5-9B shape with its tower and random weights.

python -m benchmarks.images paged
/path/to/vllm-venv/bin/python -m benchmarks.images vllm

An image has 1,024 pixels a side, which is 1,024 tokens. 64 tokens of text follow it, and one comes out. The time
includes resizing the image, but not decoding a file.
"""

import argparse
import gc
import json
import os
import random
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from paged.bench.shapes import SHAPES, write_tokenizer

SIDE = 1024
TEXT_TOKENS = 64
AT_ONCE = 64
CONTEXT = 4096
MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
WORDS = 248000  # The markers' ids follow those of so many words.
START, END, IMAGE, VIDEO = range(WORDS, WORDS + len(MARKERS))
TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 4096}
PATCHES = {"patch_size": 16, "temporal_patch_size": 2}

Answer = Callable[[list[Image.Image], list[list[int]]], None]


def write_model() -> Path:
    """The folder never changes, because vLLM keys its compile cache by the path."""
    folder = Path(tempfile.gettempdir(), "paged-shapes", "qwen3.5-9b-with-tower")
    folder.mkdir(parents=True, exist_ok=True)
    text = {key: value for key, value in SHAPES["qwen3.5-9b"].items() if key != "architectures"}
    processor = PATCHES | {"merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor |= {"size": {"shortest_edge": 256**2, "longest_edge": 4096**2}, "processor_class": "Qwen3VLProcessor"}
    files = {
        "config.json": {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "model_type": "qwen3_5",
            "text_config": text,
            "vision_config": TOWER | PATCHES | {"spatial_merge_size": 2, "deepstack_visual_indexes": []},
            "vision_start_token_id": START,
            "vision_end_token_id": END,
            "image_token_id": IMAGE,
            "video_token_id": VIDEO,
            "tie_word_embeddings": False,
        },
        "preprocessor_config.json": processor | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config.json": processor | {"video_processor_type": "Qwen3VLVideoProcessor"},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    write_tokenizer(folder, WORDS)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def paged(folder: Path) -> Answer:
    """Images are prepared as a worker prepares them: on its number of other threads, while the engine steps."""
    import paged_inference_engine as ours
    from paged_inference_engine.families import read_vision
    from paged_inference_engine.spec.images import Size
    from paged_worker.images import DECODING_THREADS, resized_pixels

    engine = ours.Engine.load(folder, ours.EngineConfig(load_format="dummy", max_model_len=CONTEXT))
    rules = read_vision(folder).rules
    threads = ThreadPoolExecutor(DECODING_THREADS)
    gc.freeze()

    def request(number: int, image: Image.Image, text: list[int]) -> ours.Request:
        layout = rules.layout(Size(*image.size))
        placed = ours.Image(resized_pixels(image, layout.tiling), start=1, end=1 + layout.image_tokens)
        tokens = [START, *[IMAGE] * layout.image_tokens, END, *text]
        return ours.Request(str(number), tokens, ours.Sampling(max_tokens=1, temperature=0), images=(placed,))

    def answer(images: list[Image.Image], texts: list[list[int]]) -> None:
        pairs = enumerate(zip(images, texts, strict=True))
        preparing = deque(threads.submit(request, number, *pair) for number, pair in pairs)
        tokens = 0
        while preparing or engine.busy:
            while preparing and (preparing[0].done() or not engine.busy):
                engine.add(preparing.popleft().result())
            tokens += sum(len(update.tokens) for update in engine.step())
        assert tokens == len(images)

    return answer


def vllm(folder: Path) -> Answer:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    from vllm import LLM, SamplingParams

    llm = LLM(
        str(folder),
        load_format="dummy",
        max_model_len=CONTEXT,
        worker_extension_cls="paged.bench.contender.LikeOurWeights",
    )
    llm.collective_rpc("redraw_weights")

    def answer(images: list[Image.Image], texts: list[list[int]]) -> None:
        prompts = [
            {"prompt_token_ids": [START, IMAGE, END, *text], "multi_modal_data": {"image": image}}
            for image, text in zip(images, texts, strict=True)
        ]
        done = llm.generate(prompts, SamplingParams(max_tokens=1, temperature=0, detokenize=False), use_tqdm=False)
        assert all(len(result.prompt_token_ids) > 1024 for result in done)

    return answer


def seconds_for(answer: Answer, count: int) -> float:
    """Each call has new images and texts, so no cache can answer."""
    pixels = np.random.default_rng().integers(256, size=(count, SIDE, SIDE, 3), dtype=np.uint8)
    images = [Image.fromarray(each) for each in pixels]
    texts = [random.choices(range(1000, 30000), k=TEXT_TOKENS) for _ in images]
    start = time.perf_counter()
    answer(images, texts)
    return time.perf_counter() - start


def measure(answer: Answer, runs: int) -> None:
    seconds_for(answer, 16)  # An engine may compile for each size of batch.
    alone = statistics.median(seconds_for(answer, 1) for _ in range(9))
    rates = [AT_ONCE / seconds_for(answer, AT_ONCE) for _ in range(runs)]
    print(f"one image: {1000 * alone:.1f} ms to its token")
    print(f"{AT_ONCE} at once: {statistics.median(rates):.1f} images/s, from {min(rates):.1f} to {max(rates):.1f}")


def main() -> None:
    engines = {"paged": paged, "vllm": vllm}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=engines)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    measure(engines[options.engine](write_model()), options.runs)


if __name__ == "__main__":
    main()
