"""The two commands, and their tables."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter, validators
from pydantic import TypeAdapter, ValidationError
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from paged_inference_engine import EngineConfig, SetupError

from .head_shapes import HEAD_SHAPES, write_head_shape
from .shapes import SHAPES, folder_for_config, mtp_keys, write_shape
from .workloads import WORKLOADS

Uncached = Literal["single", "batch16", "batch64", "mixed", "prefill", "long", "short", "short16", "long32k"]
Name = Literal[Uncached, "deep", "agents", "embed"]
POSITIVE = Parameter(validator=validators.Number(gt=0))
app = App(name="bench")


@app.command
def engine(
    model: str = "qwen3-0.6b",
    *,
    workload: list[Name] | None = None,
    peer: list[Literal["vllm", "sglang", "transformers"]] | None = None,
    peer_python: str = sys.executable,
    peer_options: str = "{}",
    runs: Annotated[int, POSITIVE] = 3,
    top_k: Annotated[int, POSITIVE] | None = None,
    top_p: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=1))] | None = None,
    acceptance: Annotated[float, Parameter(validator=validators.Number(gte=1))] | None = None,
    draft: str | None = None,
    kv_offloading_size: Annotated[float, POSITIVE] | None = None,
    json: bool = False,
    config: Annotated[EngineConfig | None, Parameter(name="*")] = None,
) -> None:
    """Time the engine in process, in tokens per second.

    Parameters
    ----------
    model: Any model. Or, with random weights, the path of a config.json or one of these shapes: qwen3-0.6b,
        llama-3.2-1b, llama-3.1-8b, llama-3.1-8b-int4, qwen3-8b, qwen3-32b-int4, qwen3-30b-a3b, qwen3.5-9b,
        qwen3.5-27b-fp8, qwen3.5-35b-a3b-fp8, gpt-oss-20b, gpt-oss-120b, gemma-4-26b-a4b, gemma-4-31b,
        glm-4.7-flash, nemotron-3-nano, qwen3-embedding-0.6b.
    workload: Default: the first four on a GPU, short and short16 on a CPU, and embed for a model that embeds.
    peer: Another engine to time in the same run, with its own defaults. It shares the dtype, sampling and
        context; vLLM and SGLang also the quantization and --tensor-parallel-size.
    peer_python: The Python that has the peers installed.
    peer_options: A JSON object of more keywords for vLLM's LLM. Its speculative_config adds to that of --acceptance.
    runs: How often to run each workload. The median is shown.
    top_k: Sample with this top-k.
    top_p: Sample with this top-p.
    acceptance: Draft with a head of random weights, and force a step to gain so many tokens on average. 1 is a head
        that is always wrong. Without this, no engine drafts.
    draft: The separate head for --acceptance, the path of its config.json, or one of these shapes: qwen3-8b-dflash,
        gpt-oss-20b-eagle3, gemma-4-31b-assistant. Default: the model's own MTP head.
    kv_offloading_size: Have our engine write its prefix cache to so many GiB of host memory, as a server does.
    json: Print JSON instead of a table.
    """
    from paged_common.sources.model_files import fetch_draft, fetch_model

    from .engine import Drafts, compare

    try:
        options = TypeAdapter(dict[str, Any]).validate_json(peer_options)
    except ValidationError:
        raise SetupError("--peer-options must be a JSON object") from None
    config = config or EngineConfig()
    if model in SHAPES or Path(model).is_file():
        with_head = mtp_keys(model) if acceptance and not draft else {}
        folder = write_shape(model, **with_head) if model in SHAPES else folder_for_config(Path(model))
        config = config.model_copy(update={"load_format": "dummy"})
    else:
        folder = fetch_model(model, weights=config.load_format != "dummy")
    if draft and not acceptance:
        raise SetupError("--draft needs --acceptance, since random prompts say nothing about a head")
    head = None
    if draft in HEAD_SHAPES:
        head = write_head_shape(draft)
    elif draft:
        head = folder_for_config(Path(draft)) if Path(draft).is_file() else fetch_draft(draft, weights=False)
    drafts = Drafts(acceptance=acceptance, head=head) if acceptance else None
    filters = {name: value for name, value in (("top_k", top_k), ("top_p", top_p)) if value}
    with _progress() as progress:
        peers: dict[str, str] = dict.fromkeys(peer or (), peer_python)
        report = compare(
            folder,
            config,
            names=list(workload or ()),
            peers=peers,
            filters=filters,
            runs=runs,
            progress=progress,
            drafts=drafts,
            vllm_options=options,
            host_gib=kv_offloading_size,
        )
    if json:
        Console().print_json(data={"model": model} | report, indent=None)
    else:
        _print_engines(model, report)
    if report["failures"]:
        raise SetupError("; ".join(report["failures"]))


def _print_engines(model: str, report: dict[str, Any]) -> None:
    names = list(report["engines"])
    ours, *others = report["engines"].values()
    table = Table("tokens/s", *names, *(f"vs {name}" for name in names[1:]), "of the limit")
    for name, limit in report["limits"].items():
        rate = ours[name]["median"]
        theirs = [other[name]["median"] for other in others]
        ratios = [f"{rate / other:.2f}x" for other in theirs]
        table.add_row(name, *(f"{each:,.0f}" for each in (rate, *theirs)), *ratios, f"{rate / limit:.0%}")
    table.add_row("start to first token", *(f"{each['first_token_seconds']} s" for each in (ours, *others)))
    settings = ", ".join(f"{name}={value}" for name, value in report["settings"].items())
    hardware = report["hardware"]
    rates = f"{hardware['bytes_per_second'] / 1e12:.2f} TB/s and {hardware['flops'] / 1e12:.3g} TFLOP/s"
    Console(markup=False).print(f"{model} on {hardware['name']}, measured at {rates}; {settings}", table)


@app.command
def http(
    url: str = "http://127.0.0.1:8000",
    *,
    workload: Literal[Uncached, "chats"] = "short16",
    requests: Annotated[int, POSITIVE] | None = None,
    concurrency: Annotated[int, POSITIVE] | None = None,
    rate: Annotated[float, POSITIVE] | None = None,
    token_ids: Annotated[int, Parameter(validator=validators.Number(gt=10))] = 30000,
    model: str | None = None,
    api_key: Annotated[str | None, Parameter(env_var="PAGED_API_KEY")] = None,
    json: bool = False,
) -> None:
    """Stream completions from an OpenAI-compatible server, and report throughput and latency.

    Parameters
    ----------
    url: The server, with or without /v1.
    workload: The sizes of the prompts and replies. In chats, each request adds a turn to the three before it at most.
    requests: How many to send. Default: as many as the workload has.
    concurrency: The most that are open at once. Default: all.
    rate: Mean requests per second, which arrive at random times. Default: all at once.
    token_ids: Prompts are random token ids below this. Lower it for a smaller vocabulary.
    model: Default: the first that the server lists.
    api_key: Sent as a bearer token.
    json: Print JSON instead of a table.
    """
    import uvloop

    from paged_common.settings import several

    from .load import drive

    try:
        api_key = next(iter(several(api_key)), None)
    except ValueError as error:
        raise SetupError(f"--api-key cannot be that: {error}") from None
    chosen = WORKLOADS[workload]
    sizes = [chosen.sizes[n % len(chosen.sizes)] for n in range(requests or len(chosen.sizes))]
    with _progress() as progress:
        report = uvloop.run(
            drive(url, model, api_key, replace(chosen, sizes=sizes), token_ids, concurrency, rate, progress)
        )
    if json:
        return Console().print_json(data=report, indent=None)
    table = Table(show_header=False)
    for name, value in report.items():
        shown = ", ".join(f"{key} {part}" for key, part in value.items()) if isinstance(value, dict) else str(value)
        table.add_row(name.replace("_", " "), shown)
    Console(markup=False).print(table)


@contextmanager
def _progress() -> Iterator[Callable[[str, float], None]]:
    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("", total=1)
        yield lambda caption, done: bar.update(task, description=caption, completed=done)
