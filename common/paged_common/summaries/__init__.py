"""Models that embed or score: what their files ask for around the engine, and what becomes of its raw values."""
