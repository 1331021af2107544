"""The HTTP routes, with a folder for each API. A route only translates: stopping and resuming happen below it."""
