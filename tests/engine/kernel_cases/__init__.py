"""Random arguments for the operations, shared by the tests that run the kernels and the one that only compiles them."""

from tests.engine.kernel_cases.attention import attention_case, cudnn_case, drafts_case
from tests.engine.kernel_cases.batches import batch_of
from tests.engine.kernel_cases.experts import experts_case, held_by_a_rank, sigmoid_case, ungated
from tests.engine.kernel_cases.latent import expanding, latent_case
from tests.engine.kernel_cases.products import (
    QUANTIZED,
    adapt_case,
    as_weight,
    in_fp8,
    in_whole_blocks,
    prepared,
    quantized,
    widened,
)
from tests.engine.kernel_cases.recurrent import delta_case, mamba_case
from tests.engine.kernel_cases.tensors import TOLERANCE, assert_near, ints, moved, norm
from tests.engine.kernel_cases.tokens import pick_case, table_of

__all__ = [
    "QUANTIZED",
    "TOLERANCE",
    "adapt_case",
    "as_weight",
    "assert_near",
    "attention_case",
    "batch_of",
    "cudnn_case",
    "delta_case",
    "drafts_case",
    "expanding",
    "experts_case",
    "held_by_a_rank",
    "in_fp8",
    "in_whole_blocks",
    "ints",
    "latent_case",
    "mamba_case",
    "moved",
    "norm",
    "pick_case",
    "prepared",
    "quantized",
    "sigmoid_case",
    "table_of",
    "ungated",
    "widened",
]
