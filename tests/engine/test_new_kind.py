"""A kind of memory that the engine does not know is defined here, listed, and run, with nothing else changed."""

from dataclasses import dataclass, fields, replace

from paged_inference_engine.api import StoreShape
from paged_inference_engine.families import read_spec
from paged_inference_engine.model.attention import AttentionPart
from paged_inference_engine.schedule import kinds
from paged_inference_engine.schedule.store import Store, Wanted
from paged_inference_engine.spec.model import AttentionSpec
from paged_inference_engine.spec.paging import MAIN, Place
from tests.engine.driving import assert_update_matches, oracle, prompt, run


class PrivateStore(Store):
    """Keeps one layer's KV at every position, in pages that overlay the main array and are never shared."""

    KEEPS = "private"

    @classmethod
    def main_array(cls, needs, block_size):
        return needs[0].arrays[0]

    @classmethod
    def place(cls, needs, planner):
        (need,) = needs
        slabs, heads, dim = need.arrays[0].shape
        shape = heads, planner.block_size, dim
        planner.places[need] = (Place(array=MAIN, slabs=range(slabs), shape=shape, dtype=planner.main.dtype),)
        return StoreShape(keeps=cls.KEEPS, pages_per_block=1)

    def usable(self, admission):
        return 0

    def wants(self, admission):
        return Wanted(fresh=admission.blocks)

    def start(self, seq, admission, wanted, fresh, plan):
        self._append_kv(seq, fresh, plan)

    def reach(self, seq, end, plan):
        return self._grow(seq, end, plan)

    def release(self, seq):
        self._pool.release(seq.held[self._index].pages)


class PrivateSpec(AttentionSpec):
    def need(self, cache):
        return replace(super().need(cache), keeps="private")


@dataclass(frozen=True)
class PrivatePart:
    """Attends as usual, but through the new store's page table."""

    usual: AttentionPart

    def __call__(self, x, batch):
        return self.usual(x, replace(batch, page_tables={"all": batch.page_tables["private"]}))


def test_a_new_kind_of_memory_needs_only_its_store_and_a_place_in_the_list(load_with, tiny, monkeypatch):
    """The pool is small, so sequences are preempted and pages pass between the two stores."""
    usual_with_memory = AttentionPart.with_memory

    def with_memory(part, view):
        ready = usual_with_memory(part, view)
        return PrivatePart(ready) if view.store.keeps == "private" else ready

    monkeypatch.setattr(kinds, "KINDS", [*kinds.KINDS, PrivateStore])
    monkeypatch.setattr(AttentionPart, "with_memory", with_memory)
    (attention, mlp), *later = read_spec(tiny()).layers
    private = PrivateSpec(**{field.name: getattr(attention, field.name) for field in fields(attention)})
    engine = load_with(tiny(), [(private, mlp), *later], num_blocks=7, speculative_tokens=2)

    limits = engine.info.limits
    assert [store.keeps for store in limits.geometry.stores] == ["all", "private"]
    assert (limits.pages, limits.pool_tokens) == (14, 7 * 16)
    prompts = [prompt(40), prompt(40), prompt(3, 1)]
    model = oracle(tiny())
    for tokens, update in zip(prompts, run(engine, prompts, logprobs=20, max_tokens=40), strict=True):
        assert_update_matches(tokens, update, model)
        assert update.cached == 0
    assert engine.stats().preemptions
