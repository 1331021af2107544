"""Decides what a start loads. It leaves out a draft head or a vision tower that it cannot use, and says so.

Neither changes what the model answers to text. So only a separate head that is faulty, or that does not fit the model,
makes a launch line fail.
"""

import gc
import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .api import EngineConfig, OtherNodes, SetupError
from .api.errors import DraftUnavailable, ImagesUnavailable, TooLittleMemory
from .families.drafts import read_draft
from .files.shards import shard_paths
from .machine.gpu import Card, usable_card
from .machine.settle import settle
from .machine.settled import Settled
from .machine.virtual_memory import DriverError
from .model.loader import Setup, has_mtp_tensors
from .run.budget import check_pool_size, forecast_context
from .run.runner import Runner
from .run.standby_room import with_standby
from .spec.model import ModelSpec
from .spec.model.drafts import DraftSpec

log = logging.getLogger("paged.engine")

LEAST_CONTEXT_SHARE = 2 / 3  # A head that nobody asked for must leave this much of the context that fits the card.


class Choice(NamedTuple):
    spec: ModelSpec  # Its `draft` is the head that will be loaded, if any will.
    config: Settled
    notices: list[str]  # Each says why a head, the tower or a standby was left out, or why there are fewer drafts.


def choose(
    spec: ModelSpec,
    config: EngineConfig,
    draft: Path | None = None,
    card: Card | None = None,
    *,
    standby: bool | None = False,
) -> Choice:
    """Settles the settings, with the head in the folder `draft`, or else the model's own. See `settle` for `card`.

    With `standby` None, a GPU keeps room for one if the model can spare it. It comes after the head and the tower.
    """
    choice = _choose_parts(spec, config, draft, card)
    if standby and config.tensor_parallel_size > 1:
        raise SetupError("--standby does not work with --tp: leave one of them out")
    if standby is False or choice.config.device != "cuda" or config.tensor_parallel_size > 1:
        return choice
    settled, notice = with_standby(choice.spec, choice.config, card, is_asked_for=bool(standby))
    return Choice(choice.spec, settled, [*choice.notices, notice] if notice else choice.notices)


def _choose_parts(spec: ModelSpec, config: EngineConfig, draft: Path | None, card: Card | None) -> Choice:
    plain = _checked_settings(config, spec, card)
    notices: list[str] = []
    if reason := _context_lost_to_tower(spec, plain, config, card):
        notices.append(_without_tower(reason))
        config = _for_text_only(config)
        plain = _checked_settings(config, spec, card)
    if config.speculative_tokens == 0 or spec.task != "generate":
        return Choice(spec, plain, notices)
    head = spec.mtp_head
    try:
        head = read_draft(draft, spec) if draft else head
    except DraftUnavailable as error:
        notices.append(f"Drafting with the model's own MTP head instead: {error}" if head else _without_head(error))
    if head is None:
        return Choice(spec, plain, notices)

    drafting = replace(spec, draft=_with_count(head, config.speculative_tokens))
    try:
        if head.outgrows_float16 and plain.dtype == "float16":
            raise DraftUnavailable(f"a {head.method} head overflows float16: use --dtype bfloat16")
        settled = _checked_settings(config, drafting, card)
        if settled.device == "cuda":
            _check_room(Choice(spec, plain, []), Choice(drafting, settled, []), config, card or usable_card(config))
    except (DraftUnavailable, TooLittleMemory) as error:
        return Choice(spec, plain, [*notices, _without_head(error)])
    if settled.speculative_tokens < (config.speculative_tokens or 0):
        notices.append(f"Lowering --speculative-tokens, since this {head.method} head makes at most {head.most_drafts}")
    return Choice(drafting, settled, notices)


def choose_setup(
    folder: Path,
    spec: ModelSpec,
    config: EngineConfig,
    *,
    adapters: dict[str, Path],
    draft: Path | None,
    standby: bool | None = False,
) -> Setup:
    """Decides all that can be decided before a weight is loaded. Each machine of a model does so for itself."""
    choice = choose(spec, config, draft, standby=standby)
    for notice in choice.notices:
        log.warning("%s", notice)
    if choice.spec.draft and config.load_format == "auto":
        try:
            _check_has_tensors(choice.spec.draft, folder, spec)
        except DraftUnavailable as error:
            log.warning("%s", _without_head(error))
            choice = choose(replace(spec, mtp_head=None), config, standby=standby)
    return Setup(folder, adapters, choice.spec, choice.config)


