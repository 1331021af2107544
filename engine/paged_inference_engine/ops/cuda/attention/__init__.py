"""These are the kernels of paged attention. `dispatch.py` chooses among them for a batch."""
