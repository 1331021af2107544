"""Writes output formats and tool schemas as llguidance grammars, which a worker enforces."""
