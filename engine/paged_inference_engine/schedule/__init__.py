"""What each step computes, and where its KV goes. Nothing here knows tensors, sockets or clocks."""
