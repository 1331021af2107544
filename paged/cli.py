"""The command line. Each command is imported only when it is called, so that `paged --help` answers at once."""

import os
import sys
from functools import partial

from cyclopts import App, CycloptsError


def _version() -> str:
    from importlib.metadata import version

    return version("paged-serving")


app = App("paged", "An LLM server whose streams outlive their workers.", help_format="plaintext", version=_version)
_with_own_parser = partial(app.command, help_flags=[], version_flags=[])  # These commands also print their own help.

_with_own_parser(
    "paged.commands:serve", help="Serve a model over HTTP. It takes the flags of `vllm serve` too.", sort_key=0
)
_with_own_parser("paged.commands:frontend", help="Run only the HTTP side, for workers that run elsewhere.", sort_key=1)
_with_own_parser("paged.commands:worker", help="Run only the engine, for frontends that run elsewhere.", sort_key=2)
app.command("paged.commands:probe", help="Exit 0 if a worker is warm and stepping.", sort_key=3)
app.command("paged.chat:chat", help="Chat with a running server in the terminal.", sort_key=4)
_with_own_parser(
    "paged.commands:run_batch",
    name="run-batch",
    help="Answer a file of requests, in OpenAI's batch format. It takes the flags of `paged serve` too.",
    sort_key=5,
)
_with_own_parser(
    "paged.fit.cli:fit",
    help="Say which GPUs a model fits, with no GPU and no weights. It takes the flags of `paged serve` too.",
    sort_key=6,
)
app.command("paged.bench.cli:app", name="bench", help="Benchmark the engine, or a server over HTTP.", sort_key=7)


def run() -> None:
    """Runs the command. A mistake that the user can mend is reported in one line, with no traceback."""
    try:
        app(print_error=False, exit_on_error=False)
    except CycloptsError as error:
        from pydantic import ValidationError

        from paged_common.settings import bad_value

        text = bad_value(error.__cause__) if isinstance(error.__cause__, ValidationError) else str(error)
        print(f"error: {' '.join(text.split())}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # The reader has left, as `head` does. Python's own exit would try to write again.
        os._exit(1)
    except Exception as error:
        from paged_inference_engine.api import SetupError

        if not isinstance(error, SetupError):
            raise
        sys.exit(f"error: {error}")
