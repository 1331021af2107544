"""How much of the step loop's time one request's grammar may take, for all of its choices together."""

from paged_inference_engine.api import RequestError

# A request earns this much CPU time in each step. Most masks take well under a millisecond.
STEP_SECONDS = 0.025
STEP_SECONDS_PER_CHOICE = 0.002
# It may run this far into debt, since the first mask in each new part of a grammar is much slower than the rest.
DEBT_SECONDS = 0.5
DEBT_SECONDS_PER_CHOICE = 0.004


class Allowance:
    """Once it has been overdrawn it stays so, and no more work is done for any choice of the request."""

    def __init__(self) -> None:
        self.is_overdrawn = False
        self._debt = 0.0
        self._most_debt = DEBT_SECONDS

    @property
    def seconds_left(self) -> float:
        return self._most_debt - self._debt

    def begin_step(self, choices: int) -> None:
        """`choices` counts those that need a mask in this step."""
        earned = STEP_SECONDS + choices * STEP_SECONDS_PER_CHOICE
        self._debt = max(self._debt - earned, 0.0)
        self._most_debt = max(self._most_debt, DEBT_SECONDS + choices * DEBT_SECONDS_PER_CHOICE)

    def spend(self, seconds: float) -> None:
        self._debt += seconds
        if self.seconds_left < 0:
            self.is_overdrawn = True

    def check(self) -> None:
        if self.is_overdrawn:
            raise RequestError("the output format is too slow to enforce: simplify it", "grammar")
