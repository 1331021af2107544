"""Blocking work that runs off the event loop, and stops when its request does."""
