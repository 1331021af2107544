"""Runs the same workloads through our engine and its peers, one process after another."""

import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from paged_inference_engine import EngineConfig, SetupError
from paged_inference_engine.families import read_spec
from paged_inference_engine.families.drafts import read_draft
from paged_inference_engine.machine.settle import settle
from paged_inference_engine.spec.model import ModelSpec

from .limit import limit, measure
from .workloads import DEFAULTS, WORKLOADS, Workload

CONTEXT = 4096  # unless it is set, or a workload needs more


class Drafts(NamedTuple):
    acceptance: float  # A step is forced to gain so many tokens on average.
    head: Path | None  # Without one, the model's own MTP head drafts.


def compare(
    folder: Path,
    config: EngineConfig,
    *,
    names: list[str],
    peers: dict[str, str],
    filters: dict[str, Any],
    runs: int,
    progress: Callable[[str, float], None],
    drafts: Drafts | None = None,
    vllm_options: dict[str, Any] | None = None,
    host_gib: float | None = None,
) -> dict[str, Any]:
    """`peers` maps each to the Python that has it installed. `progress` gets a caption and the share that is done.

    A peer that fails is listed under "failures", and costs no other engine its figures.
    """
    if config.speculative_tokens and not drafts:
        remedy = "give --acceptance, or use benchmarks/drafts.py"
        raise SetupError(f"--speculative-tokens would be flattered by random prompts: {remedy}")
    spec = read_spec(folder)
    drafting = _drafting(drafts, spec, config, peers) if drafts else None
    if vllm_options and "vllm" not in peers:
        raise SetupError("--peer-options needs --peer vllm")
    extras = (drafting or {}) | ({"vllm_options": vllm_options} if vllm_options else {})
    if host_gib:
        extras["kv_offloading_size"] = host_gib
    changed = config.model_dump(exclude_defaults=True) | filters | extras
    needed = [WORKLOADS[name].context for name in names]
    context = config.max_model_len or min(max([CONTEXT, *needed]), spec.max_positions)
    config = settle(config.model_copy(update={"max_model_len": context}), spec)
    workloads = {name: WORKLOADS[name] for name in names or (["embed"] if spec.pooling else DEFAULTS[config.device])}
    for name, workload in workloads.items():
        if workload.embeds != bool(spec.pooling):
            raise SetupError(f"the workload {name} needs a model that {'embeds' if workload.embeds else 'generates'}")
    for peer, python in peers.items():
        _check_installed(peer, python)
    pythons = {"paged": sys.executable} | peers
    engines: dict[str, dict[str, Any]] = {}
    failures = []
    for place, (engine, python) in enumerate(pythons.items()):
        progress(f"{engine}: starting", place / len(pythons))
        started = time.perf_counter()
        try:
            with _Contender(python, engine, folder, config, extras) as contender:
                contender.seconds([[11, 12, 13]], [0 if spec.pooling else 1], {"temperature": 0})
                rates: dict[str, Any] = {"first_token_seconds": round(time.perf_counter() - started, 1)}
                for index, (name, workload) in enumerate(workloads.items()):
                    progress(f"{engine}: {name}", (place + index / len(workloads)) / len(pythons))
                    rates[name] = _rates(contender, workload, spec.vocab_size, filters, runs)
            engines[engine] = rates
        except SetupError as error:
            if not engines:
                raise
            failures.append(str(error))
    hardware = measure(config)
    settled = {"dtype", "gpu_memory_utilization"} if config.device == "cuda" else {"dtype"}
    limits = {name: round(limit(workload, spec, config, hardware)) for name, workload in workloads.items()}
    return {
        "hardware": asdict(hardware),
        "settings": changed | config.model_dump(include=settled),
        "limits": limits,
        "engines": engines,
        "failures": failures,
    }


def _drafting(drafts: Drafts, spec: ModelSpec, config: EngineConfig, peers: dict[str, str]) -> dict[str, Any]:
    """Returns what a contender is told about drafts."""
    head = read_draft(drafts.head, spec) if drafts.head else spec.mtp_head
    if head is None or config.speculative_tokens == 0:
        raise SetupError("--acceptance needs a draft head: give --draft, or a model that has an MTP head")
    if config.load_format != "dummy":
        raise SetupError("--acceptance changes the tokens, so it needs random weights: --load-format dummy")
    if set(peers) - {"vllm"}:
        raise SetupError("of the peers, only vLLM can be timed with --acceptance")
    if peers and not config.speculative_tokens:
        raise SetupError("vLLM cannot choose how many drafts to make: give --speculative-tokens")
    return {
        "draft_method": head.method,
        "draft": str(drafts.head) if drafts.head else None,
        "speculative_tokens": config.speculative_tokens,
        "acceptance": drafts.acceptance,
    }


def _check_installed(peer: str, python: str) -> None:
    """Refuses a missing peer before anything is timed, which takes minutes."""
    code = f"from importlib.util import find_spec; raise SystemExit(not find_spec({peer!r}))"
    try:
        subprocess.run([python, "-P", "-c", code], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        remedy = "install it, or give --peer-python"
        raise SetupError(f"{python} is not a Python 3.11 or later with {peer}: {remedy}") from None


def _rates(
    contender: "_Contender", workload: Workload, vocab_size: int, filters: dict[str, Any], runs: int
) -> dict[str, float]:
    sampling = {"temperature": workload.temperature} | filters
    lengths = [output for _, output in workload.sizes]
    warm = workload.prompts("warm", vocab_size)  # an engine may compile for each length, and for each size of batch
    contender.seconds(warm[:32], [min(n, 8) for n in lengths[:32]], sampling)
    contender.seconds([prompt[:32] for prompt in warm], [math.ceil(n / 16) for n in lengths], sampling)
    each = []
    for run in range(runs):
        prompts = workload.prompts(run, vocab_size)
        if prefixes := workload.prefixes(prompts):
            contender.seconds(prefixes, [1] * len(prefixes), sampling)
        each.append(round(workload.counted / contender.seconds(prompts, lengths, sampling), 1))
    return {"median": statistics.median(each), "min": min(each), "max": max(each)}


class _Contender:
    def __init__(self, python: str, name: str, folder: Path, config: EngineConfig, extras: dict[str, Any]) -> None:
        self._name = name
        self._setup = [name, str(folder), config.model_dump() | extras]
        self._command = [python, "-P", str(Path(__file__).with_name("contender.py"))]

    def __enter__(self) -> "_Contender":
        self._log = tempfile.NamedTemporaryFile(
            "w+", errors="replace", prefix=f"{self._name}-", suffix=".log", delete=False
        )
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=self._log, text=True)
        print(json.dumps(self._setup), file=self._process.stdin)
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        with suppress(subprocess.TimeoutExpired, BrokenPipeError):
            self._process.communicate(timeout=10)  # its input ends, so it leaves
        self._process.kill()
        self._log.close()
        if failed is not SetupError:  # whose message names the log
            Path(self._log.name).unlink()

    def seconds(self, prompts: list[list[int]], lengths: list[int], sampling: dict[str, Any]) -> float:
        assert self._process.stdout
        with suppress(BrokenPipeError):  # it has died, and its log says why
            print(json.dumps([prompts, lengths, sampling]), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if "seconds=" in line:  # a script that wraps Python may print lines of its own
                return float(line.rpartition("=")[2])
        status = self._process.wait()
        self._log.seek(0)
        last = "".join(self._log.read().strip().splitlines()[-1:])
        raise SetupError(f"{self._name} ended with status {status}: {last} (its whole log is {self._log.name})")
