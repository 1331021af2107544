"""Turns the name of a model (a Hugging Face id, a path or an S3 URL) into one local folder in the usual layout.

Only files that the server reads are fetched. The hub's and S3's clients are slow to import, so each loads on demand.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic_settings import BaseSettings, SettingsConfigDict

from paged_inference_engine.api import SetupError
from paged_inference_engine.files.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from paged_inference_engine.files.decision_head import HEAD_FILES
from paged_inference_engine.files.json_files import Json, read_json
from paged_inference_engine.files.quantization import OWN_FILES
from paged_inference_engine.files.shards import INDEX, WEIGHTS, shard_names
from paged_inference_engine.files.task import MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS, list_modules

from .config_overrides import overridden

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CONFIG_FILES = ["config.json", "generation_config.json", *OWN_FILES, *HEAD_FILES]
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", *TEMPLATE_FILES.values()]

Files = dict[str, Path]  # a file's usual name -> where it is
Source = Callable[[list[str]], Files]  # fetches those of the named files that it has


@dataclass(frozen=True, slots=True)
class Variant:
    """How the files that are served differ from the model's latest ones."""

    revision: str | None = None  # only a model on Hugging Face has any
    tokenizer: str | None = None  # another model, to take the tokenizer and the chat template from
    tokenizer_revision: str | None = None
    config_overrides: Json | None = None
    generation_config: str | None = None  # another folder, to take generation_config.json from


AS_PUBLISHED = Variant()


class ModelVariables(BaseSettings):
    """The unprefixed variables that name the model when MODEL is not given."""

    model_config = SettingsConfigDict(env_file=".env", env_file_encoding="utf-8-sig", extra="ignore")

    s3_bucket: str = ""
    s3_key_checkpoint: str = ""
    s3_key_tokenizer: str = ""
    checkpoint_path: str = ""
    tokenizer_path: str = ""

    def url(self, key: str) -> str:
        return f"s3://{self.s3_bucket}/{key.lstrip('/')}" if self.s3_bucket and key else ""


def model_name(model: str | None) -> str:
    """What to call the model in replies and messages."""
    if model:
        return model
    named = ModelVariables()
    if bool(named.s3_bucket) != bool(named.s3_key_checkpoint):
        raise SetupError("S3_BUCKET and S3_KEY_CHECKPOINT go together: set both, or neither")
    return named.url(named.s3_key_checkpoint) or named.checkpoint_path or DEFAULT_MODEL


def fetch_model(model: str | None, *, weights: bool, variant: Variant = AS_PUBLISHED) -> Path:
    """A folder with the model's config and tokenizer, and its weights if asked. Several processes may call at once."""
    with _storing(model_name(model)):
        return _one_folder(model_files(model, weights=weights, variant=variant), "config.json")


def fetch_adapter(name: str, *, weights: bool) -> Path:
    """A folder with a PEFT adapter's config, and its weights if asked."""
    wanted = [ADAPTER_CONFIG, ADAPTER_WEIGHTS] if weights else [ADAPTER_CONFIG]
    with _storing(name):
        files = _source(name, "", ADAPTER_WEIGHTS, None)(wanted)
        if missing := [file for file in wanted if file not in files]:
            raise SetupError(f"found no {missing[0]} at {name}: name an adapter that PEFT has saved as safetensors")
        return _one_folder(files, ADAPTER_CONFIG)


def model_files(model: str | None, *, weights: bool, variant: Variant = AS_PUBLISHED) -> Files:
    """Fetch the files, and say where each one is."""
    name = model_name(model)
    named = ModelVariables.model_construct() if model else ModelVariables()
    checkpoint = _source(name, named.checkpoint_path, WEIGHTS, variant.revision)
    if variant.tokenizer or variant.tokenizer_revision:
        tokenizer_name, target = variant.tokenizer or name, ""
    else:
        tokenizer_name, target = named.url(named.s3_key_tokenizer) or named.tokenizer_path, named.tokenizer_path
    if tokenizer_name:
        revision = variant.tokenizer_revision or (variant.revision if tokenizer_name == name else None)
        tokenizer = _source(tokenizer_name, target, "tokenizer.json", revision)
        files = checkpoint(CONFIG_FILES)
        describer = checkpoint if "config.json" in files else tokenizer
        files |= tokenizer([file for file in CONFIG_FILES + TOKENIZER_FILES if file not in files])
        if "tokenizer.json" not in files:
            raise SetupError(f"there is no tokenizer.json at {tokenizer_name}: name that file or its folder")
    else:
        files, describer = checkpoint(CONFIG_FILES + TOKENIZER_FILES), checkpoint
    if "config.json" not in files:
        _refuse_adapter(checkpoint, name)
        raise SetupError(f"there is no config.json with {name}: name a model saved by Transformers' save_pretrained")
    if (variant.config_overrides or {}).get("runner") != "generate":
        files |= _sentence_transformers_files(describer, name, weights)
    if variant.config_overrides:
        files["config.json"] = _stored_config(overridden(read_json(files["config.json"]), variant.config_overrides))
    if variant.generation_config:
        files["generation_config.json"] = _generation_config_in(variant.generation_config)
    return files | _weights(checkpoint, name) | _head_weights(checkpoint, name, files) if weights else files


@contextmanager
def _storing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "make room or grant access there, or move the caches with XDG_CACHE_HOME"
        raise SetupError(f"cannot read or store the files of {name} ({error}): {remedy}") from error


