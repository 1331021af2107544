"""Decides who gets in: by the API key if the server has keys, and otherwise by the name that the client called it."""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass, replace

from starlette.datastructures import Headers

from paged_common.settings import HttpSettings
from paged_inference_engine.api import SetupError

from ..tenants.file import TenantsFile
from ..tenants.tenant import Tenant
from .errors import ApiError

LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal")  # no public DNS server answers for these
_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+?)\.?)(?::[0-9]*)?")


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    """Says who sent a request. It stands for the key everywhere behind the gate."""

    is_authorized: bool = True  # It sent a right key, or the server needs none.
    is_admin: bool = False
    tenant: Tenant | None = None
    cache_scope: str = ""  # Requests share cached blocks only within one scope. It is empty with no key.

    def may_see(self, tenant_name: str) -> bool:
        """Says whether it may learn a tenant's name and usage."""
        return self.is_admin or (self.tenant is not None and self.tenant.name == tenant_name)


class ApiKeys:
    """Holds the keys of --api-key, --admin-key and --tenants."""

    def __init__(self, settings: HttpSettings) -> None:
        if settings.tenants and settings.api_keys:
            problem = "--tenants cannot be used with --api-key (PAGED_API_KEY or VLLM_API_KEY)"
            raise SetupError(f"{problem}, whose keys would have no limits: give those keys to a tenant")
        self.are_required = bool(settings.api_keys or settings.tenants)
        self._settings = settings
        self._keyless = Caller(is_authorized=not self.are_required)
        self._file = TenantsFile(settings.tenants) if settings.tenants else None
        self._take_tenants(self._file.tenants if self._file else [])

    async def follow_tenants(self) -> None:
        """Keeps the keys up to date with the tenants' file, until it is cancelled."""
        if self._file:
            await self._file.follow(self._take_tenants)

    def caller(self, headers: Headers) -> Caller:
        if not self._callers:
            return self._keyless
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for offered in bearer, headers.get("x-api-key", ""):
            if caller := self._callers.get(_digest(offered.encode("latin-1"))):
                return caller
        return self._keyless

    def _take_tenants(self, tenants: list[Tenant]) -> None:
        callers = {key: Caller(cache_scope=_cache_scope(key)) for key in self._settings.api_keys}
        for tenant in tenants:
            caller = Caller(tenant=tenant, is_admin=tenant.admin, cache_scope=f"tenant {tenant.name}")
            callers |= dict.fromkeys(tenant.keys, caller)
        for key in self._settings.admin_key or []:
            caller = callers.get(key) or Caller(cache_scope=_cache_scope(key))
            callers[key] = replace(caller, is_admin=True)
        self._callers = {_digest(key.encode()): caller for key, caller in callers.items()}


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


def _digest(key: bytes) -> bytes:
    """Keys are looked up by their digests, so the time that a lookup takes tells nothing about any key."""
    return hashlib.sha256(key).digest()


def _cache_scope(key: str) -> str:
    """Derives the scope from the key alone, so that every frontend process and machine gets the same one."""
    return hmac.new(key.encode(), b"prefix cache", "sha256").hexdigest()


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
