"""Makes the one constraint that a choice gives the engine, from its grammar, token filter and thinking budget."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from paged_common.link.messages import TokenFilter
from paged_inference_engine.api import Lookahead

from .filtering import Filtered
from .grammar import Grammars
from .thinking import ThinkingLimit


class Constraints:
    def __init__(self, tokenizer_dir: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._grammars = Grammars(tokenizer_dir, vocab_size, eos_token_ids)
        self._budget_thread = ThreadPoolExecutor(1, "thinking")  # A budget never waits for another request's grammar.

    def prepare(
        self, *, group: str, grammar: str | None, token_filter: TokenFilter | None, output: Sequence[int] = ()
    ) -> Future[Lookahead | None]:
        """Makes a constraint that has already accepted `output`. The future raises `RequestError` for a bad grammar.

        `group` names the request, whose choices share one allowance of time. Slow work is done on other threads, and
        cancelling the future skips whatever has not begun.
        """
        wrap = partial(self._wrap, token_filter=token_filter, output=output)
        if grammar:
            return self._grammars.compile(grammar, output, group=group, wrap=wrap)
        if token_filter and token_filter.thought_budget:
            return self._budget_thread.submit(wrap, None)
        done: Future[Lookahead | None] = Future()
        done.set_result(wrap(None))
        return done

    def _wrap(
        self, grammar: Lookahead | None, token_filter: TokenFilter | None, output: Sequence[int]
    ) -> Lookahead | None:
        if token_filter is None:
            return grammar
        vocabulary = self._grammars.vocabulary
        constraint = grammar
        if token_filter.allowed or token_filter.banned:
            constraint = Filtered(token_filter, vocabulary.size, grammar, output)
        if budget := token_filter.thought_budget:
            constraint = ThinkingLimit(budget, vocabulary, grammar=grammar, others=constraint, output=output)
        return constraint
