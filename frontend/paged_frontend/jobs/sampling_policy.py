"""Adds the server's own choices to a request's sampling: defaults, a limit on replies, and seeds.

The server and `LLM` both use it.
"""

import random
from pathlib import Path
from typing import Any

from paged_inference_engine.api import LogprobsMode, Sampling, SetupError
from paged_inference_engine.files.json_files import Json, read_optional

from .sampling_defaults import FIELDS, read_defaults, sampling_defaults

DEFAULTS = (*FIELDS, "presence_penalty", "frequency_penalty")
OVERRIDABLE = (*DEFAULTS, "do_sample", "max_new_tokens")


class SamplingPolicy:
    def __init__(
        self,
        model_dir: Path,
        *,
        seed: int | None,
        logprobs_mode: LogprobsMode,
        generation_config: str = "auto",
        overrides: Json | None = None,
    ) -> None:
        """The keywords are the settings of those names, and `overrides` is --override-generation-config."""
        overrides = overrides or {}
        if unknown := [key for key in overrides if key not in OVERRIDABLE]:
            raise SetupError(f"--override-generation-config cannot set {unknown[0]}, only {', '.join(OVERRIDABLE)}")
        # A model's authors only recommend. What the operator chose may also limit the length of replies.
        is_chosen = generation_config not in ("auto", "vllm")
        chosen: Json = read_optional(model_dir / "generation_config.json") if is_chosen else {}
        recommended = sampling_defaults(model_dir) if generation_config == "auto" else {}
        self._defaults = recommended | read_defaults(chosen, "--generation-config", DEFAULTS)
        self._defaults |= read_defaults(overrides, "--override-generation-config", DEFAULTS)
        self._defaults["logprobs_mode"] = logprobs_mode
        self._longest = (chosen | overrides).get("max_new_tokens")
        if self._longest is not None and not (type(self._longest) is int and 0 < self._longest < 2**31):
            raise SetupError(f"max_new_tokens must be a whole number above 0, not {self._longest!r}")
        self._seeds = None if seed is None else random.Random(seed)

    def settle(self, asked: dict[str, Any]) -> Sampling:
        """Completes a request's sampling. `asked` has only the fields that the request set."""
        fields = self._defaults | asked
        if self._longest and (fields.get("max_tokens") is None or fields["max_tokens"] > self._longest):
            fields["max_tokens"] = self._longest
        if self._seeds and fields.get("seed") is None:
            fields["seed"] = self._seeds.getrandbits(63)
        return Sampling(**fields)
