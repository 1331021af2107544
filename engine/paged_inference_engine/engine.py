"""The step loop joins the scheduler, which works on the host, to the runner, which works on the device."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import NoReturn, Self

from .api import (
    SLEEP_TAGS,
    Adapter,
    EngineConfig,
    FirstNode,
    HostMemory,
    Info,
    Loan,
    OtherNodes,
    Request,
    SetupError,
    SleepLevel,
    SleepTag,
    Stats,
    Update,
)
from .api.errors import TooLittleMemory
from .families import read_spec
from .files.adapter import read_adapter_config
from .files.end_tokens import read_end_tokens
from .files.suppressed_tokens import read_suppressed_tokens
from .machine.computation import differences
from .machine.interrupts import holding_ctrl_c
from .run.chores import Chore
from .run.drafts.costs import step_costs
from .run.nodes import follow_first_node
from .run.regions import Borrowed
from .run.runner import Runner
from .run.warmup import rehearsals
from .schedule.drafting import DraftPolicy
from .schedule.plan import Plan
from .schedule.scheduler import Scheduler
from .start import choose, choose_setup, start_on_nodes, start_runner

log = logging.getLogger("paged.engine")

Adapters = Mapping[str, str | Path]  # These are PEFT folders, by the names that requests use.


class Engine:
    """Turns requests into updates, in tokens. Use it from one thread."""

    def __init__(self, runner: Runner) -> None:
        self.info: Info = runner.info
        self._runner = runner
        self._scheduler = Scheduler(
            runner.config,
            self.info,
            rule=runner.rule,
            finds_shared=runner.reads_shared,
            paces=runner.gains_by_pacing,
            drafting=runner.drafting,
            tower_cost=runner.tower_cost,
            adapters=runner.adapters,
        )
        self._in_flight = Plan()
        self._in_step = False
        self.sleeping: frozenset[SleepTag] = frozenset()  # These have been given back, and not yet woken.
        self.has_weights = True  # A sleep at level 2 drops them, and so does a load that fails.

    @staticmethod
    def check(
        model_dir: str | Path,
        config: EngineConfig | None = None,
        adapters: Adapters | None = None,
        draft: str | Path | None = None,
    ) -> bool:
        """Raises the `SetupError` that config.json and the settings already imply. Call it before fetching weights.

        Returns whether `load` would read the weights of the head in `draft`.
        """
        spec = read_spec(Path(model_dir))
        head = choose(spec, config or EngineConfig(), Path(draft) if draft else None).spec.draft
        read_end_tokens(Path(model_dir), spec.vocab_size)
        read_suppressed_tokens(Path(model_dir), spec.vocab_size)
        for folder in (adapters or {}).values():
            read_adapter_config(Path(folder))
        return head is not None and head.folder is not None

    @classmethod
    def load(
        cls,
        model_dir: str | Path,
        config: EngineConfig | None = None,
        adapters: Adapters | None = None,
        draft: str | Path | None = None,
        nodes: OtherNodes | None = None,
        *,
        standby: bool | None = False,
    ) -> Self:
        """Reads a Hugging Face model folder and warms up, or raises a `SetupError` that names the remedy.

        `draft` is the folder of a draft head, which takes the place of any that the model has built in. `nodes`
        links this machine to the others, if `config.nnodes` is above 1. `standby` keeps room on a GPU for an engine
        that borrows from this one. With None, it does so if the model can spare the room.
        """
        config = config or EngineConfig()
        if config.nnodes > 1 and not nodes:
            raise SetupError("only a server can span machines: give --nnodes to `paged serve` or `paged worker`")
        spec = read_spec(Path(model_dir))
        folders = {name: Path(folder) for name, folder in (adapters or {}).items()}
        head = Path(draft) if draft else None
        if nodes:
            runner = start_on_nodes(choose_setup(Path(model_dir), spec, config, adapters=folders, draft=head), nodes)
        else:
            runner = start_runner(Path(model_dir), spec, config, adapters=folders, draft=head, standby=standby)
        try:
            cls(runner)._prepare()  # This engine is thrown away, with its counters and cached blocks.
        except BaseException:
            runner.close()
            raise
        return cls(runner)

    @classmethod
    def borrow(cls, loan: Loan) -> Self:
        """Warms up on another engine's weights while that one serves. Run no step until `take_over`."""
        borrowed = Borrowed.of(loan)
        runner = Runner.start(borrowed.manifest.findings.setup, borrowed=borrowed)
        if runner.config.warmup:
            cls(runner)._warm_up()
        runner.regions.leave_scratch(borrowed.pool_descriptor)
        return cls(runner)

    def lend(self) -> Loan | None:
        """Returns a loan whose descriptors the caller must close, or None if no room was kept for a standby."""
        return self._runner.lend() if self._runner.config.has_standby else None

    def take_over(self, is_gone: Callable[[], bool] = lambda: True) -> None:
        """Empties a borrowed pool. Call it once no code of the engine that used the pool can run any more.

        `is_gone` tells whether that engine's process is gone too. Until then, steps only restore KV from host memory.
        """
        self._runner.take_over(is_gone)

    @staticmethod
    def follow(
        model_dir: Path, config: EngineConfig, adapters: Mapping[str, Path], draft: Path | None, first: FirstNode
    ) -> NoReturn:
        """Runs this machine's ranks of a model that node 0 loads, until `first` raises."""
        setup = choose_setup(model_dir, read_spec(model_dir), config, adapters=dict(adapters), draft=draft)
        follow_first_node(setup, first)

    def read_adapter(self, name: str, folder: str | Path) -> Adapter:
        """Reads a PEFT folder for requests to use, or raises `SetupError`. Any thread may call this, even in a step."""
        return self._runner.read_adapter(name, Path(folder))

    def use_host_memory(self, memory: HostMemory) -> None:
        """Writes cached pages through to host memory from now on, and reuses those that are there. Call it once."""
        if self._runner.config.nnodes > 1:
            raise SetupError("the ranks of several machines cannot share host memory")
        if self._scheduler.host:
            raise SetupError("this engine has its host memory already")
        if self._runner.config.enable_prefix_caching:
            self._scheduler.use_host_memory(self._runner.use_host_memory(memory))

    def prepare_host_memory(self, memory: HostMemory) -> None:
        """Maps the memory for a later `use_host_memory`, and begins to pin it. Another engine may still be using it."""
        if self._runner.config.enable_prefix_caching:
            self._runner.map_host_memory(memory)

    @property
    def is_pinning(self) -> bool:
        """Tells whether a GPU is still pinning host memory. Until that is done, some copies are slower."""
        return self._runner.is_pinning

    def reset_host_memory(self, stamp: int) -> None:
        """Empties its own segment, unless that was done for this stamp or a later one, even by an earlier engine."""
        if self._scheduler.host:
            self._scheduler.host.reset(stamp)

    def check_weights(self, model_dir: str | Path, *, may_free_pool: bool = False) -> None:
        """Raises the `SetupError` that `load_weights` would. It reads every tensor, and changes nothing.

        With `may_free_pool`, the engine must be idle, and gives up its prefix cache if the card has no other room.
        """
        self._check_config(Path(model_dir))
        chore = Chore(action="check weights", folder=Path(model_dir))
        if may_free_pool:
            self._require_idle()
            self._do_with_room(chore)
        else:
            self._do(chore)

    def load_weights(self, model_dir: str | Path | None = None) -> None:
        """Overwrites the weights with another checkpoint's, or by default with those that the engine was loaded from.

        It empties the prefix cache, and needs an idle engine. A `SetupError` may leave the engine without weights.
        """
        self._require_idle()
        if "weights" in self.sleeping and not self.has_weights:
            raise RuntimeError("a sleep at level 2 leaves no room for weights: first wake up the tag 'weights'")
        folder = None if model_dir is None else Path(model_dir)
        if folder:
            self._check_config(folder)
        self._scheduler.forget_contents()
        if self._scheduler.host:
            self._scheduler.host.clear()
        self.has_weights = False
        self._do_with_room(Chore(action="load weights", folder=folder))
        self.has_weights = True

    def sleep(self, level: SleepLevel = 1) -> None:
        """Gives the weights' and the pool's memory back to the GPU, and needs an idle engine. A CPU keeps both.

        Level 1 keeps the weights in host memory. After level 2, wake up and then call `load_weights`.
        """
        if level not in (1, 2):
            raise ValueError(f"level must be 1 or 2, and not {level!r}")
        if not self.info.can_sleep:
            raise SetupError("this engine cannot give its memory back: load it with enable_sleep_mode")
        self._require_idle()
        self._scheduler.forget_contents()
        self.sleeping = frozenset(SLEEP_TAGS)
        if level == 2 and self._runner.config.uses_regions:
            self.has_weights = False
        self._do(Chore(action="sleep", level=level))

    def wake_up(self, tags: Collection[SleepTag] | None = None) -> None:
        """Takes back the memory that the tags name, or all of it. Raises `SetupError` if the GPU has too little."""
        tags = SLEEP_TAGS if tags is None else tuple(tags)
        if not set(tags) <= set(SLEEP_TAGS):
            raise ValueError(f"tags must be a list of {' and '.join(SLEEP_TAGS)}, or of one of them")
        self._do(Chore(action="wake", tags=tags))
        self.sleeping -= set(tags)

    def force_acceptance(self, length: float) -> None:
        """Makes each step with enough drafts gain so many tokens on average. It is for timing random weights."""
        if self._runner.config.load_format != "dummy":
            raise SetupError("forcing acceptance changes the tokens, so it needs random weights: --load-format dummy")
        if not (self._runner.draft and 1 <= length <= 1 + self._runner.config.speculative_tokens):
            raise SetupError(f"an acceptance length of {length} is below 1, or needs more drafts than a head makes")
        self._runner.force_acceptance(length)

    def add(self, request: Request) -> None:
        """Queues a request, or raises `RequestError` if it can never be served."""
        if self.sleeping:
            raise RuntimeError(f"the model is asleep: call wake_up first, for {' and '.join(sorted(self.sleeping))}")
        if not self.has_weights:
            raise RuntimeError("the model's weights were dropped, and have not been read again: update them first")
        self._scheduler.add(request)

    def abort(self, request_id: str) -> None:
        """Drops a request and frees its blocks. It gets no more updates. An unknown id is ignored."""
        self._scheduler.abort(request_id)

    def reorder(self, request_ids: Iterable[str]) -> None:
        """Makes these waiting requests start in this order, after any waiting ones that are not named."""
        self._scheduler.reorder(request_ids)

    def stats(self) -> Stats:
        return self._scheduler.stats()

    @property
    def busy(self) -> bool:
        """Tells whether `step` has anything to do."""
        return self._scheduler.busy or bool(self._in_flight.spans)

    def step(self) -> list[Update]:
        """Starts the next step and returns the results of the one before, so that the device never waits for Python."""
        if self._in_step:
            raise RuntimeError(
                "an exception cut an earlier step short, which spoils the KV cache: load the model again"
            )
        self._in_step = True
        plan = self._scheduler.plan()
        self._runner.forward(plan)
        updates = self._scheduler.commit(self._in_flight, self._runner.wait())
        self._runner.sample(plan, self._scheduler.masks(plan, self._runner.drafts))
        self._in_flight = plan
        self._in_step = False
        return updates

    def run_until_done(self) -> dict[str, Update]:
        """Steps until idle, and returns each request's updates joined into one. Ctrl-C stops it between steps."""
        joined: dict[str, Update] = {}
        with holding_ctrl_c() as pressed:
            while self.busy and not pressed.is_set():
                for update in self.step():
                    joined[update.id] = _join(joined.get(update.id), update)
        return joined

    def close(self) -> None:
        """Ends the other tensor-parallel ranks and lets go of host memory, if there are any."""
        self._runner.close()

    def _check_config(self, folder: Path) -> None:
        setup = self._runner.setup
        if setup.config.nnodes > 1:
            raise SetupError("a model on several machines cannot take other weights: restart it on them")
        if differing := differences(setup.spec, read_spec(folder), setup.config):
            problem = f"its config.json describes another model than the one that is served, in: {', '.join(differing)}"
            raise SetupError(f"cannot take the weights in {folder}, since {problem}")

    def _require_idle(self) -> None:
        if self.busy:
            raise RuntimeError("the engine is busy: let its requests end or abort them, and step until it is idle")

    def _do_with_room(self, chore: Chore) -> None:
        """Tries again in the pool's memory if the card is full, as it is by default for a model with experts."""
        try:
            self._do(chore)
        except TooLittleMemory:
            if not self._runner.config.uses_regions or "kv_cache" in self.sleeping:
                raise
            self._scheduler.forget_contents()
            self.sleeping |= {"kv_cache"}
            self._do(Chore(action="free the pool"))
            try:
                self._do(chore)
            finally:
                self.wake_up(["kv_cache"])

    def _do(self, chore: Chore) -> None:
        with holding_ctrl_c():  # The ranks would otherwise fall out of step.
            self._runner.do(chore)

    def _prepare(self) -> None:
        """Warms up and times drafts, where either is wanted."""
        runner = self._runner
        if runner.config.warmup:
            self._warm_up()
        if runner.draft and not runner.draft.is_fixed:
            costs = step_costs(self, self._fix_draft_count, runner.draft, runner.config)
            runner.drafting = DraftPolicy(counts=runner.draft.counts, costs=costs)
        if runner.config.warmup or runner.draft:
            self._clear_pages()

    def _warm_up(self) -> None:
        """Runs every kind of step."""
        log.info("Warming up")
        self._runner.capture()
        for requests in rehearsals(self.info):
            for request in requests:
                self.add(request)
            self.run_until_done()

    def _fix_draft_count(self, count: int) -> None:
        self._scheduler.drafting = DraftPolicy(counts=(count,))

    def _clear_pages(self) -> None:
        """Leaves the pages as the next engine's new pool takes them to be."""
        clearing = self._scheduler.plan_clearing()
        self._runner.forward(clearing)
        self._runner.sample(clearing, {})
        self._runner.wait()


def _join(whole: Update | None, update: Update) -> Update:
    whole = whole or update._replace(tokens=[], logprobs=[])
    assert whole.logprobs is not None
    whole.tokens.extend(update.tokens)
    whole.logprobs.extend(update.logprobs or ())
    if update.finish:
        return whole._replace(
            logprobs=whole.logprobs or None,
            finish=update.finish,
            error=update.error,
            pooled=update.pooled,
            fault=update.fault,
        )
    return whole
