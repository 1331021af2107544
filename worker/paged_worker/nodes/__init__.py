"""Links the machines, or *nodes*, that share one model. `first.py` runs on node 0, and `headless.py` on the rest."""
