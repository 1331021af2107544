"""Reads config.json as typed records. A family's class names the keys that it reads, with Transformers' defaults."""

from types import NoneType
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _not_text(value: object) -> object:
    if isinstance(value, str | bool):
        raise ValueError("must be a number")
    return value


Count = Annotated[int, BeforeValidator(_not_text), Field(ge=0)]  # 512.0 is accepted too.
Size = Annotated[Count, Field(gt=0)]
MtpLayers = Annotated[Count, Field(le=64)]
Factor = Annotated[float, Field(gt=0)]


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_meaningless_nulls(cls, given: Any) -> Any:
        """Null differs from an absent key only in a field that can be None, such as Mistral's window."""
        if not isinstance(given, dict):
            return given
        nullable = {name for name, field in cls.model_fields.items() if NoneType in get_args(field.annotation)}
        return {key: value for key, value in given.items() if value is not None or key in nullable}


class Stored(Config):
    """The type of the stored weights may be under either of two keys."""

    dtype: str | None = None
    torch_dtype: str | None = None

    @property
    def stored_dtype(self) -> str | None:
        return self.dtype or self.torch_dtype
