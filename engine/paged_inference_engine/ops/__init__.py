"""This package has the tensor operations three times over. `interface.Ops` says what each one means.

`cuda` is Triton kernels, and `cpu` is tuned PyTorch. `reference` is the plain oracle that both are tested against.
"""
