"""A program that tries grammars out for the frontend, and is killed if one takes too much time or memory.

llguidance cannot be interrupted, and its own limits miss much: 10 KB of `.?`, of case-blind classes or of
`patternProperties` each take it seconds. No reading of a grammar's text finds all such cases, so the cost is measured.

Each line of input is a JSON list of a task, a text and the CPU seconds allowed. Each line of output is a JSON list of
the result, the reason for a refusal and the seconds used. It imports nothing of ours, and ends when its input does.
"""

import json
import re
import resource
import signal
import sys
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

MAX_MEMORY = 2**29  # bytes
REHEARSED_BYTES = 8  # Some grammars compile quickly and are then slow for every token.
LIMITS = LLParserLimits(max_items_in_row=8000, verbose_errors=False)  # A worker has the same limits.


def problem(grammar: str, vocabulary: LLTokenizer, steps: int) -> str:
    """Returns the reason why llguidance refuses a grammar, or "". It also follows the grammar for some `steps`."""
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # A schema that only refers to itself compiles, and then allows no first byte.
    error = matcher.get_error()
    if error.startswith("NoExtension"):
        return "no output can match it"
    for _ in range(steps):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_stopped():
            break
        lowest_token = (allowed & -allowed).bit_length() - 1
        matcher.consume_token(lowest_token)
    return re.sub(r"^at \d+\(\d+\): |\s+\d+ \| .*", "", error[:2000], flags=re.DOTALL)  # This drops the quoted grammar.


def first_bytes(grammar: str, vocabulary: LLTokenizer) -> str:
    """Returns the bytes with which a grammar can start, each as the character of that number."""
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
    allowed = int.from_bytes(matcher.compute_bitmask(), "little")
    return "".join(chr(byte) for byte in range(0xFF) if allowed >> byte & 1)  # 0xFF is never text.


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    vocabulary = LLTokenizer("byte")
    for line in sys.stdin:
        task, text, seconds = json.loads(line)
        start = time.thread_time()
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal has no handler, so it kills the process.
        result = reason = ""
        try:
            if task == "convert_gbnf":
                result = gbnf_to_lark(text)
            elif task == "first_bytes":
                result = first_bytes(text, vocabulary)
            else:
                reason = problem(text, vocabulary, steps=REHEARSED_BYTES if task == "rehearse" else 0)
        except Exception as error:  # The converter raises plain Exception.
            reason = str(error) or type(error).__name__
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([result, reason[:500], time.thread_time() - start]), flush=True)


if __name__ == "__main__":
    main()
