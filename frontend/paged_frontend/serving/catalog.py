"""Chooses the model or adapter that answers a request, among those that its caller may use."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from starlette.requests import Request

from ..http.errors import ApiError
from ..http.exchange import exchange_of
from ..tenants.tenant import Tenant
from .service import Service

HIDDEN_NAME = "model"  # This stands for a name that is a path, before clients that have no key.
SYSTEM_ONE_NAMES = ("jev-latest", "jev-preview")  # To System One's SDK, these mean whichever model is served.
UNSUPPORTED = "unsupported_route"


@dataclass(frozen=True, slots=True, kw_only=True)
class Abilities:
    """Says which routes one model answers. Every model answers a path that is in neither set, such as /tokenize."""

    kind_of_model: str
    paths: list[str]  # Clients are told of these.
    foreign_paths: frozenset[str]  # These are for other kinds of model.
    unusable_paths: frozenset[str]  # These need a chat template, which it lacks. The route itself says so.

    def answers(self, path: str) -> bool:
        return path not in self.foreign_paths and path not in self.unusable_paths


class Catalog:
    def __init__(self, models: list[tuple[Service, Abilities]]) -> None:
        self.services = [service for service, _ in models]
        self._abilities = {service.name: abilities for service, abilities in models}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keeps every model's pool linked to its workers."""
        async with AsyncExitStack() as stack:
            await asyncio.gather(*(stack.enter_async_context(service.pool) for service in self.services))
            yield

    def fail_all(self) -> None:
        for service in self.services:
            service.pool.fail_all()

    def abilities(self, service: Service) -> Abilities:
        return self._abilities[service.names[0]]

    def shown_names(self, is_authorized: bool) -> dict[str, str]:
        """Maps each model's first name to the one that a client sees. One without a key sees no folder or bucket."""
        shown = {service.name: service.name for service in self.services}
        for number, service in enumerate(self.services, 1):
            if service.is_named_by_location and not is_authorized:
                shown[service.name] = f"{HIDDEN_NAME}-{number}" if len(self.services) > 1 else HIDDEN_NAME
        return shown

    def has(self, name: str) -> bool:
        """Says whether any model or adapter has this name, whoever may use it."""
        return any(name in service.names or name in service.adapters for service in self.services)

    def listed_for(self, tenant: Tenant | None) -> Iterator[tuple[str, Service]]:
        """Yields each name that a tenant may use, with its service. The models come first, and then the adapters."""
        allowed = tenant.models if tenant else None
        for service in self.services:
            if allowed is None or any(name in allowed for name in service.names):
                for name in service.names:
                    yield name, service
        for service in self.services:
            for adapter in service.adapters:
                # One that only a worker has may bear a model's name, and the name then stays the model's.
                is_hidden = any(adapter in other.names for other in self.services)
                if not is_hidden and (allowed is None or adapter in allowed):
                    yield adapter, service.with_adapter(adapter)

    def choose(self, model: str | None, path: str, tenant: Tenant | None) -> Service:
        """Returns the service with this name or, with no name, the first that answers the path."""
        if model:
            for name, service in self.listed_for(tenant):
                if name == model:
                    return self._unless_foreign(service, path)
            raise self._not_found(model, tenant)
        for _, service in self.listed_for(tenant):
            if self.abilities(service).answers(path):
                return service
        for _, service in self.listed_for(tenant):
            if path in self.abilities(service).unusable_paths:
                return service
        raise self.unanswered(tenant)

    def unanswered(self, tenant: Tenant | None) -> ApiError:
        """Words the error for a route that none of a tenant's models answers."""
        usable = list(dict.fromkeys(service.names[0] for _, service in self.listed_for(tenant)))
        if not usable:
            return self._not_found(None, tenant)
        if len(usable) == 1:
            return _wrong_kind(self._abilities[usable[0]])
        paths = dict.fromkeys(path for name in usable for path in self._abilities[name].paths)
        return ApiError(400, f"none of the models answers this route: use {', '.join(paths)}", "model", UNSUPPORTED)

    def _unless_foreign(self, service: Service, path: str) -> Service:
        abilities = self.abilities(service)
        if path in abilities.foreign_paths:
            raise _wrong_kind(abilities)
        return service

    def _not_found(self, model: str | None, tenant: Tenant | None) -> ApiError:
        """Words the error alike for a name that nobody has and for one that this tenant may not use."""
        usable = [service for _, service in self.listed_for(tenant)]
        if model and usable:
            names = dict.fromkeys(service.name for service in usable if not service.adapter) or [usable[0].name]
            others = ", or an adapter that /v1/models lists" if usable[-1].adapter else ""
            message = f"the model {model[:200]!r} is not served here: use {' or '.join(map(repr, names))}{others}"
        else:
            message = "none of the models that this key's tenant may use is served here"
        return ApiError(404, message, "model", "model_not_found")


def catalog_of(request: Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    return catalog


def service_for(request: Request, model: str | None = None) -> Service:
    exchange = exchange_of(request)
    service = catalog_of(request).choose(model, request.scope["route"].path, exchange.caller.tenant)
    exchange.model_name = service.names[0]
    return service


def service_or_default(request: Request, model: str) -> Service:
    """Takes a name that no model or adapter has to mean whichever is served, as System One's clients do.

    A tenant that may use only some models has only the SDK's names for that, or it could find out the others' names.
    """
    tenant = exchange_of(request).caller.tenant
    may_use_all = tenant is None or tenant.models is None
    means_default = not catalog_of(request).has(model) and (may_use_all or model in SYSTEM_ONE_NAMES)
    return service_for(request, None if means_default else model)


def _wrong_kind(abilities: Abilities) -> ApiError:
    message = f"this is {abilities.kind_of_model}, which cannot answer this route: use {', '.join(abilities.paths)}"
    return ApiError(400, message, "model", UNSUPPORTED)
