"""One timed `generate` call. The same code times every method."""

from dataclasses import dataclass, field
from operator import sub
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..core.stats import Totals, Waits
from ..drafters.base import Drafter
from ..drafters.custom import our_drafter
from ..drafters.echo import EchoDrafter
from ..drafters.echo.states import Agreement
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
    top_logits: list[tuple[Tensor, Tensor]] = field(repr=False)  # each pass's best logits and their tokens
    layer_passes: int = 0
    early_agreed: int = 0
    early_compared: int = 0
    row_passes: int = 0  # pairs of a row and a pass that gave it tokens
    prefill_tokens: int = 0  # emitted while the prompts of other rows were still being read
    waits: Waits = field(default=Waits())

    @property
    def tokens(self) -> int:
        return sum(map(len, self.answers))

    @property
    def decoding_rate(self) -> float:
        """Tokens per second after every row has its first."""
        return (self.tokens - len(self.answers) - self.prefill_tokens) / (self.seconds - self.first_token_seconds)

    def gap_to(self, row: int, answer: list[int]) -> float | None:
        """Where `answer` first differs from this plain one, how far its token's logit was behind."""
        step = next((step for step, (a, b) in enumerate(zip(self.answers[row], answer, strict=False)) if a != b), None)
        if step is None:
            return None
        logits, tokens = (part[row].tolist() for part in self.top_logits[step])
        return logits[0] - logits[tokens.index(answer[step]) if answer[step] in tokens else -1]


def measure(model: Any, arguments: dict[str, Any], seed: int | None, watch_logits: bool = False) -> Measurement:
    device, passes, first_token = input_device(model), 0, 0.0
    depth, layer_passes, first_tokens = layer_count(model), 0, 0
    top_logits: list[tuple[Tensor, Tensor]] = []
    drafter = our_drafter(arguments.get("assistant_model"))
    earlier, earlier_waits = _counts(drafter), _waits(drafter)

    def after_pass(_model: Any, _args: Any, inputs: Any, outputs: Any) -> None:
        nonlocal passes, first_token, first_tokens, layer_passes
        layer_passes += layer_count(model)
        if layer_count(model) < depth:  # stock early exit drafts by lowering the number for a while
            return
        passes += 1
        scored, ids = outputs.logits.shape[:2].numel(), inputs.get("input_ids")
        # Our engine reads prompts in chunks, in passes that give no logits for most of their tokens.
        if passes == 1 or (drafter is not None and ids is not None and ids.numel() > scored):
            wait_for(device)
            first_token, first_tokens = perf_counter(), first_tokens + scored
        if watch_logits:
            top_logits.append(outputs.logits[:, -1].topk(min(WATCHED_TOKENS, outputs.logits.shape[-1])))

    if seed is not None:
        torch.manual_seed(seed)
    has_peak = memory.reset_peak(device)
    with model.register_forward_hook(after_pass, with_kwargs=True):
        start = perf_counter()
        output = model.generate(**arguments)
        wait_for(device)
        end = perf_counter()
    prompt = 1 if model.config.is_encoder_decoder else arguments["input_ids"].shape[1]
    answers = [
        through_end(row, model.generation_config.eos_token_id)
        for row in getattr(output, "sequences", output)[:, prompt:].tolist()
    ]
    own_passes, accepted, own_layer_passes, agreed, compared = (
        now - then for now, then in zip(_counts(drafter), earlier, strict=True)
    )
    passes, rows, tokens = own_passes or passes, len(answers), sum(map(len, answers))
    return Measurement(
        answers,
        passes,
        first_token - start,
        end - start,
        memory.peak_memory(device) if has_peak else None,
        top_logits,
        own_layer_passes or layer_passes,
        agreed,
        compared,
        row_passes=passes if rows == 1 else tokens - accepted,
        prefill_tokens=min(max(first_tokens, rows), tokens) - rows if drafter is not None and rows > 1 else 0,
        waits=Waits(*map(sub, _waits(drafter), earlier_waits)),
    )


def _waits(drafter: Drafter[Any] | None) -> Waits:
    stats = Totals() if drafter is None else drafter.stats
    return Waits(stats.hits, stats.misses, stats.waiting_seconds)


def _counts(drafter: Drafter[Any] | None) -> tuple[int, ...]:
    """What no hook can count: passes, accepted drafts, layer passes, and ECHO's agreed and compared predictions."""
    stats = Totals() if drafter is None else drafter.stats
    agreement = drafter.agreement if isinstance(drafter, EchoDrafter) else Agreement()
    return stats.passes, stats.accepted, stats.layer_passes, agreement.agreed, agreement.compared
