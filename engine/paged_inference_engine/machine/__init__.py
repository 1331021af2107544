"""This package knows the machine that an engine runs on: its memory, its processes, and the settings they imply."""
