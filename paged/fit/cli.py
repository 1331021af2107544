"""Reads the command's line, which may be any that serves one model, and fetches that model's small files."""

import os
import sys
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError
from pydantic.fields import FieldInfo

from paged_common.settings import EngineSettings, ServeSettings, bad_value
from paged_common.sources.model_files import fetch_draft, fetch_model, model_name
from paged_inference_engine import SetupError
from paged_inference_engine.families import read_spec
from paged_inference_engine.files.json_files import read_json

from ..bench.shapes import folder_for_config
from ..commands import Unparsed
from ..from_vllm.line import Line, translate
from ..from_vllm.parser import Parser

# The help lists these flags of `paged serve`, since they change the answer.
SHOWN_SETTINGS = (
    "quantization",
    "kv_cache_dtype",
    "dtype",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "num_blocks",
    "block_size",
    "draft",
    "speculative_tokens",
    "standby",
    "revision",
)
TP_HELP = "GPUs that share the model. Default: each number up to 8 that divides the model is tried."


class FitFlags(BaseModel):
    """The flags that only `paged fit` has. They are not settings, so they have no variables."""

    gpu: str | None = Field(None, description="A card, such as H100, to show every --tp for. Default: common cards.")
    stream_len: int | None = Field(
        None, ge=2, description="Tokens in each stream, prompt plus reply. Default: 4096, or the context if shorter."
    )
    as_json: bool = Field(False, description="Print JSON instead of a table.", alias="json")


def fit(*arguments: Unparsed) -> None:
    line = _read_line(list(arguments))
    try:
        flags = FitFlags(**line.settings)
    except ValidationError as errors:
        raise SetupError(bad_value(errors)) from None
    settings = _only_model(ServeSettings(**line.settings))
    os.environ.update(line.variables)
    for notice in line.notices:
        print(notice, file=sys.stderr)
    if settings.adapters or settings.engine_config.max_lora_rank:
        print("Ignoring --lora-modules and --max-lora-rank: the memory of adapters is not counted", file=sys.stderr)

    from .cards import gpus_named  # These load torch, which the help and a bad line need not wait for.
    from .report import make_report, print_json, print_table

    gpus = None if flags.gpu is None else gpus_named(flags.gpu)
    spec = read_spec(_small_files(settings))
    draft = fetch_draft(settings.draft, weights=False) if settings.draft else None
    report = make_report(
        model_name(settings.model),
        spec,
        settings.engine_config,
        gpus=gpus,
        stream_len=flags.stream_len,
        draft=draft,
        standby=settings.standby,
    )
    if flags.as_json:
        print_json(report)
    else:
        print_table(report)


def _read_line(arguments: list[str]) -> Line:
    own = {field.alias or name: field for name, field in FitFlags.model_fields.items()}
    serving = ServeSettings.model_fields
    shown = own | {"tensor_parallel_size": FieldInfo(default=None, description=TP_HELP)}
    shown |= {name: serving[name] for name in SHOWN_SETTINGS}
    parser = Parser("fit", fields=own | serving, shown=shown)
    parser.description = (
        "MODEL is a Hugging Face id, a folder, s3://bucket/prefix or a config.json. "
        "The other flags of `paged serve` are taken too."
    )
    parser.usage = "%(prog)s [MODEL] [FLAGS]"
    parser.epilog = "docs/fit.md explains the figures."
    return translate(parser.read(arguments), own | serving)


def _only_model(settings: ServeSettings) -> ServeSettings:
    first, *others = settings.each_model()
    if others:
        raise SetupError("`paged fit` takes one model at a time, and a list of several is given: run it for each")
    return first


def _small_files(settings: EngineSettings) -> Path:
    """Returns a folder with the model's config. A file that is named config.json counts with the files beside it."""
    model = settings.model
    if model and model.endswith(".json") and not Path(model).is_dir():
        if model.startswith("s3://"):
            raise SetupError(f"{model} names a file: give the prefix that it lies under")
        file = Path(model)
        read_json(file)  # An error then names this file, and not its copy.
        model = str(file.parent if file.name == "config.json" else folder_for_config(file))
    return fetch_model(model, weights=False, variant=settings.variant)
