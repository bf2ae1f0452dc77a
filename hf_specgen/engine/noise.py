"""The random numbers of a sequence's next tokens, drawn before a pass so that the device can sample in it.

Each token gets the very numbers that `torch.multinomial` would draw for it. Those of tokens that the round did not
reach are handed back to the generator, so a seed gives the same text, and the same state, as in plain sampling.
"""

import torch
from torch import Generator, Tensor

from ..utils.cuda_graphs import generator_lock


class Noise:
    def __init__(self, generator: Generator | None, device: torch.device) -> None:
        self._generator, self._device = generator, device
        self._states: list[Tensor] = []  # of the generator, before each draw and after the last
        self.used = 0

    @property
    def generator(self) -> Generator:
        if self._generator is not None:
            return self._generator
        if self._device.type == "cpu":
            return torch.default_generator
        return torch.get_device_module(self._device).default_generators[self._device.index]

    def draw(self, rows: Tensor) -> None:
        """Fills [tokens, vocabulary] with exponential noise."""
        self.hand_back()
        generator, self.used = self.generator, 0
        with generator_lock:
            self._states = [generator.get_state()]
            for row in rows:
                row.exponential_(generator=generator)
                self._states.append(generator.get_state())

    def hand_back(self) -> None:
        """Unless someone else has drawn since: then the unused numbers are simply dropped."""
        states, self._states = self._states, []
        if self.used + 1 < len(states):
            with generator_lock:
                if bytes(self.generator.get_state().numpy()) == bytes(states[-1].numpy()):
                    self.generator.set_state(states[self.used])
