"""Closed questions, answered from a language model's likelihoods or by a Clef model's head."""