def _stored_config(config: Json) -> Path:
    """In the cache. It appears whole or not at all, since other processes may be reading it."""
    text = json.dumps(config, indent=2)
    folder = _cache_folder("configs", text)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "config.json")
        draft.write_text(text)
        return draft.replace(folder / "config.json")


def _generation_config_in(folder: str) -> Path:
    path = Path(folder, "generation_config.json").absolute()
    if not path.is_file():
        raise SetupError(f"there is no {path}: --generation-config takes auto, vllm or a folder with that file")
    return path


def _weights(source: Source, name: str) -> Files:
    files = source([INDEX])
    shards = shard_names(files.get(INDEX))
    files |= source(shards)
    if missing := [shard for shard in shards if shard not in files]:
        if INDEX not in files:
            _refuse_adapter(source, name)  # some come with their base model's config.json
        remedy = "copy the whole model" if INDEX in files else "check the name, or convert the weights to safetensors"
        raise SetupError(f"found no {missing[0]} at {name}: {remedy}")
    return files


def _head_weights(source: Source, name: str, configs: Files) -> Files:
    wanted = [weights for config, weights in HEAD_FILES.items() if config in configs][:1]
    files = source(wanted) if wanted else {}
    if len(files) < len(wanted):
        raise SetupError(f"found no {wanted[0]} at {name}: copy the whole model")
    return files


def _sentence_transformers_files(source: Source, name: str, weights: bool) -> Files:
    """Its settings, and those of each step after the transformer, which has a folder of its own."""
    files = source([MODULES, MODEL_SETTINGS, TRANSFORMER_SETTINGS])
    modules = list_modules(files[MODULES].parent) if MODULES in files else []
    wanted = [f"{folder}/config.json" for kind, folder in modules if kind != "Normalize"]
    wanted += [f"{folder}/{WEIGHTS}" for kind, folder in modules if kind == "Dense" and weights]
    if wanted:
        files |= source([MODULES, *wanted])  # a source looks beside and below the first
    if missing := [file for file in wanted if file not in files]:
        raise SetupError(f"found no {missing[0]} at {name}: copy the whole model, with its weights as safetensors")
    return files


def _refuse_adapter(source: Source, name: str) -> None:
    """Only for what is not a whole model: a merged one may still have its adapter's files beside it."""
    if not (config := source([ADAPTER_CONFIG]).get(ADAPTER_CONFIG)):
        return
    try:
        base = " ".join(json.loads(config.read_bytes())["base_model_name_or_path"].split())
    except (ValueError, LookupError, TypeError, AttributeError):
        base = ""
    target = f"its base model, {base}," if base else "its base model"
    raise SetupError(f"{name} is an adapter, not a whole model: serve {target} with --lora-modules NAME={name}")


def _source(name: str, target: str, main: str, revision: str | None) -> Source:
    """`target` is where files from S3 go, if not to the cache."""
    if name.endswith((".bin", ".pt", ".pth", ".gguf")):
        raise SetupError(f"{name} is not a safetensors file: convert the weights to safetensors")
    if name.startswith("s3://"):
        path = Path(target).expanduser() if target else _cache_folder("s3", name.rstrip("/"))
        return partial(_from_s3, name, path, main)
    path = Path(os.path.expanduser(name))  # noqa: PTH111  (Path's own raises for an unknown user)
    if path.exists():
        return partial(_from_disk, path, main)
    if target or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise SetupError(f"{name} does not exist: check the path")
    repo, _, pinned = name.partition("@")
    if pinned:
        raise SetupError(f"a model's name cannot hold its revision: give {repo} --revision {pinned}")
    return partial(_from_hub, name, revision)


def _locate(location: str, main: str, names: list[str]) -> dict[str, str]:
    """Where each file would be. A path or URL that ends in a file names `main`, and the others lie beside it."""
    folder, _, last = location.rpartition("/")
    if not last.endswith(Path(main).suffix):
        return {name: f"{location.rstrip('/')}/{name}" for name in names}
    return {name: location if name == main else f"{folder}/{name}" for name in names if name != INDEX}


def _from_disk(path: Path, main: str, names: list[str]) -> Files:
    files = _locate(f"{path.absolute()}{'/' * path.is_dir()}", main, names)
    return {name: Path(file) for name, file in files.items() if Path(file).is_file()}


def _from_s3(url: str, path: Path, main: str, names: list[str]) -> Files:
    from .s3 import download

    files = _locate(str(path.absolute()), main, names)
    download({source: Path(files[name]) for name, source in _locate(url, main, names).items() if name in files})
    return _from_disk(path, main, names)


def _from_hub(repo: str, revision: str | None, names: list[str]) -> Files:
    from .hub import download

    return _from_disk(download(repo, revision, names), WEIGHTS, names)


def _one_folder(files: Files, config: str) -> Path:
    """Their own folder if the files lie together under their usual names; otherwise a folder of links to them."""
    folder = files[config].parent
    together = all(path == folder / name for name, path in files.items())
    shadowed = WEIGHTS in files and INDEX not in files and (folder / INDEX).exists()  # the engine prefers an index
    if together and not shadowed:
        return folder
    folder = _cache_folder("links", repr(sorted(files.items())))
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / name).symlink_to(path)
    return folder


def _cache_folder(kind: str, key: str) -> Path:
    """Named by a hash, so that nothing in `key` can lead out of the cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "paged" / kind / hashlib.sha256(key.encode()).hexdigest()[:16]
