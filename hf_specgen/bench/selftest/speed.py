"""Times plain decoding, Transformers' compiled mode and ours on one model."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

import torch
import transformers
from torch import Tensor

from ...api.loading import load_drafter
from ...hf.chat import encode
from ...kernels.timing import time_in_turns
from ...runner import ModelRunner
from ...runner.probe import sample_tokens
from ...runner.timing import time_pass
from ...utils.machine import free_memory
from . import models
from .checks import compare
from .steps import Skip

CONTEXT, NODES, TURNS = 64, 32, 5
HEADROOM = 1.25  # times the weights, for the KV cache and the activations
QUESTIONS = ("Explain how a rainbow forms.", "Write a Python function that merges two sorted lists, and explain it.")
_loaded: dict[str, tuple[Any, Any]] = {}  # at most one model, with its tokenizer


@dataclass(frozen=True)
class Subject:
    name: str  # of a shape, or of the user's model
    device: torch.device
    load: Callable[[], tuple[Any, Any]] | None = None  # None for random weights

    @property
    def model(self) -> Any:
        if self.name not in _loaded:
            _loaded.clear()
            gc.collect()
            _loaded[self.name] = (self._random_model(), None) if self.load is None else self.load()
        return _loaded[self.name][0]

    def _random_model(self) -> Any:
        needed, free = 2 * HEADROOM * models.parameter_count(self.name), free_memory(self.device)
        if needed > free:
            raise Skip(f"it needs {needed / 2**30:.0f} GiB, and {free / 2**30:.0f} are free")
        is_old = self.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
        return models.random_model(self.name, self.device, torch.float16 if is_old else torch.bfloat16)

    def arguments(self, which: int) -> dict[str, Any]:
        """Prompt 0 is for warming up, and prompt 1 for timing."""
        model, tokenizer = self.model, _loaded[self.name][1]
        if tokenizer is None:
            prompt = sample_tokens(model, 2 * CONTEXT)[which::2]
        else:
            prompt = encode(tokenizer, [QUESTIONS[which]])
        ids = torch.tensor([prompt], device=self.device)
        length = {"max_length": len(prompt) + (9 if self.device.type == "cpu" else 129), "eos_token_id": None}
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "do_sample": False, "num_beams": 1, **length}


class _Clock:
    """A streamer that notes when each token arrives. The first thing that it is given is the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Tensor) -> None:
        self.times.append(perf_counter())

    def end(self) -> None:
        return


def _rate(subject: Subject, **options: Any) -> str:
    """Of the tokens after the first."""
    for which in (0, 1):
        subject.model.generate(**subject.arguments(which), **options, streamer=(clock := _Clock()))
    return f"{(len(clock.times) - 2) / (clock.times[-1] - clock.times[1]):.1f} tokens/s"


def same_text(subject: Subject) -> str:
    arguments = {name: value for name, value in subject.arguments(1).items() if name != "max_length"}
    return compare(subject.model, load_drafter(subject.model, budget=8), arguments)


def plain(subject: Subject) -> str:
    return _rate(subject)


def compiled(subject: Subject) -> str:
    config = transformers.CompileConfig()
    config._compile_all_devices = True
    # Both prompts get a cache of one size, or the second would be compiled again.
    return _rate(subject, cache_implementation="static", compile_config=config, max_cache_len=CONTEXT + 256)


def without_drafts(subject: Subject) -> str:
    return _rate(subject, assistant_model=load_drafter(subject.model, budget=1))


def with_retrieval(subject: Subject) -> str:
    drafter = load_drafter(subject.model, remember=False)
    return f"{_rate(subject, assistant_model=drafter)}, {drafter.stats.tokens_per_row_pass:.1f} tokens a pass"


@torch.no_grad()
def one_round(subject: Subject) -> str:
    model = subject.model
    tokens, batch = sample_tokens(model, NODES), ModelRunner.of(model).open_prefilled(sample_tokens(model, CONTEXT))
    try:
        seconds = median([time_pass(batch, tokens) for _ in range(TURNS + 1)][1:])
    finally:
        batch.close()
    weights = [one.weight for one in model.modules() if type(one) is torch.nn.Linear and one.weight.nbytes % 4 == 0]
    read = {"": lambda: [weight.flatten().view(torch.int32).amax() for weight in weights]}
    reading = time_in_turns(read, subject.device, TURNS, calls=1)[""]
    return f"{1000 * seconds:.1f} ms, {seconds / reading:.2f} times reading the weights"
