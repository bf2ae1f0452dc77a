"""Runs plain and speculative decoding one after the other, and records when each token arrives."""

import random
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import zip_longest
from time import perf_counter
from typing import Any

import torch
from limits import Settings
from methods import DEVICE, METHODS, TOKENIZER, warm_drafter
from results import PLAIN, Answer, Comparison, Outcome, Round
from token_text import labels, pieces, token_bytes

REFRESH_SECONDS = 0.25
_worker = ThreadPoolExecutor(1)  # one thread, so that calls never share cores, even while a stopped call is ending


class Stopped(Exception):
    pass


@dataclass
class Recording:
    """The streamer of one `generate` call."""

    title: str
    max_new_tokens: int
    stop: threading.Event
    arrivals: list[tuple[int, float]] = field(default_factory=list)  # (token, time)
    has_prompt: bool = False
    finished: bool = False

    def put(self, value: torch.Tensor) -> None:
        if self.stop.is_set():
            raise Stopped
        if self.has_prompt:
            self.arrivals.append((int(value), perf_counter()))
        self.has_prompt = True

    def end(self) -> None:
        self.finished = True

    @property
    def tokens(self) -> list[int]:
        return [token for token, _ in self.arrivals]

    def answer(self, drafted: Sequence[bool] = ()) -> Answer:
        finished, arrivals = self.finished, self.arrivals.copy()  # the worker may still be adding tokens
        tokens, times = [token for token, _ in arrivals], [time for _, time in arrivals]
        rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0
        hit_limit = len(tokens) == self.max_new_tokens and tokens[-1] != TOKENIZER.eos_token_id
        marked = list(zip_longest(pieces(TOKENIZER, tokens), drafted, fillvalue=False))
        return Answer(self.title, marked, rate, finished, hit_limit)


def run_comparison(prompt: list[int], settings: Settings) -> Generator[Comparison, None, None]:
    """Yields the comparison's state at intervals while it runs. Closing the generator stops it."""
    stop = threading.Event()
    plain, fast = (Recording(title, settings.max_new_tokens, stop) for title in (PLAIN, settings.method))
    job = _worker.submit(_generate_both, prompt, settings, plain, fast)
    try:
        while not job.done():
            yield Comparison(plain.answer(), fast.answer())
            wait([job], REFRESH_SECONDS)
        speculation = job.result()
    finally:
        stop.set()
        job.cancel()
    rounds = list(_rounds(speculation))
    drafted = [mark for one in rounds for mark in [True] * one.accepted + [False]]
    outcome = Outcome(rounds, plain.tokens == fast.tokens, speculation.lossless, speculation.fallback)
    yield Comparison(plain.answer(), fast.answer(drafted), outcome)


def prepare(name: str) -> None:
    """Compiles kernels before the first visitor has to wait for them."""
    _worker.submit(warm_drafter, name, None).result()


def _generate_both(prompt: list[int], settings: Settings, plain: Recording, fast: Recording) -> Any:
    method, drafter = METHODS[settings.method], warm_drafter(settings.method, settings.budget)
    ids, seed = torch.tensor([prompt], device=DEVICE), random.getrandbits(32)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": settings.max_new_tokens, "do_sample": False}
    if settings.temperature > 0.01:
        options |= {"do_sample": True, "temperature": settings.temperature}

    def generate(**extra: Any) -> Any:
        torch.manual_seed(seed)  # the same for both, so that sampled texts are equal too
        return method.model.generate(ids, **options, **extra, return_dict_in_generate=True)

    generate(streamer=plain)
    known = {"prediction": settings.prediction, "tokenizer": TOKENIZER}
    return generate(streamer=fast, assistant_model=drafter, verifier=method.verifier, **known).speculation


def _rounds(speculation: Any) -> Iterator[Round]:
    text = b""  # up to the root of the round's tree
    for one in speculation.rounds:
        tree, path = one.trees[0], one.paths[0]
        tokens, parents = token_bytes(TOKENIZER, [*tree.tokens, one.tokens[0][-1]]), [*tree.parents, path[-1]]
        yield Round(labels(text, tokens, parents), parents, path)
        text += b"".join(tokens[node] for node in path)
