"""Tenants are the named clients of a server. Each has keys, and limits on what it may use."""
