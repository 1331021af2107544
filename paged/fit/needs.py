"""Counts what a model needs of a GPU that it shares, with the engine's own budget.

That budget loads torch, so the supervisor runs this as `python -m paged.fit.needs`. It reads `Question`s as JSON on
stdin, and writes a `Need` or a refusal for each.
"""

import sys
from pathlib import Path

import msgspec

from paged_inference_engine import EngineConfig, SetupError
from paged_inference_engine.families import read_spec
from paged_inference_engine.run import budget
from paged_inference_engine.start import choose

from ..gpu_sharing import Need, Question
from .forecast import BOUNDLESS


def answer(question: Question) -> Need | str:
    """Returns the model's need, or the reason for which its worker would refuse to start."""
    try:
        return _need_of(question)
    except SetupError as error:
        return str(error)


def _need_of(question: Question) -> Need:
    card = BOUNDLESS._replace(memory=question.card_memory)
    draft = Path(question.draft) if question.draft else None
    asked = EngineConfig(**question.config)
    spec, config, _ = choose(read_spec(Path(question.folder)), asked, draft, card, standby=question.standby)
    geometry = budget.paging_of(spec, config).geometry
    weights = budget.most_weight_bytes(spec, config)
    before_pool = -budget.room_for_pool(spec, config, geometry, memory=0, weights=weights)
    asked_pool = config.kv_cache_memory_bytes
    if config.num_blocks:
        asked_pool = budget.pages_of_blocks(config.num_blocks, geometry) * geometry.page_bytes
    return Need(weights=weights, before_pool=before_pool, asked_pool=asked_pool)


if __name__ == "__main__":
    questions = msgspec.json.decode(sys.stdin.buffer.read(), type=list[Question])
    sys.stdout.buffer.write(msgspec.json.encode([answer(question) for question in questions]))
