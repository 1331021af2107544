"""This package describes a model as frozen data: its parts, their weights and their memory. It never loads torch."""
