"""The served model as the routes see it."""
