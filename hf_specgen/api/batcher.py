"""Continuous batching: requests wait in line, and join the running ones as soon as there is room."""

import copy
import sys
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from .. import engine
from ..core.stats import Round, Totals
from ..core.suffix_array import SuffixArray
from ..drafters.base import Drafter
from ..grammars import Grammars
from ..hf import generate_call
from ..hf.config import position_limit, text_config
from ..hf.placement import input_device
from ..hf.ranks import Ranks
from ..runner import Unsupported
from ..runner.flat_batch import FlatBatch
from ..runner.kv_pool import SPARE_SLOTS
from ..runner.prefix_cache import SHORTEST, PrefixCache, shared_length
from ..utils.machine import free_memory
from ..verifiers import Verifier
from ..verifiers.match import MatchVerifier
from .engines import check_verifier, open_engine
from .predictions import count_prediction

MEMORY_SHARE = 0.25  # of the free memory, for keys and values. The pool has gaps, and is copied as it grows
PREFIX_SHARE = 0.25  # of that, for the prefix caches
_ONE_ROW: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "pad_token_id": 0}
_ONE_ROW |= dict.fromkeys(("cache_implementation", "max_length"))


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    config: Any = None  # a `GenerationConfig` in place of the model's
    seed: int | None = None  # by default it is drawn from PyTorch's global generator
    prediction: SuffixArray | None = None
    user: Hashable = None  # each has tables and a prefix cache of its own
    wrap: Callable[[list[Any]], list[Any]] = list  # may add processors around those that `generate` makes
    arguments: dict[str, Any] = field(default_factory=dict)  # of `generate`, other than settings
    is_cancelled: bool = False  # any thread may set it
    # The batcher writes the rest.
    tokens: list[int] = field(default_factory=list, init=False)
    stats: Totals = field(default_factory=Totals, init=False)
    cached_tokens: int = field(default=0, init=False)
    start_time: float = field(default=-1, init=False)
    is_finished: bool = field(default=False, init=False)
    error: Exception | None = field(default=None, init=False)


class _Running(NamedTuple):
    sequence: engine.Sequence
    engine: engine.Engine


