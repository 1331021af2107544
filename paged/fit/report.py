"""Chooses the forecasts that are worth showing, and writes them as a table or as JSON."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from paged_inference_engine import EngineConfig, SetupError
from paged_inference_engine.machine.host_memory import GIB
from paged_inference_engine.spec.model import ModelSpec

from .cards import GPUS, Gpu
from .forecast import Forecast, Start, forecast, rank_counts, settle_for_any_card

DEFAULT_STREAM_LEN = 4096


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    model: str
    generates: bool
    max_model_len: int
    stream_len: int
    forecasts: list[Forecast]


def make_report(
    model: str,
    spec: ModelSpec,
    config: EngineConfig,
    *,
    gpus: list[Gpu] | None,
    stream_len: int | None,
    draft: Path | None = None,
    standby: bool | None = False,
) -> Report:
    """Shows every --tp on the `gpus` that were named. With none, it shows the most useful ones on every kind."""
    max_model_len = settle_for_any_card(config, spec).max_model_len
    stream_len = stream_len or min(DEFAULT_STREAM_LEN, max_model_len)
    if stream_len > max_model_len:
        raise SetupError(f"--stream-len {stream_len} is above the context of {max_model_len} tokens")
    counts = rank_counts(config, spec)
    forecasts = []
    for gpu in gpus or GPUS:
        each = [
            forecast(config, spec, gpu, ranks=ranks, stream_len=stream_len, draft=draft, standby=standby)
            for ranks in counts
        ]
        forecasts += each if gpus else _most_useful(each, max_model_len)
    generates = spec.task == "generate"
    return Report(
        model=model, generates=generates, max_model_len=max_model_len, stream_len=stream_len, forecasts=forecasts
    )


def _most_useful(forecasts: list[Forecast], max_model_len: int) -> list[Forecast]:
    """Keeps those that start, up to the first that holds the whole context. If none starts, it keeps the last."""
    kept = []
    for each in forecasts:
        if each.start:
            kept.append(each)
            if each.start.context == max_model_len:
                break
    return kept or forecasts[-1:]


def print_json(report: Report) -> None:
    whole = {
        "model": report.model,
        "max_model_len": report.max_model_len,
        "stream_len": report.stream_len,
        "forecasts": [_as_json(each) for each in report.forecasts],
    }
    print(json.dumps(whole, indent=2))


def _as_json(forecast: Forecast) -> dict[str, object]:
    outcome = asdict(forecast.start) if forecast.start else {"refusal": forecast.refusal}
    return {
        "gpu": forecast.gpu.name,
        "memory_bytes": forecast.gpu.card.memory,
        "tensor_parallel_size": forecast.ranks,
        "fits": forecast.start is not None,
        **outcome,
    }


def print_table(report: Report) -> None:
    titles = ["--tp", "Fits", "Weights\nGiB", "KV\nGiB", "Context", "Streams"]
    titles += ["One\ntok/s", "All\ntok/s", "Prompt\ntok/s"] if report.generates else ["Prompt\ntok/s"]
    figures = [Column(title, justify="right") for title in titles]
    table = Table("GPU", *figures, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for each in report.forecasts:
        cells = ["yes", *_figures(each.start)] if each.start else ["no"]
        table.add_row(each.gpu.name, str(each.ranks), *cells)

    print(f"{report.model}, with a context of up to {report.max_model_len:,} tokens\n")
    Console(width=200).print(table)  # In a narrower terminal, lines wrap and no figure is cut short.
    print(f"\nGiB are for each card. Streams are the requests of {report.stream_len:,} tokens that can run at once.")
    limited = "one stream, all of them together, and prompts" if report.generates else "prompts"
    print(f"Rates are the hardware's upper limits for {limited}.")
    if drafting := [each.gpu.name for each in report.forecasts if each.start and each.start.draft_head]:
        cards = ", ".join(dict.fromkeys(drafting))
        print(f"The memory includes a draft head on: {cards}. Drafts can take replies past those limits.")
    if seeing := [each.gpu.name for each in report.forecasts if each.start and each.start.reads_images]:
        cards = ", ".join(dict.fromkeys(seeing))
        print(f"The memory includes the vision tower on: {cards}. --language-model-only leaves it out.")
    if standing_by := [each.gpu.name for each in report.forecasts if each.start and each.start.standby_bytes]:
        print(f"The memory includes a standby on: {', '.join(standing_by)}. --no-standby leaves it out.")
    if any(each.start and each.start.context < report.max_model_len for each in report.forecasts):
        print("For a longer context, lower --max-num-batched-tokens, raise --gpu-memory-utilization,")
        print("or give --kv-cache-dtype int8.")
    refused = [each for each in report.forecasts if each.refusal]
    if refused:
        print()
    for each in refused:
        print(f"{each.gpu.name} with --tp {each.ranks}: {each.refusal}")


def _figures(start: Start) -> list[str]:
    sizes = start.weight_bytes, start.pages * start.page_bytes
    counts = start.context, start.streams, start.one_stream_limit, start.all_streams_limit, start.prompt_limit
    return [f"{size / GIB:.1f}" for size in sizes] + [f"{count:,}" for count in counts if count is not None]
