"""The HTTP process: text in, tokens to the workers, text out. Never imports torch."""
