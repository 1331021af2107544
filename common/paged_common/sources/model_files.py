"""Turns the name of a model (a Hugging Face id, a path or an S3 URL) into one local folder in the usual layout.

Only files that the server reads are fetched.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from paged_inference_engine.api import SetupError
from paged_inference_engine.families import VISION_FAMILIES
from paged_inference_engine.families.tokenizer_repairs import TIKTOKEN_FAMILIES
from paged_inference_engine.files.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from paged_inference_engine.files.decision_head import HEAD_FILES
from paged_inference_engine.files.json_files import Json, read_json
from paged_inference_engine.files.processor import PROCESSOR_FILES
from paged_inference_engine.files.quantization import OWN_FILES
from paged_inference_engine.files.shards import INDEX, WEIGHTS, shard_names, two_sets_of_weights
from paged_inference_engine.files.task import MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS, list_modules

from .config_overrides import overridden
from .environment import read_variables
from .locations import Files, Source, cache_folder, one_folder, open_source
from .tiktoken_file import TIKTOKEN_FILE, as_tokenizer_json

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GENERATION_CONFIG = "generation_config.json"
CONFIG_FILES = ["config.json", GENERATION_CONFIG, *OWN_FILES, *HEAD_FILES]
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
PROCESSOR_TEMPLATE = "chat_template.json"
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", *TEMPLATE_FILES.values()]


@dataclass(frozen=True, slots=True)
class Variant:
    """Says how the files that are served differ from the model's latest ones."""

    revision: str | None = None  # Only a model on Hugging Face has any.
    tokenizer: str | None = None  # another model, to take the tokenizer and the chat template from
    tokenizer_revision: str | None = None
    config_overrides: Json | None = None
    generation_config: str | None = None  # another folder, to take generation_config.json from


AS_PUBLISHED = Variant()


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelVariables:
    """These variables have no prefix. They name the model when MODEL is not given."""

    s3_bucket: str = ""
    s3_key_checkpoint: str = ""
    s3_key_tokenizer: str = ""
    checkpoint_path: str = ""
    tokenizer_path: str = ""

    @classmethod
    def read(cls) -> Self:
        variables = read_variables()
        return cls(**{field.name: variables.get(field.name.upper(), "") for field in fields(cls)})

    def url(self, key: str) -> str:
        return f"s3://{self.s3_bucket}/{key.lstrip('/')}" if self.s3_bucket and key else ""


def model_name(model: str | None) -> str:
    """Returns what to call the model in replies and messages."""
    if model:
        return model
    named = ModelVariables.read()
    if bool(named.s3_bucket) != bool(named.s3_key_checkpoint):
        raise SetupError("S3_BUCKET and S3_KEY_CHECKPOINT go together: set both, or neither")
    return named.url(named.s3_key_checkpoint) or named.checkpoint_path or DEFAULT_MODEL


def fetch_model(model: str | None, *, weights: bool, variant: Variant = AS_PUBLISHED) -> Path:
    """Returns a folder with the model's config and tokenizer, and its weights if asked. Processes may call at once."""
    with storing(model_name(model)):
        return one_folder(model_files(model, weights=weights, variant=variant), "config.json")


def fetch_adapter(name: str, *, weights: bool) -> Path:
    """Returns a folder with a PEFT adapter's config, and its weights if asked."""
    wanted = [ADAPTER_CONFIG, ADAPTER_WEIGHTS] if weights else [ADAPTER_CONFIG]
    with storing(name):
        files = open_source(name, main=ADAPTER_WEIGHTS)(wanted)
        if missing := [file for file in wanted if file not in files]:
            raise SetupError(f"found no {missing[0]} at {name}: name an adapter that PEFT has saved as safetensors")
        return one_folder(files, ADAPTER_CONFIG)


def fetch_draft(name: str, *, weights: bool) -> Path:
    """Returns a folder with a draft head's config, and its weights if they are asked for and are safetensors."""
    with storing(name):
        source = open_source(name, main=WEIGHTS)
        files = source(["config.json", INDEX, WEIGHTS] if weights else ["config.json"])
        if "config.json" not in files:
            raise SetupError(f"found no config.json at {name}: --draft must name a draft head")
        if INDEX in files:
            files |= _weights(source, name)
        return one_folder(files, "config.json")


