"""Reads image files with Pillow. A frontend reads only a file's header, and a worker decodes it."""
