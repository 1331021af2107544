"""Decides who gets in: by the API key if the server has keys, and otherwise by the name that the client called it."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Iterable

from starlette.datastructures import Headers

from .errors import ApiError

LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal")  # no public DNS server answers for these
_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+?)\.?)(?::[0-9]*)?")


class ApiKeys:
    """Holds the server's keys. Each has a cache scope, which stands for it everywhere behind the gate."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._cache_scopes = {key.encode(): _cache_scope(key) for key in keys}

    @property
    def are_required(self) -> bool:
        return bool(self._cache_scopes)

    def cache_scope(self, headers: Headers) -> str | None:
        """Returns the scope of the key that the request sent, or None if it sent none of ours."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for offered in bearer, headers.get("x-api-key", ""):
            for key, scope in self._cache_scopes.items():
                if hmac.compare_digest(offered.encode("latin-1"), key):
                    return scope
        return None


class AllowedHosts:
    """Guards a server that has no key against DNS rebinding.

    A web page can point its own name at this machine, and the browser then takes the server for the page's origin.
    Such a request carries the page's name in `Host`. An IP address cannot be pointed elsewhere, so each is allowed,
    and probes and scrapers need no setting.
    """

    def __init__(self, listed: Iterable[str]) -> None:
        patterns = [pattern.lower() for pattern in (*LOCAL_NAMES, socket.gethostname(), *listed)]
        self._names = set(patterns)
        self._suffixes = tuple(pattern.removeprefix("*") for pattern in patterns if pattern.startswith("*"))

    def check(self, headers: Headers) -> None:
        host = headers.get("host")
        if not host:  # a browser always sends one
            return
        match = _HOST_HEADER.fullmatch(host.lower())
        name = (match["ipv6"] or match["name"]) if match else host
        if name in self._names or name.endswith(self._suffixes) or _is_ip_address(name):
            return
        problem = f"a server with no API key answers only under local names, and {name[:200]!r} is not one"
        remedy = "start it with that name in --allowed-hosts (PAGED_ALLOWED_HOSTS), or with --api-key"
        raise ApiError(403, f"{problem}: {remedy}", code="host_not_allowed")


def _cache_scope(key: str) -> str:
    """Derives the scope from the key alone, so that every frontend process and machine gets the same one."""
    return hmac.new(key.encode(), b"prefix cache", "sha256").hexdigest()


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
