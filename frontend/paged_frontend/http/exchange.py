"""The record that the gate and a route share about one request."""

from dataclasses import dataclass

from starlette.requests import Request

from ..generations.generation import Generation
from .access import Caller
from .errors import ApiError

SCOPE_KEY = "paged.exchange"


@dataclass(slots=True, kw_only=True)
class Exchange:
    # The gate writes these.
    request_id: str
    caller: Caller
    media_type: str = ""  # as it was sent, in lower case
    body: bytes = b""  # as it was sent, until the route takes it
    is_large: bool = False  # work on its body is done in a thread
    # The catalog writes this, once it has chosen a model. It is that model's first name.
    model_name: str = ""
    # The service writes this, once the pool has admitted the request.
    generation: Generation | None = None
    # A stream writes this, if its last event was an error.
    stream_error: ApiError | None = None

    def take_body(self) -> bytes:
        """Hands the body over, so that it is freed when it has been parsed and not when the reply ends."""
        body = self.body
        self.body = b""
        return body

    def note_admitted(self, generation: Generation) -> None:
        self.generation = generation


def exchange_of(request: Request) -> Exchange:
    exchange: Exchange = request.scope[SCOPE_KEY]
    return exchange
