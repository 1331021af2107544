"""An engine whose every token can be checked: each is a letter, drawn from a hash of all that a resume must carry.

A prompt that starts with one of the words in `MISHAPS` makes the step that would compute its first token go wrong.
FAKE_STEP_SECONDS and FAKE_LOAD_SECONDS set how long a step and the load take, and FAKE_VOCAB_SIZE which tokens it
accepts. Its weights are one byte, the first letter of its alphabet: `a`, unless the folder says otherwise.
An adapter is another such byte. It writes its settings to FAKE_CONFIG_FILE.
With FAKE_NO_ROOM it lends nothing to a standby, and while FAKE_CROWDED_FILE exists it cannot borrow.
It sleeps as on a GPU, and cannot wake while FAKE_TRAINER_FILE exists. Other weights take FAKE_UPDATE_SECONDS to load,
and with FAKE_FULL_CARD they can be checked only in the pool's memory. With FAKE_SLOW_SLEEP_FILE a sleep is slow
and silent, and then makes that file.
If the folder is of a model that embeds or scores, its values are those of `summary`.
"""

import ctypes
import os
import pickle
import signal
import time
from itertools import count, islice
from pathlib import Path

from paged_inference_engine.api import (
    Adapter,
    Geometry,
    Info,
    Limits,
    Loan,
    Logprob,
    SetupError,
    Stats,
    StoreShape,
    Update,
)
from paged_inference_engine.api.errors import TooLittleMemory
from paged_inference_engine.files.task import read_task

BLOCK = 16
SEEDS = 8  # few enough that a test can try them all, when the frontend chose the seed


def _fault():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


MISHAPS = {
    b"crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
    b"fault": _fault,
    b"hang": lambda: ctypes.PyDLL(None).sleep(600),  # holds the GIL
    b"slow": lambda: time.sleep(4.5),  # longer than either side waits in silence
}


def letters(tokens, prompt_len, seed, alphabet="a"):
    """The tokens that follow `tokens`, without end."""
    state = prompt_len * SEEDS + (seed or 0) % SEEDS
    for position in count():
        token = tokens[position] if position < len(tokens) else ord(alphabet) + (state >> 16) % 26
        if position >= len(tokens):
            yield token
        state = (state * 1103515245 + token + 12345) % 2**31


def expected_text(prompt, length, seed=0, alphabet="a"):
    return bytes(islice(letters(prompt.encode(), len(prompt.encode()), seed, alphabet), length)).decode()


def summary(tokens, alphabet="a"):
    return [len(tokens), sum(tokens), tokens[-1], ord(alphabet)]


def _logprob(token, index, rivals):
    """Minus its position. Its rivals are itself and the next ids, each less likely by one."""
    return Logprob(-float(index), [(token + rank, -float(index + rank)) for rank in range(rivals)], rank=1)


def _alphabet_of(adapter_folder):
    return chr((adapter_folder / "adapter_model.safetensors").read_bytes()[-1])


def _weights_in(folder):
    alphabet = (folder / "model.safetensors").read_bytes()[-1:].decode()
    if not alphabet.isalpha():
        raise SetupError("these weights are not finite")
    return alphabet