def model_files(model: str | None, *, weights: bool, variant: Variant = AS_PUBLISHED) -> Files:
    """Fetches the files, and says where each one is."""
    name = model_name(model)
    variables = ModelVariables() if model else ModelVariables.read()
    checkpoint = open_source(name, main=WEIGHTS, target=variables.checkpoint_path, revision=variant.revision)
    files, config_source = _configs_and_tokenizer(checkpoint, name, variables, variant)
    if "config.json" not in files:
        _refuse_adapter(checkpoint, name)
        raise SetupError(f"there is no config.json with {name}: name a model saved by Transformers' save_pretrained")
    if (variant.config_overrides or {}).get("runner") != "generate":
        files |= _sentence_transformers_files(config_source, name, weights)
    if variant.config_overrides:
        config = overridden(read_json(files["config.json"]), variant.config_overrides)
        files["config.json"] = _stored("config.json", config)
    if _reads_images(files["config.json"]):
        template = [] if variant.tokenizer else [PROCESSOR_TEMPLATE]  # It would hide the other tokenizer's.
        files |= config_source(["config.json", *PROCESSOR_FILES, *template]) | files
    if variant.generation_config:
        own = files.get(GENERATION_CONFIG, files["config.json"])
        files[GENERATION_CONFIG] = _generation_config_in(variant.generation_config, own=own)
    if weights:
        files |= _weights(checkpoint, name)
        files |= _head_weights(checkpoint, name, files)
    return files


def processor_template(folder: Path) -> str | None:
    """Returns the template in chat_template.json, if the model reads images. Its tokenizer's may not know of them."""
    if not (folder / PROCESSOR_TEMPLATE).exists() or not _reads_images(folder / "config.json"):
        return None
    template = read_json(folder / PROCESSOR_TEMPLATE).get("chat_template")
    return template if isinstance(template, str) else None


def _reads_images(config: Path) -> bool:
    return _model_type(config) in VISION_FAMILIES


def _model_type(config: Path) -> str:
    try:
        return str(read_json(config).get("model_type"))
    except SetupError:  # Whatever loads the model reports this, after any problem with its other files.
        return ""


def _configs_and_tokenizer(
    checkpoint: Source, name: str, variables: ModelVariables, variant: Variant
) -> tuple[Files, Source]:
    """Also returns the source that had config.json. For a bare weights file, that may be the tokenizer's."""
    if variant.tokenizer or variant.tokenizer_revision:
        tokenizer_name = variant.tokenizer or name
        target = ""
    else:
        tokenizer_name = variables.url(variables.s3_key_tokenizer) or variables.tokenizer_path
        target = variables.tokenizer_path
    if not tokenizer_name:
        return _with_tiktoken(checkpoint(CONFIG_FILES + TOKENIZER_FILES), checkpoint), checkpoint

    revision = variant.tokenizer_revision or (variant.revision if tokenizer_name == name else None)
    tokenizer = open_source(tokenizer_name, main="tokenizer.json", target=target, revision=revision)
    files = checkpoint(CONFIG_FILES)
    config_source = checkpoint if "config.json" in files else tokenizer
    # Another model's quantisation says nothing about a checkpoint that has its own config.json.
    borrowed = [file for file in CONFIG_FILES if file not in OWN_FILES or config_source is tokenizer]
    files |= tokenizer([file for file in borrowed + TOKENIZER_FILES if file not in files])
    files = _with_tiktoken(files, tokenizer)
    if "tokenizer.json" not in files:
        raise SetupError(f"there is no tokenizer.json at {tokenizer_name}: name that file or its folder")
    return files, config_source


def _with_tiktoken(files: Files, source: Source) -> Files:
    """Adds a tokenizer.json that is made from the source's tiktoken file, if the model has only that."""
    if "tokenizer.json" in files or "tokenizer_config.json" not in files:
        return files
    rules = TIKTOKEN_FAMILIES.get(_model_type(files["config.json"])) if "config.json" in files else None
    path = source(["tokenizer_config.json", TIKTOKEN_FILE]).get(TIKTOKEN_FILE) if rules else None
    if rules is None or path is None:
        return files
    text = as_tokenizer_json(path, rules, read_json(files["tokenizer_config.json"]))
    return files | {"tokenizer.json": _stored_text("tokenizer.json", text)}


