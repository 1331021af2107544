"""The one way from a `Submit` to the engine's `Request`, for a worker and for `LLM` alike."""

from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from paged_common.link.messages import Submit
from paged_inference_engine.api import Constraint, Info, Request

from .constraints import Constraints


@dataclass(frozen=True, slots=True)
class Preparation:
    """Holds a request while its slow parts, such as a grammar, are made on other threads."""

    submit: Submit
    constraint: Future[Constraint | None]

    def done(self) -> bool:
        return self.constraint.done()

    def cancel(self) -> None:
        self.constraint.cancel()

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
        )


class Preparer:
    def __init__(self, model_dir: Path, info: Info) -> None:
        self._constraints = Constraints(model_dir, info.limits.vocab_size, info.eos_token_ids)

    def prepare(self, submit: Submit) -> Preparation:
        """Returns at once, so that the step loop never waits."""
        constraint = self._constraints.prepare(
            group=submit.group,
            grammar=submit.grammar,
            token_filter=submit.token_filter,
            output=submit.tokens[submit.prompt_len :],
        )
        return Preparation(submit, constraint)
