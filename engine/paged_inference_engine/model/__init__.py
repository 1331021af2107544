"""A model as a list of parts. `spec.py` and `rope.py` describe one without torch, and the rest runs it."""
