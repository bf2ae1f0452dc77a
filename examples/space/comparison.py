"""Runs plain and speculative decoding one after the other, and records when each token arrives."""

import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch
from methods import DEVICE, METHODS, TOKENIZER, warm_drafter

MOST_CHARACTERS, MOST_PROMPT_TOKENS, MOST_NEW_TOKENS = 1000, 400, 128
REFRESH_SECONDS = 0.25
_worker = ThreadPoolExecutor(1)  # one thread, so that calls never share cores, even while a stopped call is ending


class Stopped(Exception):
    pass


@dataclass
class Recording:
    """The streamer of one `generate` call, which records its tokens and passes."""

    stop: threading.Event
    tokens: list[tuple[int, int, float]] = field(default_factory=list)  # (token, pass number, time)
    passes: int = 0
    finished: bool = False

    def put(self, value: torch.Tensor) -> None:
        if self.stop.is_set():
            raise Stopped
        if self.passes:  # the first call, before any pass, holds the prompt
            self.tokens.append((int(value), self.passes, perf_counter()))

    def end(self) -> None:
        self.finished = True

    def count_pass(self, *_: Any) -> None:
        self.passes += 1

    @property
    def ids(self) -> list[int]:
        return [token for token, _, _ in self.tokens]

    @property
    def rate(self) -> float:
        """Tokens per second after the first."""
        times = [time for _, _, time in self.tokens]
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0

    def pieces(self) -> Iterator[tuple[str, bool]]:
        """Each token's text, and whether it was drafted. All tokens of a pass but the last are accepted drafts."""
        waiting: list[int] = []
        for (token, own, _), (_, following, _) in pairwise([*self.tokens, (0, 0, 0.0)]):
            waiting.append(token)
            text = TOKENIZER.decode(waiting, skip_special_tokens=True)
            if following and text.endswith("\ufffd"):  # a character can span several tokens
                text = ""
            else:
                waiting = []
            yield text, own == following


@dataclass
class Comparison:
    plain: Recording
    fast: Recording
    speculation: Any = None  # once both have finished


def encode(prompt: str) -> Any:
    if not prompt.strip():
        raise ValueError("The prompt is empty: type a question, or pick an example.")
    if len(prompt) > MOST_CHARACTERS:
        raise ValueError(f"The prompt has {len(prompt):,} characters: shorten it to {MOST_CHARACTERS:,}.")
    messages = [{"role": "user", "content": prompt.encode(errors="replace").decode()}]
    inputs = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    if (length := inputs["input_ids"].shape[1]) > MOST_PROMPT_TOKENS:
        raise ValueError(f"The prompt takes {length:,} tokens: shorten it to {MOST_PROMPT_TOKENS}.")
    return inputs


def run_comparison(
    inputs: Any, name: str, budget: int | None, temperature: float, max_new_tokens: int
) -> Iterator[Comparison]:
    """Yields the comparison's state at intervals while it runs. Closing the iterator stops it."""
    method, stop, seed = METHODS[name], threading.Event(), random.getrandbits(32)
    comparison = Comparison(Recording(stop), Recording(stop))
    sampling = {"do_sample": True, "temperature": temperature} if temperature > 0.01 else {"do_sample": False}

    def generate(recording: Recording, **extra: Any) -> Any:
        torch.manual_seed(seed)  # the same for both, so that sampled texts are equal too
        with method.model.register_forward_hook(recording.count_pass):
            return method.model.generate(
                **inputs.to(DEVICE), **sampling, max_new_tokens=max_new_tokens, streamer=recording, **extra
            )

    def both() -> Any:
        drafter = warm_drafter(name, budget)
        generate(comparison.plain)
        output = generate(
            comparison.fast, assistant_model=drafter, verifier=method.verifier, return_dict_in_generate=True
        )
        return output.speculation

    job = _worker.submit(both)
    try:
        while not job.done():
            yield comparison
            wait([job], REFRESH_SECONDS)
        comparison.speculation = job.result()
        yield comparison
    finally:
        stop.set()


def prepare(name: str) -> None:
    """Compiles kernels before the first visitor has to wait for them."""
    _worker.submit(warm_drafter, name, None).result()
