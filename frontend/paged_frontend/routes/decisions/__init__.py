"""TypeSafe's System One API, for language models and for Clef models."""
