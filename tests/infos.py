"""The `Info` and `Limits` of an engine that a test only pretends to have."""

from paged_inference_engine.api import Geometry, Info, Limits, StoreShape


def pretended_limits(*, context, pages, block_size, vocab_size=300, state_pages=0, keeps_all=True, window=None):
    """The pool has `pages` in all. A state takes `state_pages` of them, and `window` is (positions, pages a block)."""
    stores = []
    if keeps_all:
        stores.append(StoreShape(keeps="all", pages_per_block=1))
    if window:
        stores.append(StoreShape(keeps="window", window=window[0], pages_per_block=window[1]))
    if state_pages:
        stores.append(StoreShape(keeps="state", fixed_pages=state_pages))
    geometry = Geometry(block_size=block_size, page_bytes=1024, stores=tuple(stores))
    return Limits.of_pool(vocab_size=vocab_size, max_model_len=context, geometry=geometry, pages=pages)


def pretended_info(*, context=100, pages=10, block_size=10, state_pages=0, slots=4):
    limits = pretended_limits(context=context, pages=pages, block_size=block_size, state_pages=state_pages)
    return Info("cpu", "float32", limits, slots, eos_token_ids=(2,), max_num_batched_tokens=256)
