"""`paged fit` says what a start on each kind of GPU would get, from a model's small files alone."""
