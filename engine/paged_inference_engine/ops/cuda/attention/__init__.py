"""Paged attention. `dispatch.py` chooses the kernels for a batch, and each other file holds one kind of them."""
