"""Texts and pairs as jobs for a model that embeds or scores. The server and `LLM` both use it. Everything blocks."""
