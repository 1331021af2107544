"""Holds the weights and the arithmetic of draft heads. `run/drafts/` connects them to the slots."""
