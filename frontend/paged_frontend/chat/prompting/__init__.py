"""Turns a conversation into a prompt with the model's own template, and loses none of its text."""
