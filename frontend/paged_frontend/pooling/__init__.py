"""Models that embed or score: texts and pairs become pooling jobs, and raw values become vectors and scores."""
