"""A model as frozen data: its parts, their sizes and the names of their weights. Nothing here loads torch."""
