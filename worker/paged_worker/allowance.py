"""How much of the step loop's time one request's grammar may take, for all of its choices together."""

import time

from paged_inference_engine.api import RequestError

# A request earns this much CPU time in each step. Most masks take well under a millisecond.
STEP_SECONDS = 0.025
STEP_SECONDS_PER_CHOICE = 0.002
# All requests that are in debt share this much in place of `STEP_SECONDS` each, or many would slow every step for good.
SHARED_STEP_SECONDS = 0.5
# It may run this far into debt, since the first mask in each new part of a grammar is much slower than the rest.
DEBT_SECONDS = 0.5
DEBT_SECONDS_PER_CHOICE = 0.004

TOO_SLOW = "the output format is too slow to enforce: simplify it"
TOO_MANY = "too many slow output formats were running at once: send the request again, or simplify its format"


class Allowance:
    """Once it has been overdrawn it stays so, and no more work is done for any choice of the request."""

    def __init__(self) -> None:
        self.created_at = time.monotonic()
        self._refusal = ""
        self._debt = 0.0
        self._most_debt = DEBT_SECONDS

    @property
    def is_overdrawn(self) -> bool:
        return bool(self._refusal)

    @property
    def is_in_debt(self) -> bool:
        """Says whether it has spent more than one choice earns in a step."""
        return self._debt > STEP_SECONDS_PER_CHOICE

    @property
    def seconds_left(self) -> float:
        return self._most_debt - self._debt

    def begin_step(self, choices: int, debtors: int) -> None:
        """`choices` counts those that need a mask in this step, and `debtors` the step's requests that are in debt."""
        share = min(STEP_SECONDS, SHARED_STEP_SECONDS / max(debtors, 1))
        earned = share + choices * STEP_SECONDS_PER_CHOICE
        self._debt = max(self._debt - earned, 0.0)
        self._most_debt = max(self._most_debt, DEBT_SECONDS + choices * DEBT_SECONDS_PER_CHOICE)

    def spend(self, seconds: float) -> None:
        self._debt += seconds
        if self.seconds_left < 0:
            self.end(TOO_SLOW)

    def end(self, reason: str) -> None:
        self._refusal = self._refusal or reason

    def check(self) -> None:
        if self.is_overdrawn:
            raise RequestError(self._refusal, "grammar")
