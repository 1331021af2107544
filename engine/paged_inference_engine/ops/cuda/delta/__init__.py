"""The gated delta net, which is a linear attention with a recurrent state."""
