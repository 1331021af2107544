"""Serves OpenAI's APIs for generation: chat completions, completions and Responses."""
