"""One timed `generate` call. The same code times every method."""

from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..drafters.echo import EchoDrafter
from ..hf.chat import through_end
from ..hf.config import layer_count
from ..hf.placement import input_device
from ..utils.machine import wait_for
from . import memory

WATCHED_TOKENS = 16


@dataclass
class Measurement:
    answers: list[list[int]]  # the new tokens of each row, without padding
    passes: int
    first_token_seconds: float
    seconds: float
    peak_bytes: int | None
    leaders: list[tuple[Tensor, Tensor]] = field(repr=False)  # each pass's best logits and their tokens
    layer_passes: int = 0
    early_agreed: int = 0
    early_compared: int = 0

    @property
    def tokens(self) -> int:
        return sum(map(len, self.answers))

    @property
    def decoding_rate(self) -> float:
        """Tokens per second after the first."""
        return (self.tokens - len(self.answers)) / (self.seconds - self.first_token_seconds)

    def gap_to(self, row: int, answer: list[int]) -> float | None:
        """Where `answer` first differs from this plain one, how far its token's logit was behind."""
        step = next((step for step, (a, b) in enumerate(zip(self.answers[row], answer, strict=False)) if a != b), None)
        if step is None:
            return None
        logits, tokens = (part[row].tolist() for part in self.leaders[step])
        return logits[0] - logits[tokens.index(answer[step]) if answer[step] in tokens else -1]


def measure(model: Any, arguments: dict[str, Any], seed: int | None, watch_logits: bool = False) -> Measurement:
    device, passes, first_token = input_device(model), 0, 0.0
    depth, layer_passes = layer_count(model), 0
    leaders: list[tuple[Tensor, Tensor]] = []
    drafter = arguments.get("assistant_model")
    earlier = _counts(drafter)

    def after_pass(_model: Any, _inputs: Any, outputs: Any) -> None:
        nonlocal passes, first_token, layer_passes
        layer_passes += layer_count(model)
        if layer_count(model) < depth:  # stock early exit drafts by lowering the number for a while
            return
        passes += 1
        if passes == 1:
            wait_for(device)
            first_token = perf_counter()
        if watch_logits:
            leaders.append(outputs.logits[:, -1].topk(min(WATCHED_TOKENS, outputs.logits.shape[-1])))

    if seed is not None:
        torch.manual_seed(seed)
    has_peak = memory.reset_peak(device)
    with model.register_forward_hook(after_pass):
        start = perf_counter()
        output = model.generate(**arguments)
        wait_for(device)
        end = perf_counter()
    prompt = 1 if model.config.is_encoder_decoder else arguments["input_ids"].shape[1]
    answers = [
        through_end(row, model.generation_config.eos_token_id)
        for row in getattr(output, "sequences", output)[:, prompt:].tolist()
    ]
    own_layer_passes, agreed, compared = (now - then for now, then in zip(_counts(drafter), earlier, strict=True))
    peak = memory.peak_memory(device) if has_peak else None
    return Measurement(
        answers,
        passes,
        first_token - start,
        end - start,
        peak,
        leaders,
        own_layer_passes or layer_passes,
        agreed,
        compared,
    )


def _counts(drafter: Any) -> tuple[int, int, int]:
    """What no hook on the model sees: layer passes, and early predictions that agreed and that were compared."""
    if isinstance(drafter, EchoDrafter):
        return drafter.stats.layer_passes, drafter.agreement.agreed, drafter.agreement.compared
    return 0, 0, 0
