"""A model folder's small files. Whoever downloads a model reads them too, so nothing here loads torch."""