class Batcher:
    """One thread at a time may use it.

    Where a model takes no flat passes, each request gets an engine of its own, and they run one after the other.
    """

    def __init__(
        self,
        model: Any,
        drafter: Drafter[Any],
        *,
        most_running: int | None = None,
        cache_bytes: int | None = None,
        users: int = 1,
        verifier: Verifier | None = None,
    ) -> None:
        """Raises `Unsupported` if the model cannot speculate at all. The `users` share the prefix caches equally."""
        self._model, self._drafter, self._verifier = model, drafter, verifier or MatchVerifier()
        self._device, self._defaults = input_device(model), generate_call.without_defaults(model)
        if model.config.is_encoder_decoder:
            raise Unsupported("continuous batching needs a decoder-only model: call `generate` instead")
        if obstacle := drafter.runner_for(model).warm_up(timed=False):
            raise Unsupported(obstacle)
        self._shared: engine.Engine | None = None
        with suppress(Unsupported):
            self._shared = open_engine(model, drafter)
        batch, self._can_share = self._shared and self._shared.batch, self._shared is not None
        cache_bytes = Ranks.of(model).agree(cache_bytes or int(MEMORY_SHARE * free_memory(self._device)))
        token_bytes = sum(pool.slot_bytes for pool in batch.pools) if isinstance(batch, FlatBatch) else 0
        self._slots = int((1 - PREFIX_SHARE) * cache_bytes / token_bytes) if token_bytes else sys.maxsize
        # What a sequence needs beside its tokens, counted in tokens.
        self._overhead = SPARE_SLOTS + (batch.state_bytes // token_bytes if batch and token_bytes else 0)
        self._prefix_bytes = int(PREFIX_SHARE * cache_bytes / users)
        self.most_running = (most_running or (32 if self._device.type == "cpu" else 128)) if batch else 1
        self.longest_text = min(position_limit(model), self._slots - self._overhead)  # of a prompt and its answer
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, _Running] = {}
        self._prefixes: dict[Hashable, PrefixCache] = {}

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def answer_length(self, prompt: Sequence[int], wanted: int | None) -> int:
        """As many of the wanted tokens as fit after this prompt. If none do, it is 1, which `check` then refuses."""
        room = max(self.longest_text - len(prompt), 1)
        return min(wanted or room, room)

    def check(self, prompt: Sequence[int], max_new_tokens: int) -> None:
        """Raises `ValueError` for a request that could never run. Any thread may call it."""
        size = text_config(self._model).vocab_size
        if not len(prompt) or not 0 <= min(prompt) <= max(prompt) < size:
            raise ValueError(f"A prompt must be one or more token ids from 0 to {size - 1}.")
        if len(prompt) + max_new_tokens > self.longest_text:
            cause = "the model's context" if self.longest_text == position_limit(self._model) else "the KV cache"
            raise ValueError(
                f"A prompt of {len(prompt):,} tokens and an answer of {max_new_tokens:,} do not fit in {cause}, "
                f"which holds {self.longest_text:,}: shorten one of them."
            )

    def step(self) -> list[Request]:
        """One pass of the model. Returns the requests that have gained tokens or have finished."""
        changed = [request for request in [*self.running, *self.waiting] if request.is_cancelled]
        for request in changed:
            self._finish(request)
        changed += self._admit()
        if not self.running:
            return changed
        own = next(iter(self.running.values())).engine
        try:
            round_ = own.step()
        except Exception as error:  # such as a lack of memory. It belongs to no one request, and may spoil the cache
            failed = list(self.running)
            for request in failed:
                self._finish(request, error)
            if own is self._shared:
                own.close()
                self._shared = None
            return changed + failed
        return changed + self._record(round_)

    def close(self) -> None:
        for request in [*self.running, *self.waiting]:
            request.is_cancelled = True
            self._finish(request, store=False)
        if self._shared is not None:
            self._shared.close()
        self._prefixes = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _admit(self) -> list[Request]:
        """Room for a whole answer is set aside at once, so none ever has to pause. Returns the requests that fail."""
        failed, free = [], self._slots - sum(map(self._slots_for, self.running))
        for request in list(islice(self.waiting, self.most_running - len(self.running))):
            try:
                self.check(request.prompt, request.max_new_tokens)
                if (free := free - self._slots_for(request)) < 0:
                    break
                if not self._waits_for_prefix(request):
                    self.running[request] = self._start(request)
                    self.waiting.remove(request)
            except Exception as error:
                self._finish(request, error)
                failed.append(request)
        return failed

    def _slots_for(self, request: Request) -> int:
        return len(request.prompt) + request.max_new_tokens + self._overhead

    def _waits_for_prefix(self, request: Request) -> bool:
        """Whether another request is just reading a good part of this prompt."""
        readers = [other for other in self.running if other.user == request.user and not other.tokens]
        if not readers:
            return False
        prompt = np.array(request.prompt)
        shared = max(shared_length(prompt, np.array(other.prompt)) for other in readers)
        return shared >= self._prefixes[request.user].longest(request.prompt) + SHORTEST

    def _start(self, request: Request) -> _Running:
        ids = torch.tensor([request.prompt], device=self._device)
        config = request.config or self._model.generation_config
        config = config_with(config, **_ONE_ROW, max_new_tokens=request.max_new_tokens)
        arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "generation_config": config}
        arguments |= request.arguments
        call = generate_call.generate_through(lambda call: call.on(self._model), self._defaults, arguments)
        verifier, grammars = self._verifier.for_call(call, request.stats), Grammars(call)
        check_verifier(verifier, self._model, self._drafter)
        request.stats.lossless, generator = verifier.lossless, None
        if call.config.do_sample:
            seed = int(torch.randint(2**62, ())) if request.seed is None else request.seed
            generator = torch.Generator(self._device).manual_seed(seed)
        processors = request.wrap(grammars.processors_of(0))
        sampler = engine.Sampler(ids, call.criteria, processors, do_sample=call.config.do_sample, generator=generator)
        sequence = engine.Sequence(request.prompt, sampler, verifier, call.max_depth, prediction=request.prediction)
        sequence.constraints, sequence.user = grammars.constraints(sampler)[0], request.user
        sequence.prefixes = self._prefixes.setdefault(request.user, PrefixCache(self._prefix_bytes))
        if self._can_share and self._shared is None:  # a pass has failed
            self._shared = open_engine(self._model, self._drafter)
        own = self._shared or open_engine(self._model, self._drafter, call)
        if verifier.draft_sampling is not None and verifier.draft_sampling.needs_hidden_states:
            own.batch.capture_last_states()
        if own is not self._shared:
            own.batch.prefill()
        own.add(sequence)
        request.tokens, request.cached_tokens, request.start_time = (
            sequence.tokens,
            sequence.cached_tokens,
            perf_counter(),
        )
        return _Running(sequence, own)

    def _record(self, round_: Round) -> list[Request]:
        changed = []
        for request, (sequence, _) in list(self.running.items()):
            if (tokens := round_.tokens.get(sequence.key)) is not None:
                request.stats.tokens += len(tokens)
                request.stats.accepted += len(tokens) - 1
                request.stats.drafted += len(round_.trees[sequence.key]) - 1
            if sequence.finished:
                self._finish(request, sequence.error)
            if tokens or sequence.finished:
                changed.append(request)
        totals = Totals(passes=int(bool(round_.tokens)))
        totals.add_waits(round_.waits)
        self._drafter.count(totals)
        return changed

    def _finish(self, request: Request, error: Exception | None = None, store: bool = True) -> None:
        request.is_finished, request.error = True, error
        if request not in self.running:
            self.waiting.remove(request)
            return
        sequence, own = self.running.pop(request)
        if error is not None or not store:
            sequence.prefixes = None
        own.abort(sequence)
        if own is not self._shared:
            own.close()
        if request.prediction is not None:
            count_prediction(request.stats, request.prediction, request.tokens)
        self._drafter.count(request.stats)


def config_with(config: Any, **settings: Any) -> Any:
    """A copy. Transformers warns about settings that are passed beside a config."""
    config = copy.deepcopy(config)
    vars(config).update(settings)
    return config
