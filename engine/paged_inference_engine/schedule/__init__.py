"""This package decides what each step computes, and in which pages. Nothing here knows tensors, sockets or clocks."""
