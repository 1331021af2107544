"""The memory budget leaves room for what the GPU's operations allocate. This needs no GPU."""

import pytest
import torch

from paged.bench.shapes import write_shape
from paged_inference_engine.families import read_spec
from paged_inference_engine.machine.settled import Settled
from paged_inference_engine.run.budget import paging_of, room_for_pool
from tests.engine.kernel_cases import mamba_case

dispatch = pytest.importorskip("paged_inference_engine.ops.cuda.mamba.dispatch", reason="Triton exists for Linux only")
SEQUENCES = 256


@pytest.mark.slow
def test_the_pool_leaves_room_for_what_mamba_prepares_for_drafts(tmp_path, monkeypatch):
    spec = read_spec(write_shape("nemotron-3-nano", tmp_path))
    launches = []
    monkeypatch.setattr(dispatch, "launch", lambda kernel, **arguments: launches.append(arguments))

    def prepared_bytes(drafts):
        launches.clear()
        with torch.device("meta"):
            decodes = [(9, 9, 1 + drafts)] * SEQUENCES
            sizes = {"groups": 8, "heads": 64, "head_dim": 64, "state_size": 128}
            dispatch.selective_scan(*mamba_case(torch.bfloat16, **sizes, decodes=decodes, drafts=drafts, interval=2))
        return launches[0]["prepared"].tokens.nbytes

    def room(drafts):
        sizes = {"max_model_len": 4096, "max_num_seqs": SEQUENCES, "max_num_batched_tokens": 8192, "block_size": 64}
        config = Settled(device="cuda", dtype="bfloat16", speculative_tokens=drafts, **sizes)
        return room_for_pool(spec, config, paging_of(spec, config).geometry, memory=80 * 2**30, weights=0)

    # The graphs have one such buffer, and a step without a graph has another. Drafts also make a state a little larger.
    more_prepared = 2 * (prepared_bytes(drafts=4) - prepared_bytes(drafts=0))
    assert more_prepared <= room(drafts=0) - room(drafts=4) < 1.1 * more_prepared
