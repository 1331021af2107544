"""What all settings share: where their values come from, and how a bad value is reported."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from paged_inference_engine.api import SetupError

from ..link.endpoints import Endpoint
from ..sources.environment import DOTENV
from .values import Text
from .variables import SECRETS, values_from_variables, variable_of


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="ignore",  # `paged serve` hands all of its settings to each child, which takes its own.
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    link_secret: Text | None = Field(
        None, repr=False, description="Encrypts the link and authenticates both ends. Required off loopback."
    )

    def __init__(self, _env_file: str | None = DOTENV, **flags: Any) -> None:
        """Settings that `flags` leaves out come from the environment, and then from `_env_file`."""
        left_out = type(self).model_fields.keys() - flags.keys()
        if flags.get("model"):  # A MODEL on the line beats PAGED_MODELS, as any flag beats a variable.
            left_out.discard("models")
        variables = values_from_variables(left_out, _env_file)
        try:
            super().__init__(**variables, **flags)
        except ValidationError as errors:
            raise SetupError(bad_value(errors, with_variable=True)) from None

    def _check_private(self, endpoint: Endpoint) -> None:
        if not endpoint.is_local and not self.link_secret:
            remedy = "give the frontend and the worker the same --link-secret (PAGED_LINK_SECRET)"
            raise SetupError(f"{endpoint} is not loopback or ipc, so the link must be encrypted: {remedy}")


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def bad_value(errors: ValidationError, with_variable: bool = False) -> str:
    """Words the first error as one line that names the flag. The value of a secret is never quoted."""
    error = errors.errors()[0]
    setting = str(error["loc"][0])
    names = flag_of(setting)
    if with_variable:
        names += f" ({variable_of(setting)})"
    if error["type"] == "missing":
        return f"{names} is required"

    value = error["input"]
    if setting in SECRETS:
        shown = "that"
    elif isinstance(value, str) and value.isdecimal():
        shown = value
    else:
        shown = repr(value)
    problem = error["msg"].removeprefix("Value error, ")
    return f"{names} cannot be {shown}: {problem[0].lower()}{problem[1:]}"
