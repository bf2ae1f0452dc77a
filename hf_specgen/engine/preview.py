"""Shows a drafter which tokens a sampler would emit, if the target's logits were the drafter's own.

PyTorch samples by dividing the probabilities by exponential noise and taking the largest. A copy of the generator
gives the noise of the coming steps, so a drafter with nearly the right logits finds the very token that will be
sampled. The real generator is not touched, and the drafts still decide nothing.
"""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from ..core.top_k import TOP, TopK, as_top_k, largest
from ..core.tree import TokenPath
from ..hf.processors import final_warpers
from .sampler import Sampler

CANDIDATES = 64  # warpers such as top-p sort their input, so they get only the likeliest tokens


class Preview:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._warpers = sampler, final_warpers(sampler.processors)
        self._temperature = next((one.temperature for one in self._warpers if hasattr(one, "temperature")), 1.0)
        self._noise: list[Tensor] = []  # its logarithm, for each step from now on
        self._length = -1  # of the text for which that is so

    @classmethod
    def of(cls, sampler: Sampler) -> "Preview | None":
        return cls(sampler) if sampler.can_look_ahead and (sampler.do_sample or sampler.processors) else None

    def __call__(self, logits: Tensor, paths: Sequence[TokenPath]) -> list[TopK]:
        sampler = self._sampler
        pairs = zip(logits, paths, strict=True)
        scores = torch.cat([sampler.look_ahead(row[None], path, warped=False) for row, path in pairs])
        scores, tokens = largest(scores, CANDIDATES)
        if sampler.do_sample:
            for warper in self._warpers:
                scores = warper(sampler.ids, scores)
            noise = [self._noise_at(len(path), logits.shape[1])[own] for path, own in zip(paths, tokens, strict=True)]
            scores = (scores - torch.stack(noise)) * self._temperature  # margins stay in units of logits
        probabilities, places = scores.softmax(dim=-1).topk(min(TOP, scores.shape[1]))
        return as_top_k(tokens.gather(1, places), probabilities)

    def _noise_at(self, step: int, size: int) -> Tensor:
        sampler, device = self._sampler, self._sampler.ids.device
        if self._length != sampler.length:
            self._length, self._noise = sampler.length, []
            self._generator = Generator(device)
            self._generator.set_state(_state_of(sampler.generator, device))
        while len(self._noise) <= step:
            self._noise.append(
                torch.empty(size, dtype=torch.float32, device=device).exponential_(generator=self._generator).log_()
            )
        return self._noise[step]


def _state_of(generator: Generator | None, device: torch.device) -> Tensor:
    if generator is not None:
        return generator.get_state()
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
