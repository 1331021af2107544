"""One file per API. A route only translates: stop strings, resuming and cancelling happen below it."""
