"""One entry of a `--tenants` file."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from paged_common.settings.values import OneOrMoreTexts

_NAME = re.compile(r"[\w.@-]{1,64}")  # It is one word in a log line.


def _check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("it must be 1 to 64 letters, digits and _.@-")
    return name


def _check_keys(keys: list[str]) -> list[str]:
    if any(key != key.strip() or not key.isprintable() for key in keys):
        raise ValueError("a header cannot carry a key that has a line break, or a space at either end")
    return keys


class Tenant(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Annotated[str, AfterValidator(_check_name)]
    keys: Annotated[OneOrMoreTexts, AfterValidator(_check_keys)] = Field(repr=False)
    models: OneOrMoreTexts | None = None  # These name models and adapters. None allows all.
    max_concurrent_requests: int | None = Field(None, ge=1)
    min_priority: int = Field(0, ge=-(2**63), lt=2**63)
    admin: bool = False
