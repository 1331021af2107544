"""Turns texts and chats into jobs for an engine. The server and `LLM` share this code."""
