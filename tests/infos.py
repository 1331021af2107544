"""The `Info` of an engine that a test only pretends to have."""

from paged_inference_engine.api import Info, Limits


def pretended_info(*, context=100, pages=10, block_size=10, state_pages=0, slots=4):
    """The pool has `pages` in all, and each running sequence's recurrent state takes `state_pages` of them."""
    limits = Limits(300, context, block_size, (pages - state_pages) * block_size, state_pages * block_size)
    return Info("cpu", "float32", limits, slots, eos_token_ids=(2,), max_num_batched_tokens=256)
