"""Start-up compiles every kernel that a step with drafts can launch. No GPU is needed, since no kernel is run."""

import itertools

import pytest
import torch

from paged_inference_engine.families import read_spec
from paged_inference_engine.machine.group import Group
from paged_inference_engine.machine.settled import Settled
from paged_inference_engine.run import rank
from paged_inference_engine.run.drafts import passes
from paged_inference_engine.run.layout import lay_out
from paged_inference_engine.schedule.plan import Plan, Span
from tests import heads

pytestmark = pytest.mark.slow


class Uncaptured:
    """Stands in for `Graphs`, and launches a graph's kernels each time that it is run."""

    def __init__(self, forward, shapes, device):
        self.forward = forward

    def run(self, shape, data):
        inputs = torch.from_numpy(data)
        return inputs, self.forward(shape, inputs)


def specialized(value):
    """Returns what Triton compiles a kernel for, of an argument that is no constant."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, tuple):
        return tuple(map(specialized, value))
    if isinstance(value, int):
        return value == 1, value % 16 == 0
    return float if isinstance(value, float) else repr(value)


@pytest.fixture
def variants(device, monkeypatch):
    """Makes a rank on a CPU prepare as on a GPU, and collects the variants of the kernels that it launches."""
    if device == "cuda":
        pytest.skip("test_gpu.py watches the compiler itself")
    kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")
    launched = set()

    def record(kernel, *, grid, warmup, **arguments):
        free = kernel.kwargs.get("do_not_specialize") or ()
        constants = {name: value for name, value in arguments.items() if name.isupper() or name.startswith("num_")}
        others = {name: specialized(value) for name, value in arguments.items() if name not in (*free, *constants)}
        launched.add((kernel.fn.__name__, repr(constants), repr(others)))

    monkeypatch.setattr(type(kernels.sample._draw), "run", record)
    monkeypatch.setattr(rank, "ops_for", lambda _: kernels)
    monkeypatch.setattr(rank, "Graphs", Uncaptured)
    monkeypatch.setattr(passes, "Graphs", Uncaptured)
    monkeypatch.setattr(Group, "capturable", True)
    monkeypatch.setattr(Settled, "draft_code", "int4")
    return launched


def plan_of(*, sequences, drafts, prompt):
    rows = 1 + drafts
    decodes = [Span(seq=None, epoch=0, slot=slot, start=9, rows=rows, samples=rows) for slot in range(sequences)]
    chunks = [Span(seq=None, epoch=0, slot=sequences, start=0, rows=prompt, samples=1)] if prompt else []
    return Plan(drafts=drafts, decodes=decodes, chunks=chunks)


@pytest.mark.parametrize("method", ["mtp", "dspark"])
def test_no_count_of_drafts_needs_a_kernel_that_start_up_left_out(load, tiny, tmp_path, variants, method):
    """The longer prompt makes steps that fit no graph."""
    if method == "mtp":
        folder, head, most_drafts = heads.with_mtp(tiny("qwen3_5_text"), tmp_path), None, 15
    else:
        folder, head, most_drafts = tiny(), tmp_path, 4
        heads.speculators_head(method, heads.load_target(folder), head, markov_rank=16)
    sizes = {"max_num_batched_tokens": 2560, "max_num_seqs": 4}
    runner = load(folder, draft=head, speculative_tokens=most_drafts, **sizes)._runner
    own = runner._rank
    with torch.inference_mode():
        own._compile(read_spec(folder), runner.config)
        compiled = set(variants)
        for sequences, drafts, prompt in itertools.product((1, 3), (0, 1, most_drafts), (0, 5, 2100)):
            drafting = list(range(sequences)) if drafts else []
            layout = lay_out(plan_of(sequences=sequences, drafts=drafts, prompt=prompt), own.tile_rows, own.shapes)
            own.begin(rank.Step(draft_passes=own.drafts.lay_out(drafting, most_drafts), layout=layout))
    assert {"decode", "store", "_draw"} <= {name for name, *_ in compiled}
    assert variants - compiled == set()
