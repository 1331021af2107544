"""This package builds a model from its spec as a list of parts, and runs it."""
