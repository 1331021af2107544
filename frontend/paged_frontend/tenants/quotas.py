"""Holds each tenant to its `max_concurrent_requests`, over all the models of one frontend process."""

from collections import Counter

from .tenant import Tenant


class QuotaExceeded(Exception):
    """A tenant has as many requests open as it may."""


class Quotas:
    def __init__(self) -> None:
        self._open: Counter[str] = Counter()  # The key is the tenant's name, which outlasts an edit of its limits.

    def take(self, tenant: Tenant) -> None:
        """Counts one more open request, or raises `QuotaExceeded`."""
        limit = tenant.max_concurrent_requests
        if limit is not None and self._open[tenant.name] >= limit:
            problem = f"the tenant {tenant.name} has reached its max_concurrent_requests of {limit}"
            raise QuotaExceeded(f"{problem}: try again when one of its requests has ended")
        self._open[tenant.name] += 1

    def release(self, tenant: Tenant) -> None:
        self._open[tenant.name] -= 1
