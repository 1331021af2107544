"""Matrix products in every weight format. `dispatch.py` chooses the kernel for a product."""
