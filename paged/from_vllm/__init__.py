"""What lets `paged serve` stand in for `vllm serve`: its flags, their values, and its variables."""