def start_on_nodes(setup: Setup, nodes: OtherNodes) -> Runner:
    """Loads the model in one try, since the other machines could not take part in a second."""
    try:
        return Runner.start(setup, nodes)
    except DraftUnavailable as error:
        raise SetupError(f"{error}; to start without the draft head, give --speculative-tokens 0") from error
    except ImagesUnavailable as error:
        raise SetupError(f"{error}; to start without the vision tower, give --language-model-only") from error


def start_runner(
    folder: Path,
    spec: ModelSpec,
    config: EngineConfig,
    *,
    adapters: dict[str, Path],
    draft: Path | None,
    standby: bool | None = False,
) -> Runner:
    """Loads the model. If that fails for the sake of a standby, the head or the tower, it loads it again without."""
    setup = choose_setup(folder, spec, config, adapters=adapters, draft=draft, standby=standby)
    try:
        return Runner.start(setup)
    except (DraftUnavailable, ImagesUnavailable, TooLittleMemory, DriverError) as error:
        if setup.config.has_standby and standby is None and isinstance(error, TooLittleMemory | DriverError):
            # A log record that held the error itself would keep the first try's weights alive.
            log.warning("Starting no standby, and loading the model again: %s", str(error))
            standby = False
        elif isinstance(error, DriverError):
            raise SetupError(f"{error}; try --no-standby and --no-enable-sleep-mode") from error
        elif setup.spec.draft and not isinstance(error, ImagesUnavailable):
            log.warning("%s", _without_head(error))
            spec = replace(spec, mtp_head=None)
            draft = None
        elif setup.config.tower_of(spec):
            log.warning("%s", _without_tower(str(error)))
            config = _for_text_only(config)
        else:
            raise
    gc.collect()  # This frees what the first try had loaded.
    return start_runner(folder, spec, config, adapters=adapters, draft=draft, standby=standby)


def _without_head(reason: Exception) -> str:
    return f"Loading the model without its draft head, which costs only speed: {reason}"


def _without_tower(reason: str) -> str:
    return f"Loading the model without its vision tower, so images will be refused: {reason}"


def _for_text_only(config: EngineConfig) -> EngineConfig:
    return config.model_copy(update={"language_model_only": True})


def _checked_settings(config: EngineConfig, spec: ModelSpec, card: Card | None) -> Settled:
    settled = settle(config, spec, card)
    check_pool_size(spec, settled)
    return settled


def _with_count(head: DraftSpec, count: int | None) -> DraftSpec:
    if count is None:
        return head
    return replace(head, counts=(min(count, head.most_drafts),), is_fixed=True)


def _check_room(plain: Choice, drafting: Choice, asked: EngineConfig, card: Card) -> None:
    """Goes by a forecast, so that a small card need not load the weights twice at every start."""
    without = forecast_context(plain.spec, plain.config, card.memory)
    with_head = forecast_context(drafting.spec, drafting.config, card.memory)
    loses_what_was_asked = with_head < without == asked.max_model_len
    head = drafting.spec.draft
    assert head
    was_asked_for = head.folder is not None or head.is_fixed
    least_context = 1 if was_asked_for else LEAST_CONTEXT_SHARE * without
    if loses_what_was_asked or with_head < min(least_context, without):
        raise TooLittleMemory(_less_context(with_head, without))


def _context_lost_to_tower(spec: ModelSpec, settled: Settled, asked: EngineConfig, card: Card | None) -> str | None:
    """Gives a reason to leave the tower out, if it would take all of the context, or any of a given --max-model-len."""
    if settled.device != "cuda" or not settled.tower_of(spec):
        return None
    memory = (card or usable_card(asked)).memory
    with_tower = forecast_context(spec, settled, memory)
    without = forecast_context(spec, settle(_for_text_only(asked), spec, card), memory)
    loses_everything = with_tower == 0 < without
    loses_what_was_asked = with_tower < without == asked.max_model_len
    return _less_context(with_tower, without) if loses_everything or loses_what_was_asked else None


def _less_context(with_it: int, without: int) -> str:
    problem = f"with it, the card's memory would hold {with_it} tokens of context, and not {without}"
    return f"{problem}; to keep it, give --max-model-len {with_it}" if with_it else problem


def _check_has_tensors(head: DraftSpec, folder: Path, spec: ModelSpec) -> None:
    """Some older heads have only pickled weights. Quantising tools often drop a built-in one's, and keep its key."""
    if head.folder:
        if not shard_paths(head.folder)[0].exists():
            raise DraftUnavailable(f"the head in {head.folder} has no weights in safetensors: convert them")
        return
    if not has_mtp_tensors(folder, spec):
        raise DraftUnavailable("config.json promises an MTP head, but the checkpoint lacks its tensors")
