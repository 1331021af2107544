"""Turns a reply's tokens into text, thoughts and tool calls as they arrive."""