class Sequence:
    def __init__(self, request, context, alphabet):
        self.request, self.length, sampling = request, len(request.tokens), request.sampling
        prompt_len = request.prompt_len or self.length
        self.limit = context if sampling.max_tokens is None else min(context, prompt_len + sampling.max_tokens)
        self.blocks = -(-self.limit // BLOCK)
        self.letters = letters(request.tokens, prompt_len, sampling.seed if sampling.temperature else 0, alphabet)
        self.scored = request.score_from or self.length  # the next position to score
        self.mishap = MISHAPS.get(bytes(token % 256 for token in request.tokens[:8]).split(b" ")[0])

    def step(self):
        id, sampling = self.request.id, self.request.sampling
        if self.mishap:
            self.mishap = self.mishap()
        if self.scored < len(self.request.tokens):
            index, tokens = self.scored, self.request.tokens[self.scored : self.scored + BLOCK]
            self.scored += len(tokens)
            logprobs = [_logprob(token, index + i, sampling.logprobs or 0) for i, token in enumerate(tokens)]
            return Update(id, index, tokens, logprobs, "length" if self.scored == self.limit else None)
        if self.length >= self.limit:
            return Update(id, self.length, [], None, "length")
        token, index = next(self.letters), self.length
        self.length += 1
        logprobs = None if sampling.logprobs is None else [_logprob(token, index, sampling.logprobs)]
        finish = "stop" if token in sampling.stop_token_ids else "length" if self.length == self.limit else None
        return Update(id, index, [token], logprobs, finish)


class Engine:
    def __init__(self, config, alphabets, task):
        self.alphabets, self.first_alphabet = alphabets, alphabets[None]
        self.sleeping, self.has_weights = frozenset(), True
        context, slots = config.max_model_len or 4096, config.max_num_seqs or 256
        self.free = self.total = config.num_blocks or int(4 * config.cpu_kv_share * slots * context // BLOCK)
        geometry = Geometry(block_size=BLOCK, page_bytes=1024, stores=(StoreShape(keeps="all", pages_per_block=1),))
        vocab_size = int(os.environ.get("FAKE_VOCAB_SIZE", 300))
        limits = Limits.of_pool(vocab_size=vocab_size, max_model_len=context, geometry=geometry, pages=self.total)
        adapters = {"adapters": tuple(alphabets)[1:], "max_lora_rank": config.max_lora_rank or 0}
        self.info = Info("cpu", "float32", limits, slots, (2,), 8192, task=task, **adapters)
        self.waiting, self.running, self.queried = {}, {}, 0
        self.seconds, self.due = float(os.environ.get("FAKE_STEP_SECONDS", 0.005)), 0.0

    @staticmethod
    def check(model_dir, config, adapters, draft):
        return draft is not None

    @classmethod
    def load(cls, model_dir, config, adapters, draft, nodes, standby):
        if record := os.environ.get("FAKE_CONFIG_FILE"):
            Path(record).write_text(config.model_dump_json(exclude_unset=True))
        time.sleep(float(os.environ.get("FAKE_LOAD_SECONDS", 0)))
        weights = b"" if config.load_format == "dummy" else (model_dir / "model.safetensors").read_bytes()
        adapted = {name: _alphabet_of(folder) for name, folder in adapters.items()}
        engine = cls(
            config, {None: weights[-1:].decode() or "a"} | adapted, "pooling" if read_task(model_dir) else "generate"
        )
        engine.lends = standby is not False and "FAKE_NO_ROOM" not in os.environ
        return engine

    def lend(self):
        """The whole engine lies in the memory that it lends."""
        if self.lends:
            memory = os.memfd_create("fake-weights")
            os.write(memory, pickle.dumps(self))
            return Loan(manifest=b"", descriptors=(memory,))

    @classmethod
    def borrow(cls, loan):
        if (crowded := os.environ.get("FAKE_CROWDED_FILE")) and Path(crowded).exists():
            raise SetupError("too little memory on cuda")
        return pickle.loads(os.pread(loan.descriptors[0], 2**20, 0))

    def take_over(self, is_gone):
        while not is_gone():
            time.sleep(0.01)

    @property
    def busy(self):
        return bool(self.waiting or self.running)

    def read_adapter(self, name, folder):
        if not self.info.max_lora_rank:
            raise SetupError("no room was kept: start with --max-lora-rank")
        time.sleep(float(os.environ.get("FAKE_ADAPTER_SECONDS", 0)))
        return Adapter(name=name, made_for=self.info, weights=_alphabet_of(folder))

    def use_host_memory(self, memory):
        """It has no KV, but writes something, so that a test can see whether the memory is kept."""
        with memory.own.open("r+b") as segment:
            segment.write(b"written")

    is_pinning = False

    def prepare_host_memory(self, memory):
        pass

    def reset_host_memory(self, stamp):
        pass

    def check_weights(self, folder, may_free_pool):
        if os.environ.get("FAKE_FULL_CARD") and not may_free_pool:
            raise TooLittleMemory("no room to read them")
        assert not (may_free_pool and self.busy)
        _weights_in(folder)

    def load_weights(self, folder):
        assert not self.busy and (self.has_weights or "weights" not in self.sleeping)
        time.sleep(float(os.environ.get("FAKE_UPDATE_SECONDS", 0)))
        self.alphabets[None] = _weights_in(folder) if folder else self.first_alphabet
        self.has_weights = True

    def sleep(self, level):
        assert not self.busy
        if record := os.environ.get("FAKE_SLOW_SLEEP_FILE"):
            ctypes.PyDLL(None).sleep(4)  # It holds the GIL for longer than a frontend waits in silence.
            Path(record).touch()
        self.sleeping = frozenset({"weights", "kv_cache"})
        self.has_weights = self.has_weights and level == 1

    def wake_up(self, tags):
        if (trainer := os.environ.get("FAKE_TRAINER_FILE")) and Path(trainer).exists():
            raise SetupError("the GPU has too little free memory")
        self.sleeping -= set(tags)

    def alphabet_for(self, request):
        return request.adapter.weights if isinstance(request.adapter, Adapter) else self.alphabets[request.adapter]

    def add(self, request):
        assert self.has_weights and not self.sleeping
        self.info.limits.check(request.tokens, request.sampling)
        self.waiting[request.id] = Sequence(request, self.info.limits.context, self.alphabet_for(request))

    def abort(self, id):
        self.waiting.pop(id, None)
        if seq := self.running.pop(id, None):
            self.free += seq.blocks

    def reorder(self, ids):
        for id in ids:
            self.waiting[id] = self.waiting.pop(id)

    def step(self):
        time.sleep(max(0.0, self.due - time.monotonic()))
        self.due = max(self.due + self.seconds, time.monotonic())
        updates = []
        while self.waiting and len(self.running) < self.info.max_num_seqs:
            id, seq = next(iter(self.waiting.items()))
            if seq.blocks > self.free:
                break
            self.running[id] = self.waiting.pop(id)
            self.free -= seq.blocks
            self.queried += seq.length
            updates.append(Update(id, seq.scored, []))
        updates += [seq.step() for seq in self.running.values()]
        for index, update in enumerate(updates):
            if update.finish:
                if (request := self.running[update.id].request).pooling:
                    updates[index] = update._replace(pooled=summary(request.tokens, self.alphabet_for(request)))
                self.abort(update.id)
        return updates

    def stats(self):
        return Stats(self.free, self.total, len(self.waiting), len(self.running), prefix_query_tokens=self.queried)

    def close(self):
        pass
