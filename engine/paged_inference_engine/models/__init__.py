"""From a Hugging Face folder to a forward pass."""
