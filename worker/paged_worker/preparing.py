"""The one way from a `Submit` to the engine's `Request`, for a worker and for `LLM` alike."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

from paged_common.link.messages import Submit
from paged_inference_engine.api import Constraint, Info, Request

from .constraints import Constraints
from .images import ImageDecoder, Images


@dataclass(frozen=True, slots=True)
class Preparation:
    """Holds a request while its slow parts, a grammar and images, are made on other threads."""

    submit: Submit
    constraint: Future[Constraint | None]
    images: Future[Images] | None

    def done(self) -> bool:
        return self.constraint.done() and (self.images is None or self.images.done())

    def cancel(self) -> None:
        self.constraint.cancel()
        if self.images:
            self.images.cancel()

    def result(self) -> Request:
        """Waits for the request. Raises `RequestError` if it cannot be made."""
        submit = self.submit
        return Request(
            id=submit.id,
            tokens=submit.tokens,
            sampling=submit.sampling,
            prompt_len=submit.prompt_len,
            score_from=submit.score_from,
            constraint=self.constraint.result(),
            pooling=submit.questions or submit.pooling,
            adapter=submit.adapter,
            images=self.images.result() if self.images else (),
        )


class Preparer:
    def __init__(self, model_dir: Path, info: Info) -> None:
        self._constraints = Constraints(model_dir, info.limits.vocab_size, info.eos_token_ids)
        self._images = ImageDecoder()

    def prepare(self, submit: Submit, files: Mapping[bytes, bytes]) -> Preparation:
        """Returns at once, so that the step loop never waits. `files` has its images' files, by their digests."""
        constraint = self._constraints.prepare(
            group=submit.group,
            grammar=submit.grammar,
            token_filter=submit.token_filter,
            output=submit.tokens[submit.prompt_len :],
        )
        images = self._images.prepare(submit, files) if submit.images else None
        return Preparation(submit, constraint, images)


def in_present_cache(request: Request, last_reset: int) -> Request:
    """Salts a request with the stamp of the prefix cache's last reset, which is 0 if there has been none.

    Older blocks can then never be found, and are evicted as any others.
    """
    if not last_reset:
        return request
    salt = f"{last_reset}:{request.sampling.cache_salt}"
    return replace(request, sampling=request.sampling.model_copy(update={"cache_salt": salt}))
