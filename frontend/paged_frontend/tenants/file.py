"""Reads a `--tenants` file, and reads it again whenever it changes. No message quotes it, since it holds keys."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

import yaml
from pydantic import ValidationError

from paged_common.settings.yaml_text import as_typed, yaml_loader
from paged_inference_engine.api import SetupError

from .tenant import Tenant

log = logging.getLogger("paged.tenants")

POLL_SECONDS = 0.5


class TenantsFile:
    """Raises `SetupError` when it is made, unless the file is good. `tenants` then holds the last good version."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser()
        self._name = f"--tenants {path}"
        self._first_content = self._read()
        self.tenants = self._parse(self._first_content)

    async def follow(self, on_change: Callable[[list[Tenant]], None]) -> None:
        """Calls `on_change` after each good edit. It opens the path anew each time, so the file may be replaced."""
        handled = previous = self._first_content
        while True:
            await asyncio.sleep(POLL_SECONDS)
            content = await asyncio.to_thread(self._read)
            is_settled = content == previous  # A file that is half written could lack a tenant's limits.
            previous = content
            if content == handled or not is_settled:
                continue
            handled = content
            try:
                self.tenants = await asyncio.to_thread(self._parse, content)
            except SetupError as error:
                log.error("Keeping the last good tenants: %s", error)
            else:
                on_change(self.tenants)
                log.info("Read %s again; tenants: %d", self._name, len(self.tenants))

    def _read(self) -> bytes | str:
        """Returns the file's bytes, or the system's words for why it cannot be read."""
        try:
            return self._path.read_bytes()
        except OSError as error:
            return str(error.strerror)

    def _parse(self, content: bytes | str) -> list[Tenant]:
        if isinstance(content, str):
            raise SetupError(f"cannot read {self._name}: {content}")
        tenants: dict[str, Tenant] = {}
        owners: dict[str, str] = {}  # This has a tenant's name for each key.
        with yaml_loader(content, self._name) as loader:
            root = loader.get_single_node()
            if not isinstance(root, yaml.SequenceNode):
                raise SetupError(f"{self._name} must be a list, with entries such as `- {{name: app, keys: [KEY]}}`")
            for node in root.value:
                where = f"in {self._name}, the tenant at line {node.start_mark.line + 1}"
                tenant = _tenant_of(loader, node, where)
                if tenant.name in tenants:
                    raise SetupError(f"{where} has the name of an earlier one")
                for key in tenant.keys:
                    if owners.setdefault(key, tenant.name) != tenant.name:
                        raise SetupError(f"{where} has a key that an earlier one has too")
                tenants[tenant.name] = tenant
        return list(tenants.values())


def _tenant_of(loader: yaml.SafeLoader, node: yaml.Node, where: str) -> Tenant:
    if not isinstance(node, yaml.MappingNode):
        raise SetupError(f"{where} must have a name and keys")
    written = [key.value for key, _ in node.value]
    if len(set(written)) < len(written):  # YAML would keep the last, and so join two tenants into one.
        raise SetupError(f"{where} has a field twice: start each tenant with a hyphen")
    loader.flatten_mapping(node)  # This applies the merge key, `<<`.
    fields = as_typed(node)
    for name, value in fields.items():
        if name not in Tenant.model_fields:
            raise SetupError(f"{where} has a field that is not one of {', '.join(Tenant.model_fields)}")
        if value is None:  # To take an empty limit for none would allow more than was meant.
            raise SetupError(f"{where} gives {name} no value")
    try:
        return Tenant.model_validate(fields)
    except ValidationError as errors:
        error = errors.errors()[0]
        name = error["loc"][0]
        if error["type"] == "missing":
            raise SetupError(f"{where} has no {name}") from None
        problem = error["msg"].removeprefix("Value error, ")
        raise SetupError(f"{where} has a bad value for {name}: {problem[0].lower()}{problem[1:]}") from None
