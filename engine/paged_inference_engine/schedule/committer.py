"""Takes in a finished step: appends its tokens, advances constraints, and ends the requests that are done or broken.

A span whose sequence has been released since it was planned is not `live`, and its results are passed over.
"""

import math

from ..api import Finish, RequestError, Update
from ..machine.settled import Settled
from ..spec.tokens import NONE_ALLOWED, NOT_FINITE, REJECTED
from .drafting import DraftCounters
from .open_sequences import OpenSequences
from .overflow import depends_on, overflowed_chunks
from .plan import Plan, Span, StepResult
from .sequence import Sequence


class Committer:
    def __init__(self, sequences: OpenSequences, config: Settled, *, dtype: str) -> None:
        self._sequences = sequences
        self._memory = sequences.memory
        self._block_size = config.block_size
        self._dtype = dtype
        self.draft_counters = DraftCounters(config.speculative_tokens)

    def commit(self, plan: Plan, result: StepResult) -> list[Update]:
        if result.overflowed:
            self._fail_overflowed(plan, result.overflowed)
        if host := self._sequences.host:
            host.commit(result.transferred)
        row = len(result.tokens)
        for span in plan.chunks:
            if span.live:
                self._commit_scores(span, result, row)
            row += len(span.scored)
        row = 0
        for span in plan.spans:
            if span.samples and span.live:
                self._commit_tokens(span, result, row)
            row += span.samples
        return self._sequences.take_updates()

    def _commit_scores(self, span: Span, result: StepResult, row: int) -> None:
        """Reports a chunk's logprobs or pooled values, and ends a request that wants no token after its prompt."""
        seq = span.seq
        done = span.start + span.rows == seq.loaded and not span.samples
        if not (span.scored or done):
            return
        logprobs = [result.logprobs[row + offset] for offset in range(len(span.scored))]
        pooled = result.pooled[span.slot] if done and seq.request.pooling else None
        # A sum is finite only if every term is, and is much quicker than a look at each.
        if not math.isfinite(sum(logprob.value for logprob in logprobs) + sum(pooled or ())):
            return self._fail_without_token(seq, NOT_FINITE)
        tokens = seq.tokens[span.scored.start : span.scored.stop]
        finish: Finish | None = "length" if done else None
        self._sequences.updates.append(Update(seq.request.id, seq.score_from, tokens, logprobs, finish, pooled=pooled))
        seq.score_from += len(span.scored)
        if done:
            self._sequences.close(seq)

    def _commit_tokens(self, span: Span, result: StepResult, row: int) -> None:
        seq = span.seq
        constraint = seq.request.constraint
        index = len(seq.tokens)
        finish: Finish | None = None
        no_token = REJECTED
        for token in result.tokens[row : row + span.samples]:
            if finish:
                break
            if token < 0:
                no_token = token
                break
            # A mask may have hidden a bad logit from the draw, but not from the logprobs.
            if seq.logprobs is not None and math.isnan(result.logprobs[row + len(seq.tokens) - index].value):
                no_token = NOT_FINITE
                break
            try:
                complete = constraint is not None and constraint.advance(token)
            except RequestError as error:
                return self._sequences.fail(seq, str(error), "request")
            seq.tokens.append(token)
            if complete or token in seq.stop_ids:
                finish = "stop"
            elif len(seq.tokens) >= seq.limit:
                finish = "length"

        tokens = seq.tokens[index:]
        if tokens:
            logprobs = None if seq.logprobs is None else [result.logprobs[row + n] for n in range(len(tokens))]
            self._sequences.updates.append(Update(seq.request.id, index, tokens, logprobs, finish))
        if no_token != REJECTED:
            return self._fail_without_token(seq, no_token)
        if span.samples > 1:
            self._settle_drafts(seq, drafted=span.samples - 1, accepted=len(tokens) - 1)
        self._memory.confirm(seq, len(seq.tokens) - 1)  # The newest token has no KV yet.
        if finish:
            self._sequences.close(seq)

    def _settle_drafts(self, seq: Sequence, *, drafted: int, accepted: int) -> None:
        seq.planned -= drafted - accepted
        seq.draft_history.record(len(seq.tokens), drafted=drafted, accepted=accepted)
        self.draft_counters.add(drafted=drafted, accepted=accepted)

    def _fail_overflowed(self, plan: Plan, overflowed: list[int]) -> None:
        """Ends the requests in whose prefill a row was not finite, and those that share that row's KV.

        The chunk was published when it was planned, and its sequence may have been aborted since. Whatever has been
        cached on top of it is wrong, in any store, so the whole prefix cache is dropped.
        """
        for span, position in overflowed_chunks(plan, overflowed):
            self._memory.pool.forget_all()
            if host := self._sequences.host:
                host.clear()
            for seq in list(self._sequences.running):
                if depends_on(seq, span, position, self._block_size):
                    self._fail_without_token(seq, NOT_FINITE)

    def _fail_without_token(self, seq: Sequence, reason: int) -> None:
        """Ends a request for one of the reasons in `spec.tokens`."""
        if reason == NONE_ALLOWED and seq.request.constraint:
            problem = "the request's constraint allows no token that the model can give"
            return self._sequences.fail(seq, problem, "request")
        remedy = "try --dtype bfloat16" if self._dtype == "float16" else "its weights may be damaged"
        self._sequences.fail(seq, f"the model computed NaN or an infinity in {self._dtype}; {remedy}", "model")
