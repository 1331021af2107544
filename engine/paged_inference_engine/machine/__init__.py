"""The machine that an engine runs on: its memory, its processes, and the settings that follow from them."""
