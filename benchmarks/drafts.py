"""One greedy stream with and without n-gram drafts, on real weights: random ones loop, which flatters drafting.

python benchmarks/drafts.py MODEL [DRAFTS]
"""

import inspect
import json.decoder
import sys
import time

from paged_common.sources.model_files import fetch_model
from paged_common.text.tokenizer import Tokenizer
from paged_frontend.chat.template import ChatTemplate
from paged_inference_engine import Engine, EngineConfig, Request, Sampling

QUESTIONS = [
    "Why is the sky blue?",
    "Give me some advice for my first week at a new job.",
    "Write a short story about a lighthouse keeper.",
    "What caused the fall of the Roman Empire?",
    "How do I make a good tomato soup?",
    "Explain what a hash table is to a beginner.",
]
EDITS = [
    (json.decoder.JSONArray, "values", "items"),
    (json.decoder.py_scanstring, "chunks", "parts"),
    (inspect.getattr_static, "klass", "owner"),
]


def main(model: str, drafts: str = "7") -> None:
    folder = fetch_model(model, weights=True)
    tokenizer = Tokenizer(folder)
    template = ChatTemplate.load(folder, tokenizer, None)
    assert template, "this needs a chat model"

    def ask(question: str, opening: str = "") -> list[int]:
        return tokenizer.encode(template.render([{"role": "user", "content": question}]) + opening, False)

    tasks = {"chat": [ask(question) for question in QUESTIONS], "edit": []}
    for function, old, new in EDITS:
        code = inspect.getsource(function)
        question = f"```python\n{code}```\nRename `{old}` to `{new}`, and print the whole function."
        tasks["edit"].append(ask(question, "```python\n" + code.partition("\n")[0]))
    engines = {n: Engine.load(folder, EngineConfig(speculative_tokens=n, num_blocks=256)) for n in (0, int(drafts))}
    for task, prompts in tasks.items():
        for count, engine in engines.items():
            before, tokens, start = engine.stats(), 0, time.perf_counter()
            for prompt in prompts * 3:
                engine.add(Request("one", prompt, Sampling(temperature=0, max_tokens=400, use_prefix_cache=False)))
                tokens += len(engine.run_until_done()["one"].tokens)
            rate, after = tokens / (time.perf_counter() - start), engine.stats()
            accepted, drafted = (
                after.accepted_tokens - before.accepted_tokens,
                after.drafted_tokens - before.drafted_tokens,
            )
            print(
                f"{task}, {count} drafts: {rate:.0f} tokens/s; {tokens} tokens, {accepted} of {drafted} drafts accepted"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
