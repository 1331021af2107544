"""With this folder on PYTHONPATH, a keeper on a CPU holds a loan and warms up its standbys, as one on a GPU does."""

import sys

if "keeper" in sys.orig_argv:
    from lending import lend_on_a_cpu

    from paged.keeper import keeper

    lend_on_a_cpu()
    keeper.runs_on_gpu = lambda _: True
