"""Conversations: one form for every API, its prompt, the grammar of its reply, and the parsing of that reply."""
