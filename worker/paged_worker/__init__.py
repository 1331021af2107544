"""The process that owns an engine and serves it over ZeroMQ."""
