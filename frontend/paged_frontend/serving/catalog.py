"""Chooses the model or adapter that answers a request, among those that its caller may use."""

from collections.abc import Iterator

from starlette.requests import Request

from ..http.errors import ApiError
from ..http.exchange import exchange_of
from ..tenants.tenant import Tenant
from .service import Service


class Catalog:
    def __init__(self, services: list[Service]) -> None:
        self.services = services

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
                if allowed is None or adapter in allowed:
                    yield adapter, service.with_adapter(adapter)

    def choose(self, model: str | None, tenant: Tenant | None) -> Service:
        """Returns the service with this name, or the first if no name is given."""
        for name, service in self.listed_for(tenant):
            if not model or name == model:
                return service
        raise self._not_found(model, tenant)

    def _not_found(self, model: str | None, tenant: Tenant | None) -> ApiError:
        """Words the error alike for a name that nobody has and for one that this tenant may not use."""
        usable = [service for _, service in self.listed_for(tenant)]
        if not (model and usable):
            message = "none of the models that this key's tenant may use is served here"
        else:
            others = ", or an adapter that /v1/models lists" if usable[-1].adapter else ""
            message = f"the model {model[:200]!r} is not served here: use {usable[0].name!r}{others}"
        return ApiError(404, message, "model", "model_not_found")


def catalog_of(request: Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    return catalog


def service_for(request: Request, model: str | None = None) -> Service:
    return catalog_of(request).choose(model, exchange_of(request).caller.tenant)


def service_or_default(request: Request, model: str) -> Service:
    """Takes a name that no model or adapter has to mean whichever is served, as System One's clients do."""
    return service_for(request, model if catalog_of(request).has(model) else None)
