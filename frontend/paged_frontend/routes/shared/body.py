"""Every part of a request's body is built from these types."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from paged_inference_engine.api import RequestError

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # or a million wrong items would make a million errors
JsonObject = dict[str, Any]

_OFF: tuple[object, ...] = (False, "", [])


class Body(BaseModel):
    """Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)
    # This maps each unsupported field that would change the answer to what to do instead. A class inherits those of
    # its bases, unless it has such a field itself.
    REFUSED: ClassVar[dict[str, str]] = {}
    HARMLESS: ClassVar[dict[str, tuple[object, ...]]] = {}  # a refused field may have these values, or else `_OFF`
    NULLABLE: ClassVar[frozenset[str]] = frozenset()  # for these fields, null is a value

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        refused: dict[str, str] = {}
        for base in reversed(cls.__mro__):
            refused |= vars(base).get("REFUSED", {})
        cls.REFUSED = {name: advice for name, advice in refused.items() if name not in cls.model_fields}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None or name in cls.NULLABLE}
        for name, advice in cls.REFUSED.items():
            if name in given and given[name] not in cls.HARMLESS.get(name, _OFF):
                raise RequestError(f"{name} is not supported: {advice}", name)
        return given
