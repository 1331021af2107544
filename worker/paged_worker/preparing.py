"""The one way from a `Submit` to the engine's `Request`, for a worker and for `LLM` alike."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

from paged_common.link.messages import AdapterLoad, Submit
from paged_inference_engine.api import Adapter, Info, Lookahead, Request

from .adapters import AdapterLibrary, Content, adapter_for_request
from .constraints import Constraints
from .images import ImageDecoder, Images


@dataclass(frozen=True, slots=True)
class Preparation:
    """Holds a request while its slow parts (a grammar, images and an adapter) are made on other threads."""

    submit: Submit
    constraint: Future[Lookahead | None]
    images: Future[Images] | None
    adapter: Future[Content] | None  # Other requests may be waiting for it too, so it is never cancelled.

    def done(self) -> bool:
        return all(part is None or part.done() for part in (self.constraint, self.images, self.adapter))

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
            adapter=self._chosen_adapter(),
            images=self.images.result() if self.images else (),
        )

    def _chosen_adapter(self) -> str | Adapter | None:
        if not isinstance(self.submit.adapter, AdapterLoad):
            return self.submit.adapter
        assert self.adapter
        return adapter_for_request(self.adapter, self.submit.adapter)


class Preparer:
    def __init__(self, model_dir: Path, info: Info, adapters: AdapterLibrary | None = None) -> None:
        """Without `adapters`, no submit may bring an `AdapterLoad`."""
        self._adapters = adapters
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
        adapter = None
        if isinstance(submit.adapter, AdapterLoad) and self._adapters:
            adapter = self._adapters.read(submit.adapter)
        return Preparation(submit, constraint, images, adapter)


def in_present_cache(request: Request, last_reset: int, weights: str = "") -> Request:
    """Salts a request with the stamp of the prefix cache's last reset, which is 0 if there has been none.

    Older blocks can then never be found, and are evicted as any others. `weights` names any that were loaded later.
    """
    if not (last_reset or weights):
        return request
    salt = f"{last_reset}:{weights}:{request.sampling.cache_salt}"
    return replace(request, sampling=request.sampling.model_copy(update={"cache_salt": salt}))


def without_cache(request: Request) -> Request:
    return replace(request, sampling=request.sampling.model_copy(update={"use_prefix_cache": False}))