@contextmanager
def storing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "make room or grant access there, or move the caches with XDG_CACHE_HOME"
        raise SetupError(f"cannot read or store the files of {name} ({error}): {remedy}") from error


def _stored(name: str, config: Json) -> Path:
    return _stored_text(name, json.dumps(config, indent=2))


def _stored_text(name: str, text: str) -> Path:
    """Writes a file into the cache. It appears whole or not at all, since other processes may be reading it."""
    folder = cache_folder("configs", text)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, name)
        draft.write_text(text, "utf-8")
        return draft.replace(folder / name)


def _generation_config_in(folder: str, *, own: Path) -> Path:
    """Returns the operator's file, joined with what the model's own file says about its tokens.

    That is no preference which another file could replace: the model was trained never to write a suppressed token.
    """
    path = Path(folder, GENERATION_CONFIG).absolute()
    if not path.is_file():
        raise SetupError(f"there is no {path}: --generation-config takes auto, vllm or a folder with that file")
    chosen = read_json(path)
    published = read_json(own)
    kept = {key: published[key] for key in ("suppress_tokens", "begin_suppress_tokens") if published.get(key)}
    if chosen.get("eos_token_id") is None and published.get("eos_token_id") is not None:
        kept["eos_token_id"] = published["eos_token_id"]
    return _stored(GENERATION_CONFIG, chosen | kept) if kept else path


def _weights(source: Source, name: str) -> Files:
    files = source([INDEX, WEIGHTS])  # If there are both, the engine checks that they hold the same weights.
    shards = shard_names(files.get(INDEX))
    if INDEX in files:
        files |= source(shards)
    missing = [shard for shard in shards if shard not in files]
    if not missing:
        return files
    if WEIGHTS in files:
        raise two_sets_of_weights(name)
    if INDEX in files:
        raise SetupError(f"found no {missing[0]} at {name}: copy the whole model")
    _refuse_adapter(source, name)  # Some adapters come with their base model's config.json.
    raise SetupError(f"found no {WEIGHTS} at {name}: check the name, or convert the weights to safetensors")


def _head_weights(source: Source, name: str, configs: Files) -> Files:
    wanted = [weights for config, weights in HEAD_FILES.items() if config in configs][:1]
    files = source(wanted) if wanted else {}
    if len(files) < len(wanted):
        raise SetupError(f"found no {wanted[0]} at {name}: copy the whole model")
    return files


def _sentence_transformers_files(source: Source, name: str, weights: bool) -> Files:
    """Fetches that library's settings, and those of each step after the transformer, which has a folder of its own."""
    files = source([MODULES, MODEL_SETTINGS, TRANSFORMER_SETTINGS])
    modules = list_modules(files[MODULES].parent) if MODULES in files else []
    wanted = [f"{folder}/config.json" for kind, folder in modules if kind != "Normalize"]
    wanted += [f"{folder}/{WEIGHTS}" for kind, folder in modules if kind == "Dense" and weights]
    if wanted:
        files |= source([MODULES, *wanted])  # A source looks beside and below the first name.
    if missing := [file for file in wanted if file not in files]:
        raise SetupError(f"found no {missing[0]} at {name}: copy the whole model, with its weights as safetensors")
    return files


def _refuse_adapter(source: Source, name: str) -> None:
    """Call this only for what is not a whole model, since a merged one may still have its adapter's files."""
    if not (config := source([ADAPTER_CONFIG]).get(ADAPTER_CONFIG)):
        return
    try:
        base = " ".join(json.loads(config.read_bytes())["base_model_name_or_path"].split())
    except (ValueError, LookupError, TypeError, AttributeError):
        base = ""
    target = f"its base model, {base}," if base else "its base model"
    raise SetupError(f"{name} is an adapter, not a whole model: serve {target} with --lora-modules NAME={name}")
